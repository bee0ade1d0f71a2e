"""Putting a replica's next step together."""

from collections.abc import Callable, Collection

from ...protos.buckets import bucket_for
from ...protos.engine_state_pb2 import Weights
from ...protos.scheduler_pb2 import ToIngress
from ...protos.worker_pb2 import Step, ToWorker
from ..config import SchedulerConfig
from ..replica.decode_batch import DecodeBatch
from ..replica.inflight import InflightStep
from ..replica.running import RunningSequence
from ..replica.state import ReplicaState
from ..requests.sequence import Sequence
from ..speculation.proposer import DraftLengths, Proposer
from ..stats import SchedulerStats
from .chunking import num_prefill_tokens


class StepBuilder:
    def __init__(
        self,
        config: SchedulerConfig,
        proposer: Proposer | None,
        requeue: Callable[[Sequence], None],
        stats: SchedulerStats,
    ) -> None:
        """`requeue` takes the sequences that are preempted."""
        shapes = config.shapes
        self._requeue = requeue
        self._stats = stats
        self._max_inflight = config.max_inflight_steps
        self._overhead = config.step_overhead
        self._token_budget = shapes.max_num_batched_tokens
        self._token_buckets = shapes.token_buckets[:]
        self._decode_buckets = shapes.decode_buckets[:] + self._token_buckets
        self._row_buckets = shapes.row_buckets[:]
        self._proposer = proposer

    def build(self, replica: ReplicaState, with_tokens: bool) -> ToWorker | None:
        """The step to send now, or None if there is nothing to do or no room for it."""
        steps = replica.inflight.steps
        if len(steps) >= self._max_inflight or (steps and steps[-1].drafts):
            return None
        batch = replica.micro_batches.next_batch() if with_tokens else None
        if batch is not None and not self._make_room(replica, batch):
            return None
        drafts = batch and self._proposer and self._proposer.plan(replica, batch)
        if drafts and steps:
            # A draft follows the last token, which is still in flight.
            return None

        message = ToWorker()
        step, inflight = message.step, InflightStep(replica.inflight.last_number + 1)
        replica.slots.write_changes(step, inflight.number)
        if replica.lora_cache.has_changes():
            replica.lora_cache.write_changes(step, inflight.number)
        if replica.encoder_cache.has_work():
            num_decodes = batch.size if batch else 0
            inflight.freed_pixel_tiles = replica.encoder_cache.schedule(step, num_decodes)
        grown: list[RunningSequence] = []
        if batch is not None and batch.size:
            grown = self._grow(replica, batch, step)
            replica.micro_batches.schedule(batch, step, inflight)
            if drafts or replica.inflight.had_drafts:
                _write_positions(replica, step)
        num_tokens = inflight.num_decodes = len(inflight.slots)
        if drafts and self._proposer:
            num_tokens += _add_drafts(self._proposer.write(replica, drafts, step), step, inflight)
        if replica.prefilling and with_tokens:
            num_tokens += self._add_chunks(replica, step, inflight)
        if replica.kv_cache.windows:
            for running in (*grown, *inflight.chunks):
                replica.kv_cache.free_behind(running.block_tables, running.num_computed_tokens())
        if num_tokens:
            self._set_buckets(replica, step, inflight, num_tokens)
        elif not step.ByteSize():
            return None

        step.epoch, step.number = replica.epoch, inflight.number
        replica.inflight.add(inflight)
        return message

    def build_reset(self, replica: ReplicaState, weights: Weights | None) -> ToWorker:
        """The first step, which makes the workers forget whatever an earlier scheduler left."""
        step = Step(epoch=replica.epoch, number=replica.monitor.first_step, reset=True)
        if weights is not None:
            replica.weights.load(weights, step)
        replica.inflight.add(InflightStep(step.number))
        return ToWorker(step=step)

    def build_update(self, replica: ReplicaState, weights: Weights) -> ToWorker:
        """The step that loads other weights, for a replica on which nothing runs."""
        step = Step(epoch=replica.epoch, number=replica.inflight.last_number + 1)
        replica.slots.write_changes(step, step.number)
        replica.weights.load(weights, step)
        replica.inflight.add(InflightStep(step.number))
        return ToWorker(step=step)

    def _make_room(self, replica: ReplicaState, batch: DecodeBatch) -> bool:
        """Preempts until the batch can grow. False while steps in flight may yet free pages."""
        while (slots := batch.growing_tables()) and not self._can_grow(replica, slots):
            if replica.inflight.steps:
                return False
            self._requeue(replica.preempt_for_pages())
        return True

    def _can_grow(self, replica: ReplicaState, slots: Collection[int]) -> bool:
        growing = map(replica.slots.running.__getitem__, slots)
        tables = ((each.block_tables, each.num_computed_tokens()) for each in growing)
        return replica.kv_cache.can_grow(len(slots), tables)

    def _grow(self, replica: ReplicaState, batch: DecodeBatch, step: Step) -> list[RunningSequence]:
        """Gives pages to the sequences that start one. Returns those that may have passed one."""
        cache, pages = replica.kv_cache, batch.growing_tables()
        if pages:
            cache.grow_full(pages, step)
        grown = [replica.slots.running[slot] for slot in pages] if cache.windows else []
        for running in grown:
            start = running.num_computed_tokens()
            cache.extend(running.block_tables, running.slot, start, start + 1, step)
        return grown

    def _add_chunks(self, replica: ReplicaState, step: Step, inflight: InflightStep) -> int:
        """Returns how many tokens they have."""
        num_decodes = inflight.num_decodes
        runnable = list(map(RunningSequence.num_runnable_tokens, replica.prefilling))
        wanted = min(sum(runnable), self._token_budget - num_decodes)
        if not wanted:
            return 0
        total = num_prefill_tokens(wanted, num_decodes, self._token_buckets, self._overhead)
        used = 0
        for index, running in enumerate(replica.prefilling[:]):
            length = min(runnable[index], total - used)
            if length and running.images:
                if not used and length < (least := running.min_chunk_length()):
                    # The first chunk takes a larger bucket, or its tile might wait for ever.
                    bucket = bucket_for(num_decodes + least, self._token_buckets)
                    total = min(wanted, bucket - num_decodes)
                    length = min(runnable[index], total)
                length = running.max_chunk_length(length)
            if length and replica.kv_cache.windows:
                start, tables = running.num_computed_tokens(), running.block_tables
                length = replica.kv_cache.extend(tables, running.slot, start, start + length, step)
            if length:
                self._add_chunk(replica, running, length, num_decodes + used, step, inflight)
                used += length
        if not (used or num_decodes or replica.inflight.steps):
            # No prompt got a page, and nothing runs that would free one.
            self._requeue(replica.preempt_for_pages())
        return used

    def _add_chunk(
        self,
        replica: ReplicaState,
        running: RunningSequence,
        length: int,
        batch_offset: int,
        step: Step,
        inflight: InflightStep,
    ) -> None:
        step.chunk_slots.append(running.slot)
        step.chunk_lengths.append(length)
        inflight.chunks.append(running)
        inflight.chunk_lengths.append(length)
        if images := running.images:
            start = running.num_computed_tokens()
            replica.encoder_cache.add_spans(step, images, start, start + length, batch_offset)
        replica.advance_prefill(running, length)
        if running.num_prefill_left:
            return
        sequence = running.sequence
        inflight.prefilled.append(running)
        if running.samples:
            ids = ToIngress(ids=[sequence.id]).SerializeToString()
            inflight.spans.append((sequence.ingress_id, 1, ids))
            inflight.slots.append(running.slot)
        if sequence.pools:
            inflight.pooled.append(running)
        elif running.prefill_length + 1 >= sequence.max_length:
            inflight.finishing.append(running)
        else:
            replica.micro_batches.on_prefill_scheduled(running)

    def _set_buckets(
        self, replica: ReplicaState, step: Step, inflight: InflightStep, num_tokens: int
    ) -> None:
        buckets = self._token_buckets if inflight.chunks else self._decode_buckets
        step.token_bucket = bucket = bucket_for(num_tokens, buckets)
        if num_rows := len(inflight.slots) + sum(step.draft_lengths):
            step.row_bucket = bucket_for(num_rows, self._row_buckets)
        totals = self._stats.replicas[replica.id]
        totals.steps += 1
        totals.tokens += num_tokens
        totals.bucket_tokens += bucket


def _add_drafts(lengths: DraftLengths, step: Step, inflight: InflightStep) -> int:
    """Returns how many tokens they have."""
    step.draft_lengths.extend(lengths.get(slot, 0) for slot in inflight.slots)
    inflight.drafts = {row: length for row, length in enumerate(step.draft_lengths) if length}
    inflight.draft_tokens = step.draft_tokens
    return sum(step.draft_lengths)


def _write_positions(replica: ReplicaState, step: Step) -> None:
    """In a step with drafts, and after one. No token is in flight then."""
    for slot in step.decode_slots:
        tokens = replica.slots.running[slot].sequence.tokens
        step.decode_tokens.append(tokens[-1])
        step.decode_positions.append(len(tokens) - 1)
