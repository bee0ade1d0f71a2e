"""The tensors that hold adapters on a device, and their size. Nothing here needs torch."""

from functools import lru_cache
from math import prod

from ..models.spec import DecoderSpec
from ..weights.formats import ITEM_BYTES, StoredTensor, WeightFormat
from ..weights.sharding import shard_shape
from .targets import lora_targets

# A TPU stores rows by this many, in either dtype.
_TPU_ROWS = 8


def lora_names(projection: str) -> tuple[str, str]:
    return f"{projection}.lora_a", f"{projection}.lora_b"


def slot_tensors(
    spec: DecoderSpec, weight_format: WeightFormat, layer: int, slots: int, rank: int
) -> dict[str, StoredTensor]:
    """For each projection, [slots, rank, inputs] and [slots, rank, outputs].

    Their last axes are padded and cut as those of its matrix are. They are never quantized.
    """
    tensors = {}
    for projection, weight in lora_targets(spec, layer).items():
        for name, axis in zip(lora_names(projection), (1, 0), strict=True):
            shape = (slots, rank, len(weight_format.sources(weight, axis)))
            axes = (None, None, weight.axes[axis] if weight.axes else None)
            tensors[name] = StoredTensor(shape, weight_format.dtype, axes)
    return tensors


# The search for the longest context asks the same many times.
@lru_cache
def slot_bytes(
    spec: DecoderSpec, weight_format: WeightFormat, layers: range, slots: int, rank: int
) -> int:
    """Of all slots, on one device of the pipeline stage that holds `layers`."""
    if not slots:
        return 0
    rows = rank + -rank % _TPU_ROWS if weight_format.device == "tpu" else rank
    return sum(
        prod(shard_shape(tensor, weight_format.shards)) * ITEM_BYTES[tensor.dtype]
        for layer in layers
        for tensor in slot_tensors(spec, weight_format, layer, slots, rows).values()
    )
