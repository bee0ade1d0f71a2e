"""What a model takes of one chip's memory, summed over its declarations. No torch is needed."""

from functools import lru_cache
from math import prod

from ..backend.layers.cache_layout import state_shapes
from ..backend.layers.kv_layout import kv_layout
from ..models.declarations.weight import Weight
from ..models.spec import GatedDeltaNetSpec, MixerSpec, ModelSpec
from ..models.stages import stage_weights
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


def page_bytes(mixer: MixerSpec, device: str, dtype: str, shards: int, page_size: int) -> int:
    """Of one layer on one chip: the KV of `page_size` tokens, or one recurrent state."""
    if isinstance(mixer, GatedDeltaNetSpec):
        return sum(map(prod, state_shapes(mixer, shards))) // shards * ITEM_BYTES["float32"]
    kv = kv_layout(mixer, device, dtype, shards)
    return page_size * 2 * kv.kv_heads // shards * kv.head_dim * ITEM_BYTES[kv.dtype]
