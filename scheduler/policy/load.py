"""Measures live traffic in replicas, so that twice the traffic reads as about twice the load.

A step costs its tokens and a fixed overhead. Tokens are work that some replica must do. The
overhead is needed only as far as the replica is full: of sequences, of KV or of tokens. So a
replica reads 1 when any of the three runs out, and the share of its time that prompts take counts
in full. Slots alone would mislead, since they fill ever faster as steps get longer.
"""

from collections.abc import Mapping
from itertools import islice

from ...protos.cache_groups import pages_needed, pool_sizes
from ..config import SchedulerConfig
from ..replica.inflight import InflightStep
from ..replica.state import ReplicaState
from ..requests.waiting import WaitingQueue
from ..stats import SchedulerStats
from .autoscaler import Load

# For the ingresses to reach a new scheduler, and submit their requests again.
_RECONNECT_SECONDS = 5.0
# The backlog of a pause may take this many times its length to clear, up to the limit.
_CATCH_UP_FACTOR, _MAX_CATCH_UP_SECONDS = 6, 600.0
# The waiting sequences whose lengths stand for all.
_SAMPLE_SIZE = 256


def replica_load(fullness: float, live_tokens: float, all_tokens: float, overhead: int) -> float:
    """Of a replica while it runs one step. An attached batch's tokens only make that longer."""
    return (live_tokens + fullness * overhead) / (all_tokens + overhead)


class LoadMeter:
    def __init__(
        self,
        config: SchedulerConfig,
        replicas: Mapping[int, ReplicaState],
        queue: WaitingQueue,
        stats: SchedulerStats,
    ) -> None:
        self._config, self._replicas, self._queue, self._stats = config, replicas, queue, stats
        self._num_slots = min(config.shapes.max_num_seqs, config.shapes.max_num_batched_tokens)
        self._known_from: float | None = None
        self._submissions = 0
        self._paused_at: float | None = None
        self._had_backlog = False
        self._catch_up_until = 0.0

    def set_paused(self, is_paused: bool, now: float) -> None:
        """For a pause, or an update of the weights. Call it before either moves a sequence."""
        if is_paused and self._paused_at is None:
            self._paused_at = now
            self._had_backlog = self._num_waiting >= self._num_slots and now >= self._catch_up_until
        elif not is_paused and self._paused_at is not None:
            seconds = min(_CATCH_UP_FACTOR * (now - self._paused_at), _MAX_CATCH_UP_SECONDS)
            self._paused_at = None
            if not self._had_backlog:
                self._catch_up_until = max(self._catch_up_until, now + seconds)

    def measure(self, has_live_suspects: bool, now: float) -> Load | None:
        """None while the load says nothing of the traffic: after a start, and around a pause."""
        if self._known_from is None:
            self._known_from = now + _RECONNECT_SECONDS
        if now < self._known_from or self._paused_at is not None:
            return None
        replicas = self._replicas.values()
        if now < self._catch_up_until and self._num_waiting and any(r.usable for r in replicas):
            return None
        self._catch_up_until = 0.0
        before, self._submissions = self._submissions, self._stats.live_submissions
        busy = [replica for replica in replicas if replica.num_running > replica.num_background]
        is_idle = not (busy or self._num_waiting or has_live_suspects or before < self._submissions)
        return Load(sum(map(self._running_load, busy)), self._waiting_load(), is_idle)

    @property
    def _num_waiting(self) -> int:
        return self._queue.size - self._queue.num_background

    def _running_load(self, replica: ReplicaState) -> float:
        live = [each for each in replica.slots.running.values() if not each.sequence.is_background]
        kv_usage = replica.kv_cache.usage
        if replica.num_background:
            kv_usage = replica.kv_cache.usage_of([running.block_tables for running in live])
        held = max(len(live) / self._num_slots, kv_usage)
        # Each stage runs one of the oldest steps, or none.
        stages = self._config.num_stages
        steps = islice(replica.inflight.steps, stages)
        loads = [self._step_load(replica, step, held) for step in steps]
        return (sum(loads) + held * (stages - len(loads))) / stages

    def _step_load(self, replica: ReplicaState, step: InflightStep, held: float) -> float:
        chunks = zip(step.chunks, step.chunk_lengths, strict=True)
        live_tokens = sum(length for each, length in chunks if not each.sequence.is_background)
        decoding = map(replica.slots.running.get, step.slots[: step.num_decodes])
        live_tokens += sum(not each.sequence.is_background for each in decoding if each)
        fullness = max(held, live_tokens / self._config.shapes.max_num_batched_tokens)
        prompts = (running.sequence for running in (*step.chunks, *replica.prefilling))
        if step.freed_pixel_tiles and any(s.images and not s.is_background for s in prompts):
            # The step encodes images, which is prompt work that no token stands for.
            fullness = 1.0
        all_tokens = step.num_decodes + sum(step.chunk_lengths)
        return replica_load(fullness, live_tokens, all_tokens, self._config.step_overhead)

    def _waiting_load(self) -> float:
        """The slots or the pages that waiting sequences need, whichever is more."""
        if not (count := self._num_waiting):
            return 0.0
        live = (sequence for sequence in self._queue if not sequence.is_background)
        lengths = [len(sequence.tokens) for sequence in islice(live, _SAMPLE_SIZE)]
        shapes = self._config.shapes
        needed = pages_needed(shapes, sum(lengths) // len(lengths))
        kv_share = max(needed[pool] / (size - 1) for pool, size in pool_sizes(shapes).items())
        return count * max(1 / self._num_slots, kv_share)
