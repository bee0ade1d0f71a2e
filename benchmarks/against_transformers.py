"""Throughput and single-stream speed, against transformers and the machine's memory."""

import math
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.engines import CORES, Engine, Run, as_run, replies
from benchmarks.reporting import report, spread
from benchmarks.workloads import SMOKE, Traffic
from podserve.cluster.bench.client import Target
from podserve.cluster.bench.load import Load
from podserve.cluster.bench.stream import RequestResult
from podserve.cluster.bench.summary import summarize
from podserve.cluster.bench.workload import SampleRequest
from tests.support.models import SMOLLM, reference
from tests.support.server import Server

# Rounding may tip a close call between two tokens, after which two greedy texts part for good.
_AGREEING_SHARE = 0.8


@dataclass(frozen=True)
class Ours:
    """What podserve did with some traffic, round by round."""

    name: str
    traffic: Traffic
    requests: list[list[SampleRequest]] = field(default_factory=list)
    replies: list[list[RequestResult]] = field(default_factory=list)
    # Its share while every stream is taken, and over the whole round.
    padding: list[list[float]] = field(default_factory=list)

    def rates(self, runs: Iterable[Run]) -> list[float]:
        tokens = sum(request.max_tokens for request in self.requests[0])
        return [tokens / run.seconds for run in runs]

    def run_round(self, server: Server) -> None:
        requests, at_once = self.traffic.requests(), self.traffic.at_once
        counts, unanswered = [_step_tokens(server)], len(requests)

        def on_reply() -> None:
            nonlocal unanswered
            unanswered -= 1
            if unanswered == at_once - 1 > 0:
                counts.append(_step_tokens(server))

        got = replies(Target(f"{server.url}/v1", server.model), requests, at_once, on_reply)
        counts.append(_step_tokens(server))
        (padding_before, all_before), *later = counts
        self.padding.append([(pad - padding_before) / (n - all_before) for pad, n in later])
        self.requests.append(requests)
        self.replies.append(got)
        print(f"{self.name}, podserve: {self.rates([as_run(got)])[0]:.1f} output tokens/s")

    def report_padding(self) -> None:
        full, whole = (median(shares) for shares in zip(*self.padding, strict=True))
        report(
            f"{self.name}, padding at full load", full, f"{whole:.3f} with the tail", at_most=0.1
        )


def _step_tokens(server: Server) -> tuple[float, float]:
    """Padding and all tokens, from one reading of /metrics."""
    families = text_string_to_metric_families(server.get("/metrics").text)
    sums = {family.name: sum(sample.value for sample in family.samples) for family in families}
    return sums["podserve:padding_tokens"], sums["podserve:step_tokens"]


@dataclass
class Theirs:
    """What transformers did with the same requests."""

    ours: Ours
    # The fastest of its ways, which the first round finds.
    way: str = ""
    runs: list[Run] = field(default_factory=list)

    def catch_up(self, ways: dict[str, Engine]) -> None:
        """Runs the rounds that podserve has run since the last call."""
        for requests in self.ours.requests[len(self.runs) :]:
            best = None
            for way in [self.way] if self.way else ways:
                ways[way](SMOKE.requests(), SMOKE.at_once, math.inf)
                limit = best.seconds if best else math.inf
                if run := ways[way](requests, self.ours.traffic.at_once, limit):
                    self.way, best = way, run
                rate = f"{self.ours.rates([run])[0]:.1f} output tokens/s" if run else None
                print(f"{self.ours.name}, {way}: {rate or 'slower, so cut short'}")
            assert best
            self.runs.append(best)

    def compare(self, goal: float | None) -> bool:
        """Reports on the rounds that both ran, and says whether the texts agree."""
        runs = [as_run(got) for got in self.ours.replies[: len(self.runs)]]
        our_rates, their_rates = self.ours.rates(runs), self.ours.rates(self.runs)
        pairs = [
            pair
            for run, other in zip(runs, self.runs, strict=True)
            for pair in zip(run.texts, other.texts, strict=True)
        ]
        report(
            f"{self.ours.name}, against {self.way}",
            median(our_rates) / median(their_rates),
            f"{spread(our_rates)} against {spread(their_rates)} output tokens/s; "
            f"{sum(a == b for a, b in pairs)} of {len(pairs)} texts equal",
            at_least=goal,
        )
        return _agree(pairs)


def _agree(pairs: Sequence[tuple[str, str]]) -> bool:
    differing = [(a, b) for a, b in pairs if a != b]
    agree = (len(pairs) - len(differing)) / len(pairs) >= _AGREEING_SHARE
    if not agree:
        print(f"    DISAGREE: {len(differing)} texts differ, such as {differing[0]}")
    return agree


def memory_bandwidth() -> float:
    """In bytes a second: the best of three ways to read as much memory as the weights take."""
    import torch

    torch.set_num_threads(CORES)
    matrix, vector = torch.ones(_weight_bytes() // 4 // 2048, 2048), torch.ones(2048)
    bandwidth = 0.0
    for read in (matrix.sum, matrix.max, lambda: matrix @ vector):
        seconds = []
        for _ in range(15):
            start = time.perf_counter()
            read()
            seconds.append(time.perf_counter() - start)
        bandwidth = max(bandwidth, matrix.nbytes / median(seconds))
    return bandwidth


def compare_with_memory(ours: Ours, bandwidth: float) -> None:
    """A decode step reads every weight once, so memory limits the speed of one stream."""
    rates = [1000 / summarize(got, Load()).time_per_token_ms.median for got in ours.replies]
    report(
        f"{ours.name}, against bandwidth ÷ weights",
        median(rates) / (bandwidth / _weight_bytes()),
        f"{spread(rates)} tokens/s after the first, against "
        f"{bandwidth / 1e9:.1f} GB/s ÷ {_weight_bytes() / 1e6:.0f} MB",
        at_least=0.8,
    )


def _weight_bytes() -> int:
    return 4 * reference(SMOLLM).num_parameters()
