"""A replica's decode batches: one for each pipeline stage, so that all stages have work.

A single stage feeds its samples back on the device, so its one batch is always ready. In a pipeline
the samples go through the scheduler, and a batch waits until its last step has returned.
"""

from collections import deque
from collections.abc import Mapping

from ...protos.worker_pb2 import Step
from .decode_batch import DecodeBatch
from .inflight import InflightStep
from .running import RunningSequence


class MicroBatches:
    def __init__(
        self, num_stages: int, page_size: int, running: Mapping[int, RunningSequence]
    ) -> None:
        self.is_pipelined = num_stages > 1
        self._running = running
        self._batches = [DecodeBatch(page_size) for _ in range(num_stages)]
        # Batches with no step in flight, in the order in which they run.
        self._ready = deque(self._batches)
        # By slot, and only in a pipeline.
        self._last_samples: dict[int, int] = {}

    def next_batch(self) -> DecodeBatch | None:
        """The one to run next, after levelling it with the smallest. None if none can run."""
        if not self.is_pipelined:
            return self._batches[0] if self._batches[0].size else None
        batch = next((batch for batch in self._ready if batch.size), None)
        if batch is not None:
            smallest = self._smallest(batch.last_output_at)
            for _ in range((batch.size - smallest.size) // 2):
                running = self._running[batch.last_slot()]
                running.leave_batch()
                running.join(smallest)
        return batch

    def schedule(self, batch: DecodeBatch, step: Step, inflight: InflightStep) -> None:
        """Adds one token for each of the batch's sequences to a step that has none yet."""
        inflight.batch = batch
        for slot in batch.advance(inflight.slots, inflight.spans):
            running = self._running[slot]
            running.leave_batch()
            inflight.finishing.append(running)
        step.decode_slots.extend(inflight.slots.tolist())
        if self.is_pipelined:
            self._ready.remove(batch)
            step.decode_tokens.extend(map(self._last_samples.__getitem__, inflight.slots))

    def on_prefill_scheduled(self, running: RunningSequence) -> None:
        if not self.is_pipelined:
            running.join(self._batches[0])

    def on_pipeline_output(self, inflight: InflightStep, tokens: list[int], now: float) -> None:
        self._last_samples.update(zip(inflight.slots, tokens, strict=True))
        if inflight.batch is not None:
            self._ready.append(inflight.batch)
        for running in inflight.prefilled:
            if not running.removed:
                running.join(self._smallest(now))

    def check_invariants(self, in_flight: list[DecodeBatch]) -> None:
        """`in_flight` has the batch of each step that has not returned."""
        accounted = [*self._ready, *(in_flight if self.is_pipelined else ())]
        assert sorted(accounted, key=id) == sorted(self._batches, key=id), "a batch is lost"
        for batch in self._batches:
            members = {
                slot: (running.sequence, running.block_tables.pages)
                for slot, running in self._running.items()
                if running.batch is batch
            }
            batch.check_invariants(members)

    def _smallest(self, last_output_at: float) -> DecodeBatch:
        """For sequences to join. If it is empty, it takes over the time of their last token."""
        batch = min(self._batches, key=lambda batch: batch.size)
        if not batch.size:
            batch.record_output(last_output_at)
        return batch
