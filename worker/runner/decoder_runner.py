"""Runs a decoder on a flat batch: its embedding, the stage's layers and its output head."""

from dataclasses import dataclass
from functools import cache

import jax
import numpy as np

from ..backend.layers.layer_context import LORA_SLOTS
from .buffers import HostBuffers, ScheduledSequences, pad
from .decoder_graphs import DecoderGraphs
from .input_batch import InputBatch
from .layer_inputs import LayerInputs
from .programs import Programs
from .sampling_rows import SamplingRows
from .step_inputs import LOGITS_INDICES, TOKENS, DeviceInputs, HostInputs


@dataclass(frozen=True)
class ForwardPass:
    # [token bucket, hidden]
    hidden: jax.Array
    inputs: DeviceInputs


class DecoderRunner:
    """For the served model, or for its draft model."""

    def __init__(
        self, graphs: DecoderGraphs, programs: Programs, batch: InputBatch, buffers: HostBuffers
    ) -> None:
        config = graphs.config
        self._graphs, self._programs, self._batch = graphs, programs, batch
        self._row_buckets = list(config.shapes.row_buckets)
        largest = config.shapes.token_buckets[-1]
        self._layer_inputs = LayerInputs(config, graphs.layers.input_specs(largest), batch)
        self._packed = buffers.allocate(graphs.layout(largest).size, np.int32)
        self._views = cache(lambda tokens: graphs.layout(tokens).views(self._packed))
        self._logits_indices = buffers.allocate(self._row_buckets[-1], np.int32)

    def forward(
        self, seqs: ScheduledSequences, source: np.ndarray, rows: SamplingRows | None
    ) -> ForwardPass:
        """`source` has token ids as `step_tokens` gives them, or a later stage's hidden states."""
        graphs, programs, views = self._graphs, self._programs, self._views(seqs.bucket)
        packed = self._packed[: graphs.layout(seqs.bucket).size]
        packed[:] = 0
        self._layer_inputs.write(views, seqs)
        if rows:
            rows.write(views)
        if graphs.config.is_first_stage:
            _write_tokens(views, seqs, source)
            outputs = programs.run(f"{graphs.prefix}embed", seqs.bucket, packed)
            inputs = dict(zip(views, outputs, strict=True))
            hidden = inputs.pop(TOKENS)
        else:
            inputs = dict(zip(views, programs.run("unpack", seqs.bucket, packed), strict=True))
            hidden = programs.device.upload(source)

        lora_slots = views.get(LORA_SLOTS)
        calls = graphs.layers.order(seqs.bucket, lora_slots is not None and bool(lora_slots.any()))
        programs.count_run(f"{graphs.prefix}model")
        for name, number, keys in calls:
            arguments = [hidden, *map(inputs.__getitem__, keys)]
            (hidden,) = programs.run_pass(graphs.prefix + name, seqs.bucket, number, arguments)
        return ForwardPass(hidden, inputs)

    def logits(self, forward: ForwardPass, rows: SamplingRows) -> jax.Array:
        """For the rows that `forward` was given."""
        hidden, indices = forward.hidden, rows.indices
        # In a step that only decodes, the hidden states are the rows already.
        if len(hidden) != rows.bucket or (indices != np.arange(len(indices))).any():
            hidden = self._gather(hidden, forward.inputs[LOGITS_INDICES], rows.bucket)
        return self._programs.run(f"{self._graphs.prefix}logits", rows.bucket, hidden)[0]

    def logits_at(self, forward: ForwardPass, indices: np.ndarray, bucket: int) -> jax.Array:
        """For any tokens of the flat batch."""
        hidden = self._gather(forward.hidden, pad(self._logits_indices, indices), bucket)
        return self._programs.run(f"{self._graphs.prefix}logits", bucket, hidden)[0]

    def _gather(self, hidden: jax.Array, indices: jax.Array | np.ndarray, bucket: int) -> jax.Array:
        gathered = self._programs.run(f"{self._graphs.prefix}rows", len(hidden), hidden, indices)
        return gathered[self._row_buckets.index(bucket)]


def _write_tokens(inputs: HostInputs, seqs: ScheduledSequences, tokens: np.ndarray) -> None:
    ids, sources, image_rows = inputs[TOKENS]
    pad(ids, tokens.clip(0))
    pad(sources, np.where(tokens < 0, seqs.token_slots, -1), -1)
    image_rows[:] = -1
    for span in seqs.image_spans:
        rows = np.arange(span.cache_row, span.cache_row + span.length)
        image_rows[span.batch_offset : span.batch_offset + span.length] = rows
