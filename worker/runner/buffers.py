"""The host buffers that carry a step to the device.

They are allocated once, at the largest bucket. Each step overwrites all of the part that it
uses, padding included, so no step sees what an earlier one left.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ...protos.shapes_pb2 import Shapes
from ...protos.worker_pb2 import Step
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
    # Where each starts in its own sequence, and in the flat batch.
    positions: np.ndarray
    offsets: np.ndarray
    lengths: np.ndarray
    num_decoding: int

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
        offsets = np.cumsum(lengths, dtype=np.int32) - lengths
        return ScheduledSequences(ids, positions, offsets, lengths, decoding)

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


class EmbedBuffers:
    def __init__(self, shapes: Shapes, buffers: HostBuffers) -> None:
        self.packed = buffers.allocate(3 * shapes.token_buckets[-1], np.int32)

    def prepare(self, step: Step, seqs: ScheduledSequences, batch: InputBatch) -> np.ndarray:
        """[3, tokens]: the rows that the `embed` graph describes."""
        packed = self.packed[: 3 * step.token_bucket].reshape(3, -1)
        ids, sources, image_rows = packed
        ids[:], sources[:], image_rows[:] = 0, -1, -1
        decoding = seqs.offsets[: seqs.num_decoding]
        if step.decode_tokens:
            ids[decoding] = step.decode_tokens
        else:
            sources[decoding] = seqs.slots[: seqs.num_decoding]
        if step.draft_tokens:
            ids[seqs.draft_indices] = step.draft_tokens
        for i in seqs.chunks:
            position, offset, length = seqs.positions[i], seqs.offsets[i], seqs.lengths[i]
            tokens = batch.tokens[seqs.slots[i]]
            ids[offset : offset + length] = tokens[position : position + length]
        for span in step.image_spans:
            rows = np.arange(span.cache_row, span.cache_row + span.length)
            image_rows[span.batch_offset : span.batch_offset + span.length] = rows
        return packed


def pad(buffer: np.ndarray, values: np.ndarray, filler: float = 0) -> np.ndarray:
    """Overwrites all of `buffer`: first with `values`, and the rest with `filler`."""
    buffer[: len(values)] = values
    buffer[len(values) :] = filler
    return buffer
