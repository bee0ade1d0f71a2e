"""A step that is queued on the device, and reading its result."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

import jax
import numpy as np

from ...protos.sampling_pb2 import TokenLogprobs
from ...protos.worker_pb2 import StepResult
from ..backend.device import Device


@dataclass(frozen=True)
class PendingLogprobs:
    """The two outputs of the logprobs graph, and which of their rows were asked for."""

    values: jax.Array
    ids: jax.Array
    rows: np.ndarray
    # For each of `rows`, how many top logprobs.
    counts: np.ndarray

    def read(self, device: Device) -> Iterator[TokenLogprobs]:
        width = 1 + int(self.counts.max())
        values = device.download(self.values)[self.rows, :width]
        ids = device.download(self.ids)[self.rows, :width].tolist()
        # Tokens that cannot be drawn all tie for the last place, and are left out.
        counts = np.minimum(self.counts, (values[:, 1:] != -np.inf).sum(1)).tolist()
        for count, row_values, row_ids in zip(counts, values.tolist(), ids, strict=True):
            yield TokenLogprobs(
                logprob=row_values[0],
                rank=row_ids[0],
                top_tokens=row_ids[1 : 1 + count],
                top_logprobs=row_values[1 : 1 + count],
            )


@dataclass
class PendingStep:
    result: StepResult
    vocab_size: int
    hidden: jax.Array | None = None
    tokens: jax.Array | None = None
    num_rows: int = 0
    logprobs: PendingLogprobs | None = None
    # (slot, first position, logprobs)
    prompt_logprobs: list[tuple[int, int, PendingLogprobs]] = field(default_factory=list)
    # Its first `num_rows` rows are wanted, as those of `tokens` are.
    pooled: jax.Array | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)
    _is_read: bool = False

    def read(self, device: Device) -> StepResult:
        """Waits for the device. Any thread may call this, and more than once."""
        with self._lock:
            if not self._is_read:
                self._fill(device)
                self._is_read = True
                self.hidden = self.tokens = self.logprobs = self.pooled = None
                self.prompt_logprobs.clear()
        return self.result

    def _fill(self, device: Device) -> None:
        result = self.result
        if self.tokens is not None:
            tokens = device.download(self.tokens)[: self.num_rows]
            result.tokens.extend(tokens.tolist())
            for row in np.flatnonzero(tokens >= self.vocab_size).tolist():
                result.failures.add(row=row, message="The model's logits are NaN.")
        if self.pooled is not None:
            # A step that finishes no sequence is awaited too, or steps would pile up.
            pooled = device.download(self.pooled)[: self.num_rows]
            result.pooled.extend(row.tobytes() for row in pooled)
        if self.logprobs is not None:
            result.logprob_rows.extend(self.logprobs.rows.tolist())
            result.logprobs.extend(self.logprobs.read(device))
        for slot, position, logprobs in self.prompt_logprobs:
            result.prompt_logprobs.add(
                slot=slot, first_position=position, logprobs=logprobs.read(device)
            )
