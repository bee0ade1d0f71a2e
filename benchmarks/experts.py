"""Granite 3.1 1B-A400M through HTTP, in float32: against transformers, and against all experts.

The model has 32 experts in each layer, and a token chooses 8. It takes 2.7 GB to download, and
each engine takes about 7 GB of memory in its turn.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks import engines
from benchmarks.against_transformers import Ours, Theirs
from benchmarks.reporting import report, spread
from benchmarks.workloads import CHAT, ONE_STREAM, SMOKE, Traffic
from podserve.cluster.bench.client import Target
from podserve.cluster.bench.load import Load
from podserve.cluster.bench.summary import summarize
from tests.support.launcher import launch
from tests.support.models import GRANITE
from tests.support.server import Server

_MEASURES = ["step", "chat"]
_ALL_EXPERTS = {"num_experts_per_tok": 32}


@contextmanager
def podserve(*flags: str) -> Iterator[Server]:
    with launch(GRANITE, *flags, dtype="float32", max_model_len=1024) as server:
        yield server


def step_times(server: Server, traffic: Traffic, rounds: int) -> list[float]:
    """Milliseconds between one stream's tokens."""
    target = Target(f"{server.url}/v1", server.model)
    runs = (engines.replies(target, traffic.requests(), 1) for _ in range(rounds))
    return [summarize(replies, Load()).time_per_token_ms.median for replies in runs]


def compare_steps() -> None:
    one_stream = replace(ONE_STREAM, model=GRANITE, output_len=(48, 48))
    with podserve() as server:
        chosen = step_times(server, one_stream, 3)
    with podserve("--hf-overrides", json.dumps(_ALL_EXPERTS)) as server:
        every = step_times(server, one_stream, 3)
    detail = f"{spread(chosen)} against {spread(every)} ms"
    report("a step, against all experts", median(chosen) / median(every), detail, at_most=0.5)


def compare_chat(traffic: Traffic) -> None:
    ours = Ours("chat", replace(traffic, model=GRANITE))
    with podserve() as server:
        ours.run_round(server)
    theirs = Theirs(ours, "transformers")
    theirs.catch_up({"transformers' generate": partial(engines.batched_generate, name=GRANITE)})
    if not theirs.compare(goal=2):
        sys.exit("Some outputs disagree, so the ratio counts for nothing.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measures", nargs="+", choices=_MEASURES, default=_MEASURES)
    parser.add_argument("--quick", action="store_true", help="tiny chats, to see that it runs")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if "step" in options.measures:
        compare_steps()
    if "chat" in options.measures:
        compare_chat(SMOKE if options.quick else CHAT)


if __name__ == "__main__":
    main()
