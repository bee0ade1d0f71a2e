"""The rows of a step that get logits, and the inputs of the graphs that sample from them."""

from dataclasses import dataclass

import numpy as np

from ..sampling.ops import NO_THRESHOLD, sampling_keys
from . import step_inputs as keys
from .buffers import ScheduledSequences, pad
from .input_batch import InputBatch


@dataclass(frozen=True)
class SamplingRows:
    # Into the flat batch.
    indices: np.ndarray
    # These are padded to the row bucket: each row's slot, its entry of the input batch, and the
    # position of the token that it draws.
    slots: np.ndarray
    columns: np.ndarray
    positions: np.ndarray

    @staticmethod
    def of(
        indices: np.ndarray, bucket: int, seqs: ScheduledSequences, batch: InputBatch
    ) -> "SamplingRows":
        slots = pad(np.empty(bucket, np.int32), seqs.token_slots[indices], batch.padding)
        positions = pad(np.empty(bucket, np.int64), seqs.token_positions[indices] + 1)
        return SamplingRows(indices, slots, batch.columns[slots], positions)

    @property
    def bucket(self) -> int:
        return len(self.slots)

    @property
    def is_greedy(self) -> bool:
        return not self.columns["inverse_temperature"].any()

    def write(self, inputs: keys.HostInputs) -> None:
        """Into arrays of zeros."""
        inputs[keys.LOGITS_INDICES][: len(self.indices)] = self.indices
        inputs[keys.ROW_SLOTS][: self.bucket] = self.slots
        inputs[keys.THRESHOLD][:] = NO_THRESHOLD
        rows, columns = slice(self.bucket), self.columns
        inputs[keys.TEMPERATURE][rows, 1] = columns["min_p_threshold"]
        if self.is_greedy:
            return
        for key in (keys.TEMPERATURE, keys.TOP_K, keys.TOP_P):
            inputs[key][rows, 0] = columns["inverse_temperature"]
        inputs[keys.TOP_K][rows, 1] = columns["top_k"]
        inputs[keys.TOP_P][rows, 2] = columns["top_p"]
        hashes = sampling_keys(columns["seed"], columns["choice"], self.positions)
        inputs[keys.SAMPLING_KEYS][rows] = hashes
