"""What the scheduler remembers of a step from sending it until all workers have answered."""

from array import array
from collections import deque
from collections.abc import Sequence

from ...protos.worker_pb2 import StepResult
from ..cache.manager import BlockTables
from ..requests.token_log import SLOT_TYPE
from .decode_batch import DecodeBatch, RowSpan
from .running import RunningSequence
from .worker_monitor import ReplicaFault

# The arguments of a `KvCacheManager.free` that has to wait.
DeferredFree = tuple[BlockTables, int]


class InflightStep:
    """A record that the step's builder fills in. From then on it belongs to `InflightSteps`."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.batch: DecodeBatch | None = None
        # The slot of each sampling row, and the ingresses that the rows belong to.
        self.slots = array(SLOT_TYPE)
        self.spans: list[RowSpan] = []
        # The first so many rows decode.
        self.num_decodes = 0
        # By decoding row: the length of its draft. Their rows follow those of `slots`, in order.
        self.drafts: dict[int, int] = {}
        # Of all of them, unless a draft model draws them.
        self.draft_tokens: Sequence[int] = ()
        # Sequences with a chunk in the step; those whose last chunk it is; those that it finishes.
        self.chunks: list[RunningSequence] = []
        self.prefilled: list[RunningSequence] = []
        self.finishing: list[RunningSequence] = []
        # The tokens of each of `chunks`.
        self.chunk_lengths: list[int] = []
        # The sequence of each pooled row.
        self.pooled: list[RunningSequence] = []
        self.freed_pixel_tiles = 0

        # Block tables of removed sequences, which this step is the last that may use.
        self.deferred_frees: list[DeferredFree] = []
        # The rows whose sequences have been removed since the step was sent, last first.
        self.discarded_rows: list[int] = []
        self.num_results = 0
        # That of the worker which samples.
        self.result: StepResult | None = None

    def discard(self, slot: int) -> None:
        """Drops the token that the step gives to a slot, if it gives one."""
        if slot in self.slots:
            rows = {*self.discarded_rows, self.slots.index(slot)}
            self.discarded_rows = sorted(rows, reverse=True)


class InflightSteps:
    def __init__(self, num_workers: int, sampling_rank: int) -> None:
        # Oldest first.
        self.steps: deque[InflightStep] = deque()
        # Of the last step that was sent.
        self.last_number = 0
        # The last step with tokens had drafts, so the workers do not know how far its slots came.
        self.had_drafts = False
        self._num_workers = num_workers
        self._sampling_rank = sampling_rank

    def add(self, step: InflightStep) -> None:
        self.steps.append(step)
        self.last_number = step.number
        if step.slots or step.chunks:
            self.had_drafts = bool(step.drafts)

    def discard(self, slot: int) -> None:
        for step in self.steps:
            step.discard(slot)

    def defer_free(self, free: DeferredFree) -> None:
        self.steps[-1].deferred_frees.append(free)

    def on_result(self, rank: int, result: StepResult) -> InflightStep | None:
        """Takes the step out and returns it, if this is the last worker to answer it."""
        step = self.steps[result.number - self.steps[0].number]
        step.num_results += 1
        if rank == self._sampling_rank:
            rows = len(step.slots) + sum(step.drafts.values())
            if (count := len(result.tokens)) != rows:
                raise ReplicaFault(f"step {step.number} gave {count} tokens for {rows} rows")
            if len(result.pooled) != len(step.pooled):
                count, rows = len(result.pooled), len(step.pooled)
                raise ReplicaFault(f"step {step.number} pooled {count} of {rows} sequences")
            step.result = result
        # Each worker answers in order, so only the oldest step can be complete.
        return self.steps.popleft() if step.num_results == self._num_workers else None

    def check_invariants(self, running: dict[int, RunningSequence]) -> None:
        for number, step in enumerate(self.steps, self.last_number + 1 - len(self.steps)):
            assert step.number == number, "the steps in flight have a gap"
            assert sum(span[1] for span in step.spans) == len(step.slots), "a row has no ingress"
            for row, slot in enumerate(step.slots):
                is_owned = slot in running and 0 < running[slot].admission_step <= number
                assert is_owned != (row in step.discarded_rows), "a token would be misdelivered"
