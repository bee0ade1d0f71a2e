"""How KV heads are stored on each kind of device. Nothing here needs torch."""

from dataclasses import dataclass

from ...models.spec import AttentionSpec
from ...weights.formats import BFLOAT16_BITS, FP8, FP8_BITS, TPU_LANES
from ...weights.sharding import stored_heads

_AS_BITS = {"fp8": FP8_BITS, "bfloat16": BFLOAT16_BITS}


@dataclass(frozen=True)
class KvLayout:
    """The KV heads as they are stored, on all devices together.

    They are those of `stored_heads`, each padded with zeros up to `head_dim`. In FP8 a TPU
    stores a wide head as several narrow ones, and gives each device an even number of them.
    """

    kv_heads: int
    head_dim: int
    dtype: str


def kv_layout(mixer: AttentionSpec, device: str, dtype: str, shards: int) -> KvLayout:
    kv_heads, head_dim = len(stored_heads(mixer, shards).kv), mixer.head_dim
    if device != "tpu":
        stored = mixer.cache_dtype or dtype
        return KvLayout(kv_heads, head_dim, _AS_BITS.get(stored, stored))
    padded_dim = head_dim + -head_dim % TPU_LANES
    if mixer.cache_dtype != "fp8":
        return KvLayout(kv_heads, padded_dim, dtype)
    if padded_dim == head_dim:
        kv_heads, padded_dim = kv_heads * head_dim // TPU_LANES, TPU_LANES
    return KvLayout(kv_heads + -kv_heads % (2 * shards), padded_dim, FP8)
