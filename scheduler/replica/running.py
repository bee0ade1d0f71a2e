"""A sequence on one replica, from its admission until it finishes or is moved."""

from ..cache.encoder_cache import ImageUse
from ..cache.manager import BlockTables
from ..requests.sequence import Sequence
from .decode_batch import DecodeBatch
from .draft_state import DraftState

_NO_RANKS: frozenset[int] = frozenset()


class RunningSequence:
    def __init__(
        self,
        sequence: Sequence,
        slot: int,
        lora_slot: int,
        block_tables: BlockTables,
        num_cached: int,
        chunk_ends: list[int],
        images: list[ImageUse],
        num_workers: int,
    ) -> None:
        self.sequence = sequence
        self.slot = slot
        self.lora_slot = lora_slot
        self.block_tables = block_tables
        # The positions ahead, ascending, that no chunk may cross.
        self.chunk_ends = chunk_ends
        # The images that its remaining chunks need, in order.
        self.images = images
        self.prefill_length = sequence.prefill_length()
        # Tokens of the prefill that no step has been given yet.
        self.num_prefill_left = self.prefill_length - num_cached
        # Whether its last chunk gives a token. It does not for pooling, or prompt logprobs alone.
        self.samples = self.prefill_length == len(sequence.tokens) and not sequence.pools
        # The number of the step that carried its Admission, or 0 while none has.
        self.admission_step = 0
        self.batch: DecodeBatch | None = None
        # None until it is considered for a draft.
        self.draft_state: DraftState | None = None
        # It has left its slot, so whatever steps in flight give it is discarded.
        self.removed = False
        # Its computed tokens while it is in no decode batch.
        self._num_computed = num_cached
        # The workers that have yet to build its grammar.
        self._awaited_ranks = _NO_RANKS
        if sequence.group.has_grammar and self.samples:
            self._awaited_ranks = frozenset(range(num_workers))

    def num_computed_tokens(self) -> int:
        """Tokens whose KV is cached, or will be once the scheduled steps have run."""
        if self.batch is None:
            return self._num_computed
        return self.batch.num_computed_tokens(self.slot)

    def num_runnable_tokens(self) -> int:
        """How many of its tokens could go into the next step as a chunk."""
        if not (self._awaited_ranks or self.images or self.chunk_ends):
            return self.num_prefill_left
        end = self.prefill_length - bool(self._awaited_ranks)
        if self.chunk_ends:
            end = min(end, self.chunk_ends[0])
        for use in self.images:
            missing = use.first_missing()
            if missing is not None:
                end = min(end, missing)
                break
        return max(end - self._num_computed, 0)

    def min_chunk_length(self) -> int:
        """Of its next chunk, which must reach the end of any bidirectional tile that it enters."""
        return self.sequence.tile_around(self._num_computed + 1).stop - self._num_computed

    def max_chunk_length(self, limit: int) -> int:
        """Of its next chunk, if that may have `limit` of its runnable tokens."""
        return self.sequence.chunk_length(self._num_computed, self._num_computed + limit)

    def mark_sent(self, step_number: int) -> None:
        self.admission_step = step_number

    def on_grammar_ready(self, rank: int, step_number: int) -> None:
        # Any other step admitted an earlier sequence to this slot.
        if step_number == self.admission_step:
            self._awaited_ranks -= {rank}

    def advance_prefill(self, length: int) -> int:
        """Returns its computed tokens."""
        self.num_prefill_left -= length
        self._num_computed += length
        if self.chunk_ends and self.chunk_ends[0] == self._num_computed:
            del self.chunk_ends[0]
        return self._num_computed

    def join(self, batch: DecodeBatch) -> None:
        batch.add(self.sequence, self.slot, self.block_tables.pages, self._num_computed)
        self.batch = batch

    def leave_batch(self) -> None:
        assert self.batch is not None
        self._num_computed = self.batch.remove(self.slot)
        self.batch = None

    def accept_drafts(self, count: int) -> None:
        """Counts so many draft tokens as computed. With its last token it leaves its batch."""
        batch = self.batch
        assert batch is not None
        self.leave_batch()
        self._num_computed += count
        if self._num_computed < self.sequence.max_length - 1:
            self.join(batch)

    def mark_removed(self) -> None:
        if self.batch is not None:
            self.sequence.metrics.record_last_decode(self.batch.last_output_at)
            self.leave_batch()
        self.sequence.leave_slot()
        self.removed = True
