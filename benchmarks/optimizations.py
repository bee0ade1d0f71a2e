"""What speculative decoding and 8-bit products gain over plain float32, with SmolLM2 over HTTP.

The servers take turns with the same requests. Those with speculation must give the same texts.
"""

import argparse
import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pydoc_data.topics import topics
from statistics import median

from benchmarks.engines import as_run, replies
from benchmarks.reporting import report, spread
from benchmarks.workloads import CHAT, ONE_STREAM, SMOKE, tokenizer
from podserve.cluster.bench.client import Target
from podserve.cluster.bench.workload import SampleRequest
from tests.support.launcher import launch
from tests.support.models import SMOLLM
from tests.support.server import Server

SETTINGS = {"dtype": "float32", "max_model_len": 8192}
SIDES = {
    "plain": {},
    "speculation": {
        "speculative_config": json.dumps({"method": "ngram", "num_speculative_tokens": 15})
    },
    "w8a8": {"quantization": "w8a8"},
}
GOALS = {("speculation", "rewrite"): 2, ("speculation", "chat"): 0.95, ("w8a8", "chat"): 2}
REWRITTEN_TOPICS, REWRITTEN_TOKENS = ("objects", "naming", "exceptions", "truth", "with"), 160


def rewrite_request(round: int) -> SampleRequest:
    """A passage of Python's reference, which the model is asked to copy with a change."""
    text = " ".join(
        topics[REWRITTEN_TOPICS[round % len(REWRITTEN_TOPICS)]].split("\n", 2)[2].split()
    )
    text = tokenizer().decode(tokenizer().encode(text).ids[:REWRITTEN_TOKENS])
    prompt = (
        f"<|im_start|>user\nCopy this text, and correct its spelling.\n\n{text}<|im_end|>\n"
        f"<|im_start|>assistant\n{' '.join(text.split()[:3])}"
    )
    return SampleRequest(tokenizer().encode(prompt).ids, REWRITTEN_TOKENS - 10)


def compare(
    servers: dict[str, Server],
    traffic: str,
    requests_of: Callable[[int], list[SampleRequest]],
    at_once: int,
    rounds: int,
) -> bool:
    """Returns whether speculation changed no text."""
    rates: dict[str, list[float]] = {name: [] for name in servers}
    equal = total = 0
    for round in range(rounds):
        requests, texts = requests_of(round), {}
        for name in list(servers)[:: -1 if round % 2 else 1]:
            target = Target(f"{servers[name].url}/v1", servers[name].model)
            run = as_run(replies(target, requests, at_once))
            rates[name].append(sum(each.max_tokens for each in requests) / run.seconds)
            texts[name] = run.texts
        drafted = texts.get("speculation", [])
        equal += sum(a == b for a, b in zip(texts["plain"], drafted, strict=False))
        total += len(drafted)
    for name in list(servers)[1:]:
        detail = f"{spread(rates[name])} against {spread(rates['plain'])} output tokens a second"
        detail += f"; {equal} of {total} texts are equal" if name == "speculation" else ""
        ratio = median(rates[name]) / median(rates["plain"])
        report(f"{traffic} with {name}, against plain", ratio, detail, GOALS.get((name, traffic)))
    return equal == total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sides", nargs="+", choices=list(SIDES)[1:], default=list(SIDES)[1:])
    parser.add_argument("--rounds", type=int, default=5, help="of each kind of single stream")
    parser.add_argument("--chat-rounds", type=int, default=2)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    workloads = [
        ("rewrite", lambda round: [rewrite_request(round)], 1, options.rounds),
        ("one stream", lambda _: ONE_STREAM.requests(), 1, options.rounds),
        ("chat", lambda _: CHAT.requests(), CHAT.at_once, options.chat_rounds),
    ]
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(launch(SMOLLM, **SETTINGS, **SIDES[name]))
            for name in ("plain", *options.sides)
        }
        for server in servers.values():
            replies(Target(f"{server.url}/v1", server.model), SMOKE.requests(), SMOKE.at_once)
        agreements = [compare(servers, *workload) for workload in workloads if workload[-1]]
        late = (
            each.metric("podserve:compilations_after_warmup_total") for each in servers.values()
        )
        assert not any(late)
    if not all(agreements):
        sys.exit("Speculation changed a text, so its ratios count for nothing.")


if __name__ == "__main__":
    main()
