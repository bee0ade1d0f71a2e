"""The times and counts of one sequence, for its Finish message and the latency histograms."""

from ...protos.scheduler_pb2 import Finish
from ..stats import SchedulerStats

SUCCESSES = (Finish.STOP, Finish.LENGTH)


class SequenceMetrics:
    def __init__(
        self, age: float, prompt_length: int, has_output: bool, is_live: bool, now: float
    ) -> None:
        """`age` is how long the ingress has had the request already."""
        self.arrived_at = now
        self._age = age
        self._is_live = is_live
        self._prompt_length = prompt_length
        self._came_with_output = has_output
        self.cached_tokens = self._preemptions = self._failovers = 0
        self._admitted_at: float | None = None
        self._first_token_at: float | None = None
        # When it last finished a prefill or stopped decoding. A decode batch times what is between.
        self._gap_start: float | None = None

    def record_admission(self, num_cached: int, stats: SchedulerStats, now: float) -> None:
        if self._admitted_at is None:
            self._admitted_at = now
            self.cached_tokens = min(num_cached, self._prompt_length)
            if self._is_live:
                stats.queue_time.observe(now - self.arrived_at)
            stats.prefix_queries += self._prompt_length
            stats.prefix_hits += self.cached_tokens

    def record_prefill(self, stats: SchedulerStats, now: float) -> None:
        if self._first_token_at is None:
            self._first_token_at = now
            # With output from an earlier scheduler, the client had its first token long ago.
            if not self._came_with_output:
                stats.prompt_tokens += self._prompt_length
                if self._is_live:
                    stats.first_token.observe(self._age + now - self.arrived_at)
        if self._gap_start is not None:
            stats.inter_token.observe(now - self._gap_start)
        self._gap_start = now

    def record_last_decode(self, time: float) -> None:
        if self._gap_start is not None:
            self._gap_start = max(self._gap_start, time)

    def record_preemption(self, stats: SchedulerStats) -> None:
        self._preemptions += 1
        stats.preemptions += 1

    def record_failover(self, stats: SchedulerStats) -> None:
        self._failovers += 1
        stats.resumed_requests += 1

    def record_finish(self, finish: Finish, length: int, stats: SchedulerStats, now: float) -> None:
        """Also fills in the message's times and counts. `length` is of prompt and output."""
        admitted = now if self._admitted_at is None else self._admitted_at
        first_token = now if self._first_token_at is None else self._first_token_at
        finish.queued_seconds = admitted - self.arrived_at
        finish.prefill_seconds = first_token - admitted
        finish.decode_seconds = now - first_token
        if self.cached_tokens or self._preemptions or self._failovers:
            finish.cached_tokens = self.cached_tokens
            finish.preemptions = self._preemptions
            finish.failovers = self._failovers
        if self._is_live and finish.reason in SUCCESSES:
            stats.end_to_end.observe(self._age + now - self.arrived_at)
            stats.prompt_length.observe(self._prompt_length)
            stats.output_length.observe(length - self._prompt_length)
