"""What speculative decoding gains, with SmolLM2 in float32 over HTTP.

A server with it and one without take turns with the same requests, and must give the same texts.
"""

import argparse
import json
import sys
from collections.abc import Callable
from pydoc_data.topics import topics
from statistics import median

import numpy as np

from benchmarks.engines import as_run, replies
from benchmarks.reporting import report, spread
from benchmarks.workloads import CHAT, SMOKE, tokenizer
from podserve.cluster.bench.client import Target
from podserve.cluster.bench.workload import SampleRequest
from tests.support.launcher import launch
from tests.support.models import SMOLLM
from tests.support.server import Server

SETTINGS = {"dtype": "float32", "max_model_len": 8192}
# Each method's model, and its --speculative-config.
METHODS = {
    "ngram": (SMOLLM, {"method": "ngram", "num_speculative_tokens": 15}),
    "draft_model": (
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        {"model": SMOLLM, "num_speculative_tokens": 3},
    ),
}
GOALS = {("ngram", "rewrite"): 2, ("ngram", "chat"): 0.95}
QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that merges two sorted lists.",
    "Tell me a story about a lighthouse.",
    "How do I boil an egg?",
    "What caused the First World War?",
)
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


def question_request(round: int) -> SampleRequest:
    question = QUESTIONS[round % len(QUESTIONS)]
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return SampleRequest(tokenizer().encode(prompt).ids, 96)


# Each kind's requests in a round, and how many of them run at once.
TRAFFIC: dict[str, tuple[Callable[[int], list[SampleRequest]], int]] = {
    "rewrite": (lambda round: [rewrite_request(round)], 1),
    "question": (lambda round: [question_request(round)], 1),
    "chat": (lambda _: CHAT.requests(), CHAT.at_once),
}


def draft_counts(server: Server) -> np.ndarray:
    kinds = ("draft", "accepted")
    return np.array([server.metric(f"vllm:spec_decode_num_{x}_tokens_total") for x in kinds])


def compare(method: str, traffic: str, servers: list[Server], rounds: int) -> bool:
    """Returns whether speculation, on the second server, changed no text."""
    requests_of, at_once = TRAFFIC[traffic]
    rates: dict[Server, list[float]] = {server: [] for server in servers}
    equal, before = [], draft_counts(servers[1])
    for round in range(rounds):
        requests, texts = requests_of(round), []
        for server in servers[:: -1 if round % 2 else 1]:
            run = as_run(replies(Target(f"{server.url}/v1", server.model), requests, at_once))
            rates[server].append(sum(each.max_tokens for each in requests) / run.seconds)
            texts.append(run.texts)
        equal += [a == b for a, b in zip(*texts, strict=True)]
    (plain, drafting), (drafted, accepted) = rates.values(), draft_counts(servers[1]) - before
    detail = (
        f"{spread(drafting)} against {spread(plain)} output tokens a second; {accepted:.0f} of "
        f"{drafted:.0f} draft tokens accepted; {sum(equal)} of {len(equal)} texts are equal"
    )
    ratio = median(drafting) / median(plain)
    report(f"{traffic} with {method}, against none", ratio, detail, GOALS.get((method, traffic)))
    return all(equal)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=METHODS)
    parser.add_argument("--rounds", type=int, default=5, help="of each kind of single stream")
    parser.add_argument("--chat-rounds", type=int, default=2)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    model, config = METHODS[options.method]
    rounds = dict.fromkeys(TRAFFIC, options.rounds) | {"chat": options.chat_rounds}
    with (
        launch(model, **SETTINGS) as plain,
        launch(model, **SETTINGS, speculative_config=json.dumps(config)) as drafting,
    ):
        servers = [plain, drafting]
        for server in servers:
            replies(Target(f"{server.url}/v1", server.model), SMOKE.requests(), SMOKE.at_once)
        agreements = [compare(options.method, t, servers, n) for t, n in rounds.items() if n]
        assert not drafting.metric("podserve:compilations_after_warmup_total")
    if not all(agreements):
        sys.exit("Speculation changed a text, so its ratios count for nothing.")


if __name__ == "__main__":
    main()
