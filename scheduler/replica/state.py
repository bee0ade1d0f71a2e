"""One replica in one epoch: whether it serves, what it has room for, and what runs on it."""

from enum import Enum, auto

from ..cache.draft_cache import DraftCache
from ..cache.encoder_cache import EncoderCache
from ..cache.lora_cache import LoraCache
from ..cache.manager import KvCacheManager, PrefixMatch
from ..config import SchedulerConfig
from ..requests.sequence import ORDINARY, TOKEN_BYTES, URGENT, Sequence
from ..requests.token_log import TokenLog
from ..requests.waiting import WaitingQueue
from ..stats import SchedulerStats
from .inflight import InflightSteps
from .micro_batches import MicroBatches
from .running import RunningSequence
from .slots import SlotTable
from .weights import ReplicaWeights
from .worker_monitor import WorkerMonitor

# A running sequence adds a token to each of a new one's steps, of which there are about this many.
_LOAD_PER_SEQUENCE = 128


class WaitReason(Enum):
    # No slot, pages or token budget. Later sequences must wait too, or large ones would starve.
    NO_ROOM = auto()
    # Its prefix is about to be computed for another sequence.
    PREFIX_PENDING = auto()
    ENCODER_BUSY = auto()
    # Its adapter is not in the hosts' memory yet, or has no slot on the devices.
    LORA_PENDING = auto()


class ReplicaState:
    def __init__(
        self,
        id: int,
        epoch: int,
        config: SchedulerConfig,
        encoder_cache: EncoderCache,
        queue: WaitingQueue,
        stats: SchedulerStats,
    ) -> None:
        shapes = config.shapes
        self.id = id
        self.epoch = epoch
        self._shapes = shapes
        self._page_size = shapes.page_size
        self._token_budget = shapes.max_num_batched_tokens
        self._queue = queue
        self._stats = stats

        # Every decoding sequence takes a token of the budget.
        self.slots = SlotTable(min(shapes.max_num_seqs, self._token_budget))
        self.kv_cache = KvCacheManager(shapes)
        self.draft_cache = DraftCache(shapes.page_size)
        self.encoder_cache = encoder_cache
        self.lora_cache = LoraCache(shapes, config.num_workers)
        self.weights = ReplicaWeights()
        self.token_log = TokenLog(self.slots.num_slots)
        self.micro_batches = MicroBatches(config.num_stages, shapes.page_size, self.slots.running)
        self.monitor = WorkerMonitor(id, epoch, config, stats)
        self.inflight = InflightSteps(config.num_workers, self.monitor.sampling_rank)
        # Sequences with chunks left to schedule, in the order in which they are served.
        self.prefilling: list[RunningSequence] = []
        # How many of its sequences are of attached batches.
        self.num_background = 0

        # When its workers answered their first step. None before that, and once it has failed.
        self.ready_at: float | None = None
        # Its node is about to go.
        self.draining = False
        # Since when it is no longer wanted, and only finishes what it has.
        self.leaving_since: float | None = None
        # It has failed, or is draining while another replica can take its work.
        self.evacuated = False
        # It admits nothing until it holds the right weights, and its caches have been emptied.
        self.has_stale_caches = True
        # It ran out of pages, and admits nothing until a sequence leaves.
        self._out_of_pages = False

    @property
    def usable(self) -> bool:
        return self.ready_at is not None and not self.evacuated and self.leaving_since is None

    @property
    def leaving(self) -> bool:
        return self.leaving_since is not None

    @property
    def has_left(self) -> bool:
        """Whether its workers can end with no loss to any request."""
        return self.leaving and not self.slots.running

    @property
    def num_running(self) -> int:
        return len(self.slots.running)

    def mark_ready(self, now: float) -> None:
        self.ready_at = now

    def mark_failed(self) -> None:
        self.ready_at = None

    def set_draining(self, draining: bool) -> None:
        self.draining = draining

    def set_leaving(self, since: float | None) -> None:
        self.leaving_since = since

    def hand_over(self) -> list[Sequence]:
        """Removes all sequences, which counts neither as a failover nor as a preemption."""
        sequences = []
        for running in list(self.slots.running.values()):
            self.remove(running)
            running.sequence.set_tier(ORDINARY if running.sequence.is_background else URGENT)
            sequences.append(running.sequence)
        return sequences

    def evacuate(self) -> list[Sequence]:
        """Removes all sequences, and admits none until `reopen`."""
        self.evacuated = True
        sequences = []
        for running in list(self.slots.running.values()):
            self.remove(running)
            running.sequence.set_tier(URGENT)
            running.sequence.metrics.record_failover(self._stats)
            sequences.append(running.sequence)
        return sequences

    def reopen(self) -> None:
        self.evacuated = False

    def begin_cache_reset(self) -> list[Sequence]:
        """Preempts all sequences, and admits none until `end_cache_reset`."""
        self.has_stale_caches = True
        return [self.preempt(running) for running in list(self.slots.running.values())]

    def end_cache_reset(self) -> None:
        """No step may be in flight."""
        self.has_stale_caches = False
        self.kv_cache = KvCacheManager(self._shapes)
        self.encoder_cache.clear()

    def find(self, sequence: Sequence) -> RunningSequence | None:
        if sequence.slot is None or sequence.replica_id != self.id:
            return None
        return self.slots.running[sequence.slot]

    def is_open(self) -> bool:
        """Whether it admits sequences, and has a slot for one."""
        is_closed = self._out_of_pages or self.has_stale_caches
        return bool(self.slots.free) and not is_closed and self.usable

    def load(self) -> int:
        """The work that a new sequence would wait for or run beside, in tokens."""
        load = len(self.slots.running) * _LOAD_PER_SEQUENCE
        for running in self.prefilling:
            load += running.num_prefill_left
        return load

    def is_busy(self, priority: int) -> bool:
        """Whether prompts that go before this priority fill the next step already."""
        ahead = 0
        for running in self.prefilling:
            if running.sequence.priority <= priority:
                ahead += running.num_runnable_tokens()
        return ahead >= self._token_budget or self.slots.is_step_full()

    def reason_to_wait(self, sequence: Sequence, match: PrefixMatch) -> WaitReason | None:
        """Why an open replica cannot start on the sequence in its next step, or None."""
        prefilling = (running.block_tables for running in self.prefilling)
        fits = self.kv_cache.can_allocate(sequence, match, prefilling, len(self.slots.running))
        if not fits or self.is_busy(sequence.priority):
            return WaitReason.NO_ROOM
        return self.reason_to_defer(sequence, match)

    def reason_to_defer(self, sequence: Sequence, match: PrefixMatch) -> WaitReason | None:
        """Why the sequence should wait even if there is room for it, or None."""
        if self.prefilling and self._is_prefix_pending(sequence, match.num_tokens):
            return WaitReason.PREFIX_PENDING
        if sequence.images and self.encoder_cache.is_backlogged():
            return WaitReason.ENCODER_BUSY
        return None

    def admit(self, sequence: Sequence, match: PrefixMatch, now: float) -> None:
        """Gives a sequence a slot and block tables."""
        slot, num_cached = self.slots.free[-1], match.num_tokens
        tables = self.kv_cache.allocate(sequence, match)
        ends = self.kv_cache.chunk_ends(sequence, match)
        images = self.encoder_cache.add(sequence, num_cached) if sequence.images else []
        num_workers = self.monitor.num_workers
        lora_slot = self.lora_cache.acquire(sequence.lora) if sequence.lora else 0
        running = RunningSequence(
            sequence, slot, lora_slot, tables, num_cached, ends, images, num_workers
        )
        self.slots.add(running)
        self.num_background += sequence.is_background
        self.prefilling.append(running)
        if len(self.prefilling) > 1:
            self.prefilling.sort(key=lambda running: running.sequence.priority)
        self._queue.add_running(sequence)
        sequence.take_slot(self.id, slot)
        sequence.metrics.record_admission(num_cached, self._stats, now)

    def advance_prefill(self, running: RunningSequence, length: int) -> None:
        """Counts a scheduled chunk as computed, and lets others share the pages that it fills."""
        sequence = running.sequence
        self.kv_cache.cache_prefill(running.block_tables, running.advance_prefill(length))
        if not running.num_prefill_left:
            self.prefilling.remove(running)
            if running.samples:
                sequence.start_sampling(self.token_log, running.slot)

    def remove(self, running: RunningSequence) -> None:
        """Frees the slot at once, and the pages once the steps in flight have returned."""
        sequence = running.sequence
        running.mark_removed()
        self.slots.remove(running)
        self.num_background -= sequence.is_background
        if running.num_prefill_left:
            self.prefilling.remove(running)
        if running.images:
            self.encoder_cache.free(running.images)
        if sequence.lora:
            self.lora_cache.release(sequence.lora)
        self._queue.remove_running(sequence)
        self._out_of_pages = False

        num_computed, length = running.num_computed_tokens(), len(sequence.tokens)
        if num_computed >= length:
            # A token is still in flight. It is discarded, and its KV is not cached.
            num_computed = length
            self.inflight.discard(running.slot)
        if self.inflight.steps:
            self.inflight.defer_free((running.block_tables, num_computed))
        else:
            self.kv_cache.free(running.block_tables, num_computed)

    def preempt(self, running: RunningSequence) -> Sequence:
        self.remove(running)
        running.sequence.metrics.record_preemption(self._stats)
        return running.sequence

    def preempt_for_pages(self) -> Sequence:
        """Lets the others grow. Admitting a new sequence in its place would only thrash."""
        sequence = self.preempt(self.least_important())
        self._out_of_pages = True
        return sequence

    def least_important(self) -> RunningSequence:
        """Within a priority it is of the request that runs the most, and the last that came."""

        def rank(running: RunningSequence) -> tuple[int, int]:
            return running.sequence.priority, len(self._queue.running_in(running.sequence.group))

        return max(reversed(self.slots.running.values()), key=rank)

    def check_invariants(self) -> None:
        running, steps = self.slots.running.values(), self.inflight.steps
        self.slots.check_invariants()
        self.inflight.check_invariants(self.slots.running)
        self.micro_batches.check_invariants([step.batch for step in steps if step.batch])
        deferred = [tables for step in steps for tables, _ in step.deferred_frees]
        self.kv_cache.check_invariants([each.block_tables for each in running] + deferred)
        self.encoder_cache.check_invariants(
            [use for each in running for use in each.images],
            sum(step.freed_pixel_tiles for step in steps),
        )
        self.lora_cache.check_invariants(
            [(each.sequence.lora, each.lora_slot) for each in running if each.sequence.lora]
        )
        self.token_log.check_invariants(
            {each.slot for each in running if each.samples and not each.num_prefill_left}
        )

        prefilling = [each for each in running if each.num_prefill_left]
        prefilling.sort(key=lambda each: each.sequence.priority)
        assert self.prefilling == prefilling, "the wrong sequences are prefilling"
        may_run = self.ready_at is not None and not self.evacuated
        assert may_run or not running, "a replica that does not serve has sequences"
        num_background = sum(each.sequence.is_background for each in running)
        assert self.num_background == num_background, "attached batches are miscounted"
        assert not (self.has_stale_caches and running), "a sequence runs on stale caches"
        awaited = {each for step in steps for each in (*step.prefilled, *step.finishing)}
        for each in running:
            assert each.sequence.replica_id == self.id, "a sequence names another replica"
            assert each.num_prefill_left or each.batch or each in awaited, "a sequence is stuck"
            tokens, table = max(each.prefill_length, each.num_computed_tokens()), each.block_tables
            needed = -(-tokens // self._page_size) if table.full else 0
            assert len(table.pages) == needed, "a block table has the wrong length"

    def _is_prefix_pending(self, sequence: Sequence, num_cached: int) -> bool:
        """Whether a running sequence will soon cache more of this one's prefix."""
        reusable = sequence.reusable_tokens()
        if num_cached + self._page_size > reusable:
            return False
        for running in self.prefilling:
            other, end = running.sequence, num_cached + self._page_size
            if self.kv_cache.has_snapshots:
                end = next((each for each in running.chunk_ends if each > num_cached), 0)
            if (
                running.num_computed_tokens() < end < running.prefill_length
                and end <= reusable
                and other.salt == sequence.salt
                and other.priority <= sequence.priority
                and sequence.cache_key().startswith(other.cache_key()[: end * TOKEN_BYTES])
            ):
                return True
        return False
