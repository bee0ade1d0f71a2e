"""The inputs of the layers: rotary angles, and where a step reads and writes each cache group."""

from collections.abc import Iterable

import numpy as np

from ...protos.shapes_pb2 import CacheGroup
from ..backend.layers.attention_metadata import table_width
from ..backend.layers.layer_context import InputKey
from ..config import WorkerConfig
from ..models.layers.rotary import rotary_table
from .buffers import ScheduledSequences, pad
from .input_batch import InputBatch
from .step_inputs import HostInputs


class LayerInputs:
    def __init__(self, config: WorkerConfig, keys: Iterable[InputKey], batch: InputBatch) -> None:
        shapes, ropes = config.shapes, config.spec.decoder.ropes
        self._keys, self._batch = list(keys), batch
        self._groups = [(group, table_width(shapes, group)) for group in shapes.cache_groups]
        self._rotary_tables = [rotary_table(rope, shapes.max_model_len).numpy() for rope in ropes]

    def write(self, inputs: HostInputs, seqs: ScheduledSequences) -> None:
        for key in self._keys:
            filler = seqs.num_tokens if key[0] == "cu_q_lens" else 0
            pad(inputs[key], self._values(key, seqs), filler)

    def _values(self, key: InputKey, seqs: ScheduledSequences) -> np.ndarray:
        field, *numbers = key
        match field:
            case "cu_q_lens":
                return seqs.offsets
            case "num_seqs":
                return np.array([len(seqs.slots)])
            case "lookahead":
                return _lookahead(seqs)
            case "lora_slots":
                return self._batch.columns["lora_slot"][seqs.token_slots]
            case "rotary":
                return self._rotary_tables[numbers[0]][seqs.token_positions]
        index, number = (*numbers, 0)[:2]
        table = self._batch.block_tables[index][number]
        return _group_values(field, *self._groups[index], table, seqs)


def _lookahead(seqs: ScheduledSequences) -> np.ndarray:
    """For each token, how many tokens of its tile come after it."""
    counts = np.zeros(seqs.num_tokens, np.int32)
    for span in seqs.image_spans:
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
