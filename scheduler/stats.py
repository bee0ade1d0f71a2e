"""Running totals, kept as plain numbers so that counting a whole step takes one addition."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

# In seconds: from one step of a small model to a long answer that waited in the queue.
LATENCY_BOUNDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75),
    *(1.0, 1.5, 2.5, 5.0, 7.5, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0, 2560.0),
)
# In tokens: 1, 2, 5, 10 and so on, as in vLLM, up to the longest contexts.
LENGTH_BOUNDS = (*(m * 10.0**e for e in range(6) for m in (1, 2, 5)), 1e6)


class Histogram:
    def __init__(self, bounds: tuple[float, ...] = LATENCY_BOUNDS) -> None:
        self.bounds = bounds
        # One for each bound, and one for what lies above them all. Not cumulative.
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, value)] += times
        self.sum += value * times


@dataclass
class ReplicaStats:
    """Totals of one replica id, through all of its epochs."""

    steps: int = 0
    tokens: int = 0
    bucket_tokens: int = 0
    # The mean over its workers.
    busy_seconds: float = 0.0
    starved_seconds: float = 0.0

    @property
    def padding_tokens(self) -> int:
        return self.bucket_tokens - self.tokens

    @property
    def padding_ratio(self) -> float:
        return self.padding_tokens / max(self.bucket_tokens, 1)


@dataclass(frozen=True)
class Failover:
    time: float
    replica: int
    epoch: int
    reason: str
    requests: int


@dataclass
class SchedulerStats:
    prompt_tokens: int = 0
    generation_tokens: int = 0
    # Of speculative decoding. A draft is the draft tokens of one sequence in one step.
    drafts: int = 0
    draft_tokens: int = 0
    accepted_tokens: int = 0
    preemptions: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    encoded_tiles: int = 0
    reused_images: int = 0
    failovers: int = 0
    resumed_requests: int = 0
    denylisted_requests: int = 0
    compilations: int = 0
    programs_compiled: int = 0
    programs_loaded: int = 0
    graph_runs: Counter[str] = field(default_factory=Counter)
    live_submissions: int = 0
    # By Finish.Reason: those of live traffic, and those of attached batches.
    finishes: Counter[int] = field(default_factory=Counter)
    background_finishes: Counter[int] = field(default_factory=Counter)
    # Of all ingresses, by route and status.
    http_replies: Counter[tuple[str, int]] = field(default_factory=Counter)
    replicas: defaultdict[int, ReplicaStats] = field(
        default_factory=lambda: defaultdict(ReplicaStats)
    )
    recent_failovers: deque[Failover] = field(default_factory=lambda: deque(maxlen=20))

    # Of live traffic alone, but for `inter_token`, which counts whole steps.
    queue_time: Histogram = field(default_factory=Histogram)
    first_token: Histogram = field(default_factory=Histogram)
    inter_token: Histogram = field(default_factory=Histogram)
    end_to_end: Histogram = field(default_factory=Histogram)
    prompt_length: Histogram = field(default_factory=lambda: Histogram(LENGTH_BOUNDS))
    output_length: Histogram = field(default_factory=lambda: Histogram(LENGTH_BOUNDS))

    def record_draft(self, num_tokens: int, num_accepted: int) -> None:
        self.drafts += 1
        self.draft_tokens += num_tokens
        self.accepted_tokens += num_accepted
        self.generation_tokens += num_accepted
