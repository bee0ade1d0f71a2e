"""Throughput and single-stream speed, against other engines and the machine's memory."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import median

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.engines import CORES, Engine, Run, as_run, replies
from benchmarks.verdicts import report, spread
from benchmarks.workloads import SMOKE, Traffic
from podserve.cluster.bench.client import Target
from podserve.cluster.bench.load import Load
from podserve.cluster.bench.stream import Reply
from podserve.cluster.bench.summary import summarize
from podserve.cluster.bench.workload import Request
from tests.support.models import SMOLLM, reference
from tests.support.server import Server

# Rounding may tip a close call between two tokens, after which two greedy texts part for good.
# llama.cpp rounds more, and its `ignore_eos` bans the token where the others write it and go on.
_AGREEING_CHARACTERS = {"transformers": None, "llama.cpp": 32}
_AGREEING_SHARE = 0.8


@dataclass(frozen=True)
class Ours:
    """What podserve did with some traffic, round by round."""

    name: str
    traffic: Traffic
    requests: list[list[Request]]
    replies: list[list[Reply]]

    def rates(self, runs: Iterable[Run]) -> list[float]:
        tokens = sum(request.max_tokens for request in self.requests[0])
        return [tokens / run.seconds for run in runs]


def run_ours(server: Server, name: str, traffic: Traffic, repeats: int) -> Ours:
    ours = Ours(name, traffic, [traffic.requests() for _ in range(repeats)], [])
    padding = [_run_round(server, ours, requests) for requests in ours.requests]
    print(f"{name}, podserve: {spread(ours.rates(map(as_run, ours.replies)))} output tokens/s")
    if traffic.at_once > 1:
        full, whole = (median(shares) for shares in zip(*padding, strict=True))
        report(f"{name}, padding at full load", full, f"{whole:.3f} with the tail", at_most=0.1)
    return ours


def _run_round(server: Server, ours: Ours, requests: list[Request]) -> tuple[float, float]:
    """The share of padding while every stream is taken, and over the whole round."""
    counts, unanswered = [_step_tokens(server)], len(requests)

    def on_reply() -> None:
        nonlocal unanswered
        unanswered -= 1
        if unanswered == ours.traffic.at_once - 1 > 0:
            counts.append(_step_tokens(server))

    target = Target(f"{server.url}/v1", server.model)
    ours.replies.append(replies(target, requests, ours.traffic.at_once, on_reply))
    counts.append(_step_tokens(server))
    (padding_before, all_before), *later = counts
    shares = [(padding - padding_before) / (total - all_before) for padding, total in later]
    return shares[0], shares[-1]


def _step_tokens(server: Server) -> tuple[float, float]:
    """Padding and all tokens, from one reading of /metrics."""
    families = text_string_to_metric_families(server.get("/metrics").text)
    sums = {family.name: sum(sample.value for sample in family.samples) for family in families}
    return sums["podserve:padding_tokens"], sums["podserve:step_tokens"]


def compare(
    ours: Ours, peer: str, ways: dict[str, Engine], repeats: int, goal: float | None
) -> bool:
    """Runs a peer on the same requests, and says whether the texts agree.

    Of the peer's several ways, the first round finds the fastest.
    """
    at_once, limit, best = ours.traffic.at_once, math.inf, None
    for way, engine in ways.items():
        engine(SMOKE.requests(), SMOKE.at_once, math.inf)
        if run := engine(ours.requests[0], at_once, limit):
            best, limit = (way, run), run.seconds
        outcome = f"{ours.rates([run])[0]:.1f} output tokens/s" if run else "slower, so cut short"
        print(f"{ours.name}, {way}, first round: {outcome}")
    assert best
    way, first = best
    theirs = [first, *(ways[way](later, at_once, math.inf) for later in ours.requests[1:repeats])]
    runs = [as_run(got) for got in ours.replies]
    our_rates, their_rates = ours.rates(runs), ours.rates(theirs)
    pairs = [
        pair
        for run, other in zip(runs, theirs, strict=False)
        for pair in zip(run.texts, other.texts, strict=True)
    ]
    report(
        f"{ours.name}, against {way}",
        median(our_rates) / median(their_rates),
        f"{spread(our_rates)} against {spread(their_rates)} output tokens/s; "
        f"{sum(a == b for a, b in pairs)} of {len(pairs)} texts equal",
        at_least=goal,
    )
    return _agree(peer, pairs)


def _agree(peer: str, pairs: Sequence[tuple[str, str]]) -> bool:
    length = _AGREEING_CHARACTERS[peer]
    differing = [(a[:length], b[:length]) for a, b in pairs if a[:length] != b[:length]]
    agree = (len(pairs) - len(differing)) / len(pairs) >= _AGREEING_SHARE
    if not agree:
        print(f"    DISAGREE: {len(differing)} texts differ, such as {differing[0]}")
    return agree


def compare_with_memory(ours: Ours) -> None:
    """A decode step reads every weight once, so memory limits the speed of one stream."""
    import torch

    torch.set_num_threads(CORES)
    weight_bytes = 4 * reference(SMOLLM).num_parameters()
    matrix, vector = torch.ones(weight_bytes // 4 // 2048, 2048), torch.ones(2048)
    bandwidth = 0.0
    for read in (matrix.sum, matrix.max, lambda: matrix @ vector):
        seconds = []
        for _ in range(15):
            start = time.perf_counter()
            read()
            seconds.append(time.perf_counter() - start)
        bandwidth = max(bandwidth, matrix.nbytes / median(seconds))
    rates = [1000 / summarize(got, Load()).time_per_token_ms.median for got in ours.replies]
    report(
        f"{ours.name}, against bandwidth ÷ weights",
        median(rates) / (bandwidth / weight_bytes),
        f"{spread(rates)} tokens/s after the first, against "
        f"{bandwidth / 1e9:.1f} GB/s ÷ {weight_bytes / 1e6:.0f} MB",
        at_least=0.8,
    )
