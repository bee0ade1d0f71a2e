"""The inputs of the layers: rotary angles, and where a step reads and writes each cache group."""

import numpy as np

from ...protos.shapes_pb2 import CacheGroup
from ...protos.worker_pb2 import Step
from ..backend.layers.attention_metadata import table_width
from ..backend.layers.layer_context import LORA_SLOTS, InputKey
from ..backend.layers.layer_graphs import LayerGraphs
from ..config import WorkerConfig
from ..models.layers.rotary import rotary_table
from .buffers import HostBuffers, ScheduledSequences, pad
from .input_batch import InputBatch

_BY_TOKEN = ("rotary", "slot_mapping", "lookahead", "lora_slots")


class LayerBuffers:
    def __init__(self, config: WorkerConfig, layers: LayerGraphs, buffers: HostBuffers) -> None:
        shapes, ropes = config.shapes, config.spec.decoder.ropes
        self._groups = [(group, table_width(shapes, group)) for group in shapes.cache_groups]
        self._rotary_tables = [rotary_table(rope, shapes.max_model_len).numpy() for rope in ropes]
        self._buffers = {
            key: buffers.allocate(spec.shape, np.dtype(spec.dtype).type)
            for key, spec in layers.input_specs(shapes.token_buckets[-1]).items()
        }

    def prepare(
        self, step: Step, seqs: ScheduledSequences, batch: InputBatch
    ) -> dict[InputKey, np.ndarray]:
        """Those that the stage's layers take, each padded. LORA_SLOTS only if a row has one."""
        inputs, tokens = {}, seqs.lengths.sum()
        for key, buffer in self._buffers.items():
            if key == LORA_SLOTS and not batch.columns["lora_slot"][seqs.slots].any():
                continue
            part = buffer[: step.token_bucket] if key[0] in _BY_TOKEN else buffer
            values = self._values(key, step, seqs, batch)
            inputs[key] = pad(part, values, tokens if key[0] == "cu_q_lens" else 0)
        return inputs

    def _values(
        self, key: InputKey, step: Step, seqs: ScheduledSequences, batch: InputBatch
    ) -> np.ndarray:
        field, *numbers = key
        match field:
            case "cu_q_lens":
                return seqs.offsets
            case "num_seqs":
                return np.array([len(seqs.slots)])
            case "lookahead":
                return _lookahead(step)
            case "lora_slots":
                return batch.columns["lora_slot"][seqs.token_slots]
            case "rotary":
                return self._rotary_tables[numbers[0]][seqs.token_positions]
        index, number = (*numbers, 0)[:2]
        return _group_values(field, *self._groups[index], batch.block_tables[index][number], seqs)


def _lookahead(step: Step) -> np.ndarray:
    """For each token, how many tokens of its tile come after it."""
    counts = np.zeros(step.token_bucket, np.int32)
    for span in step.image_spans:
        counts[span.batch_offset : span.batch_offset + span.length] = np.arange(span.length)[::-1]
    return counts


def _group_values(
    field: str, group: CacheGroup, width: int, table: np.ndarray, seqs: ScheduledSequences
) -> np.ndarray:
    """table: [slots, entries]. A window's is cut to begin at the first page that it reads."""
    size, is_window = group.page_size, group.kind == CacheGroup.WINDOW
    first = np.maximum(seqs.positions + 1 - group.window, 0) // size * is_window
    match field:
        case "kv_lens":
            return seqs.ends - first * size
        case "slot_mapping":
            entries, within = np.divmod(seqs.token_positions, size)
            return table[seqs.token_slots, entries] * size + within
        case "page_indices" if is_window:
            entries = np.minimum(first[:, None] + np.arange(width), table.shape[1] - 1)
            return table[seqs.slots[:, None], entries]
        case "page_indices":
            return table[seqs.slots]
    ends = {"read_pages": seqs.positions, "write_pages": seqs.ends}[field]
    return table[seqs.slots, np.maximum(ends - 1, 0) // size]
