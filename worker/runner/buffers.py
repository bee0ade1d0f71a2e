"""The host buffers that carry a step to the device.

They are allocated once, at the largest bucket. Each step overwrites all of the part that it
uses, padding included, so no step sees what an earlier one left.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...protos.worker_pb2 import ImageSpan, Step
from .input_batch import InputBatch


class HostBuffers:
    """Allocates every buffer that is reused between steps. None may carry anything to the next."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def allocate(self, shape: int | tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
        self.arrays.append(np.empty(shape, dtype))
        return self.arrays[-1]


@dataclass(frozen=True)
class ScheduledSequences:
    """The sequences of one step, in the order of the flat batch. The decoding ones come first."""

    slots: np.ndarray
    # Where each starts in its own sequence, and how many tokens it has in the step.
    positions: np.ndarray
    lengths: np.ndarray
    num_decoding: int
    # The padded number of tokens.
    bucket: int
    image_spans: Sequence[ImageSpan] = ()

    @staticmethod
    def of(step: Step, batch: InputBatch) -> "ScheduledSequences":
        decoding = len(step.decode_slots)
        ids = np.array([*step.decode_slots, *step.chunk_slots], np.int32)
        lengths = np.ones(len(ids), np.int32)
        lengths[decoding:] = step.chunk_lengths
        if step.draft_lengths:
            lengths[:decoding] += step.draft_lengths
        positions = batch.columns["computed"][ids]
        if step.decode_positions:
            positions[:decoding] = step.decode_positions
        spans = step.image_spans
        return ScheduledSequences(ids, positions, lengths, decoding, step.token_bucket, spans)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each starts in the flat batch."""
        return self.lengths.cumsum(dtype=np.int32) - self.lengths

    @property
    def num_tokens(self) -> int:
        return len(self.token_slots)

    @property
    def ends(self) -> np.ndarray:
        return self.positions + self.lengths

    @cached_property
    def token_slots(self) -> np.ndarray:
        return np.repeat(self.slots, self.lengths)

    @cached_property
    def token_positions(self) -> np.ndarray:
        shifts = np.repeat(self.positions - self.offsets, self.lengths)
        return np.arange(len(shifts)) + shifts

    @property
    def draft_indices(self) -> np.ndarray:
        """Where the draft tokens are in the flat batch."""
        is_draft = np.ones(self.lengths[: self.num_decoding].sum(), bool)
        is_draft[self.offsets[: self.num_decoding]] = False
        return np.flatnonzero(is_draft)

    @property
    def chunks(self) -> range:
        return range(self.num_decoding, len(self.slots))


def step_tokens(
    step: Step, seqs: ScheduledSequences, batch: InputBatch, draft_tokens: Sequence[int]
) -> np.ndarray:
    """The ids of the flat batch, with -1 for a slot's last sample."""
    ids = np.full(seqs.num_tokens, -1, np.int32)
    if step.decode_tokens:
        ids[seqs.offsets[: seqs.num_decoding]] = step.decode_tokens
    if draft_tokens:
        ids[seqs.draft_indices] = draft_tokens
    for i in seqs.chunks:
        position, offset, length = seqs.positions[i], seqs.offsets[i], seqs.lengths[i]
        ids[offset : offset + length] = batch.tokens[seqs.slots[i]][position : position + length]
    return ids


def pad(buffer: np.ndarray, values: np.ndarray, filler: float = 0) -> np.ndarray:
    """Overwrites all of `buffer`: first with `values`, and the rest with `filler`."""
    buffer[: len(values)] = values
    buffer[len(values) :] = filler
    return buffer
