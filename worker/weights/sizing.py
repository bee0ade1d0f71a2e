"""What a model takes of one chip's memory, summed over its declarations. No torch is needed."""

from functools import lru_cache
from math import prod

from ..backend.kv_layout import kv_layout
from ..models.spec import DecoderSpec, ModelSpec
from ..models.stages import stage_weights
from ..models.weights import Weight
from .formats import ITEM_BYTES, WeightFormat
from .sharding import shard_shape


# The search for the longest context asks the same many times.
@lru_cache
def weight_bytes(spec: ModelSpec, weight_format: WeightFormat, layers: range) -> int:
    """On one chip of the pipeline stage that holds `layers`."""
    return sum(stored_bytes(each, weight_format) for each in stage_weights(spec, layers).values())


def stored_bytes(weight: Weight, weight_format: WeightFormat) -> int:
    """Of one device's shard, with its scales."""
    return sum(
        prod(shard_shape(tensor, weight_format.shards)) * ITEM_BYTES[tensor.dtype]
        for tensor in filter(None, weight_format.stored_as(weight))
    )


def kv_bytes_per_token(
    decoder: DecoderSpec, device: str, dtype: str, shards: int, layers: range
) -> int:
    """On one chip of the pipeline stage that holds `layers`."""
    layouts = (kv_layout(decoder.layers[index].mixer, device, dtype, shards) for index in layers)
    return sum(2 * kv.kv_heads // shards * kv.head_dim * ITEM_BYTES[kv.dtype] for kv in layouts)
