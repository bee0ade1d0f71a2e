"""The inputs of the layers: rotary angles, and where a step reads and writes each cache group."""

from collections.abc import Iterator

import numpy as np

from ...protos.shapes_pb2 import CacheGroup
from ...protos.worker_pb2 import Step
from ..backend.layers.attention_metadata import table_width
from ..backend.layers.layer_graphs import LayerGraphs
from ..backend.layers.step_layer import InputKey
from ..config import WorkerConfig
from ..models.layers.rotary import rotary_table
from .buffers import HostBuffers, ScheduledSequences, pad
from .input_batch import InputBatch

_Inputs = Iterator[tuple[InputKey, np.ndarray]]
_BY_TOKEN = ("rotary", "slot_mapping", "lookahead")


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
        """Those that the stage's layers take, each padded."""
        inputs, tokens = {}, seqs.lengths.sum()
        for key, values in self._values(step, seqs, batch):
            if (buffer := self._buffers.get(key)) is not None:
                part = buffer[: step.token_bucket] if key[0] in _BY_TOKEN else buffer
                inputs[key] = pad(part, values, tokens if key[0] == "cu_q_lens" else 0)
        return inputs

    def _values(self, step: Step, seqs: ScheduledSequences, batch: InputBatch) -> _Inputs:
        owners = np.repeat(seqs.slots, seqs.lengths)
        positions = np.arange(len(owners)) + np.repeat(seqs.positions - seqs.offsets, seqs.lengths)
        yield ("cu_q_lens",), seqs.offsets
        yield ("num_seqs",), np.array([len(seqs.slots)])
        if ("lookahead",) in self._buffers:
            yield ("lookahead",), _lookahead(step)
        for number, table in enumerate(self._rotary_tables):
            yield ("rotary", number), table[positions]
        for index, (group, width) in enumerate(self._groups):
            tables = batch.block_tables[index]
            if group.kind == CacheGroup.RECURRENT:
                yield from _states(index, group, tables[0], seqs)
                continue
            yield from _reads(index, group, width, tables, seqs)
            page_numbers, within = np.divmod(positions, group.page_size)
            for number, pages in enumerate(tables[:, owners, page_numbers]):
                yield ("slot_mapping", index, number), pages * group.page_size + within


def _lookahead(step: Step) -> np.ndarray:
    """For each token, how many tokens of its tile come after it."""
    counts = np.zeros(step.token_bucket, np.int32)
    for span in step.image_spans:
        counts[span.batch_offset : span.batch_offset + span.length] = np.arange(span.length)[::-1]
    return counts


def _reads(
    index: int, group: CacheGroup, width: int, tables: np.ndarray, seqs: ScheduledSequences
) -> _Inputs:
    """tables: [tables, slots, entries]. A window's are cut to begin at the first page it reads."""
    if group.kind == CacheGroup.FULL:
        first, pages = 0, tables[:, seqs.slots]
    else:
        first = np.maximum(seqs.positions + 1 - group.window, 0) // group.page_size
        entries = np.minimum(first[:, None] + np.arange(width), tables.shape[2] - 1)
        pages = tables[:, seqs.slots[:, None], entries]
    yield ("kv_lens", index), seqs.ends - first * group.page_size
    for number, each in enumerate(pages):
        yield ("page_indices", index, number), each


def _states(index: int, group: CacheGroup, table: np.ndarray, seqs: ScheduledSequences) -> _Inputs:
    yield ("kv_lens", index), seqs.ends
    for field, ends in (("read_pages", seqs.positions), ("write_pages", seqs.ends)):
        yield (field, index), table[seqs.slots, np.maximum(ends - 1, 0) // group.page_size]
