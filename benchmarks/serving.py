"""`podserve serve` through HTTP, with SmolLM2-135M in float32: against transformers, and itself.

Each line with a star is a ratio of medians. podserve and transformers take turns, since a shared
machine's speed drifts. It is stopped for the other's turn, so that its idle processes take nothing,
and both get the same token ids.
"""

import argparse
import contextlib
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from statistics import median

from benchmarks import against_itself, engines
from benchmarks.against_transformers import Ours, Theirs, compare_with_memory, memory_bandwidth
from benchmarks.workloads import (
    CHAT,
    DECODING,
    LONG_PROMPTS,
    MID_CONTEXT,
    ONE_STREAM,
    SMOKE,
    Traffic,
)
from podserve.cluster.bench.client import Target
from tests.support.launcher import launch, with_defaults
from tests.support.models import SMOLLM
from tests.support.server import Server

TRAFFIC = {"long": LONG_PROMPTS, "chat": CHAT, "one-stream": ONE_STREAM}
MEASURES = [*TRAFFIC, "prefix", "logprobs-asked", "logprobs-built-in", "context-limit"]
GOALS = {"long": 2.0, "chat": 2.0}


def main() -> None:
    options = parse_options()
    sys.stdout.reconfigure(line_buffering=True)
    names = [name for name in TRAFFIC if name in options.measures]
    results = [Ours(name, sized(TRAFFIC[name], options)) for name in names]
    peers = [Theirs(ours) for ours in results if options.transformers_repeats]
    bandwidths = []
    for turn in range(options.repeats if results else 1):
        with podserve(options, url=options.url) as server:
            engines.replies(target_of(server), SMOKE.requests(), SMOKE.at_once)
            if turn == 0:
                measure_against_itself(server, options)
            for ours in results:
                for _ in range(options.rounds if ours.name == "one-stream" else 1):
                    ours.run_round(server)
        if "one-stream" in names:
            bandwidths.append(memory_bandwidth())
        for theirs in peers if turn < options.transformers_repeats else ():
            run_transformers(theirs)

    for ours in results:
        if ours.name == "one-stream":
            compare_with_memory(ours, median(bandwidths))
        else:
            ours.report_padding()
    agreements = [theirs.compare(GOALS.get(theirs.ours.name)) for theirs in peers]
    if not all(agreements):
        sys.exit("Some outputs disagree, so their ratios count for nothing.")


def sized(traffic: Traffic, options: argparse.Namespace) -> Traffic:
    at_once = min(traffic.at_once, SMOKE.at_once)
    return replace(SMOKE, at_once=at_once, count=at_once + 1) if options.quick else traffic


def measure_against_itself(server: Server, options: argparse.Namespace) -> None:
    target, wanted, rounds = target_of(server), options.measures, options.rounds
    decoding, mid_context = sized(DECODING, options), sized(MID_CONTEXT, options)
    if "prefix" in wanted:
        against_itself.cached_prefix(target, 100 if options.quick else 1000, rounds)
    if "logprobs-asked" in wanted:
        against_itself.logprobs_asked(target, decoding, rounds)
    if "logprobs-built-in" in wanted:
        with podserve(options, "--max-logprobs", "0") as other:
            against_itself.logprobs_built_in(target, target_of(other), decoding, rounds)
    if "context-limit" in wanted:
        with podserve(options, "--max-model-len", "512") as other:
            against_itself.context_limit(target, target_of(other), mid_context, rounds)


def run_transformers(theirs: Theirs) -> None:
    ways = {"transformers' generate": engines.batched_generate}
    if theirs.ours.traffic.at_once > 1:
        ways["transformers' continuous batching"] = engines.continuous_batching
    theirs.catch_up(ways)


@contextlib.contextmanager
def podserve(options: argparse.Namespace, *flags: str, url: str | None = None) -> Iterator[Server]:
    if url:
        yield Server(url, SMOLLM)
        return
    defaults = {"--dtype": "float32", "--max-model-len": "8192"}
    with launch(SMOLLM, *with_defaults([*shlex.split(options.flags), *flags], defaults)) as server:
        yield server


def target_of(server: Server) -> Target:
    return Target(f"{server.url}/v1", server.model)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--measures", nargs="+", choices=MEASURES, default=MEASURES)
    add("--repeats", type=int, default=3, help="turns, each with one round of long and of chat")
    add("--transformers-repeats", type=int, help="fewer than that for transformers, which is slow")
    add("--rounds", type=int, default=7, help="rounds of the other measures, which are short")
    add("--flags", default="", help='more flags for podserve, as --flags="--block-size 32"')
    add("--url", help="a running podserve to measure, in place of starting one")
    add("--quick", action="store_true", help="tiny requests, to see that the benchmark runs")
    options = parser.parse_args()
    if options.quick:
        options.repeats = options.rounds = 1
    if options.transformers_repeats is None:
        options.transformers_repeats = options.repeats
    return options


if __name__ == "__main__":
    main()
