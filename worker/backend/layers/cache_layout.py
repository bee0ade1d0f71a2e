"""Which cache group, block table and tensors each layer uses. Nothing here needs torch.

Groups that share a pool share its tensors too: a page is of one group and table at a time, so a
tensor can serve one layer of each.
"""

from collections import Counter
from dataclasses import dataclass

from ....protos.cache_groups import pool_of
from ....protos.shapes_pb2 import CacheGroup, Shapes
from ...models.spec import DecoderSpec, GatedDeltaNetSpec, MixerSpec
from ...weights.sharding import stored_heads


@dataclass(frozen=True)
class LayerCache:
    # An index into the table's cache groups, and one of that group's block tables.
    group: int
    table: int
    pool: int
    # The first of the stage's layers that use its tensors.
    owner: int


def layer_caches(decoder: DecoderSpec, shapes: Shapes, layers: range) -> dict[int, LayerCache]:
    """For each of a stage's layers."""
    caches, seen, owners = {}, Counter[int](), dict[tuple[int, int], int]()
    for index in layers:
        group = _group_of(decoder.layers[index].mixer, shapes)
        tensor, table = divmod(seen[group], shapes.cache_groups[group].num_tables)
        seen[group] += 1
        pool = pool_of(shapes, group)
        caches[index] = LayerCache(group, table, pool, owners.setdefault((pool, tensor), index))
    return caches


def state_shapes(mixer: GatedDeltaNetSpec, shards: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of one page on all devices, in float32: the convolution's last inputs, and the state.

    Each device has its own channels of q, k and v side by side.
    """
    heads = stored_heads(mixer, shards)
    channels = 2 * len(heads.kv) * mixer.k_head_dim + len(heads.queries) * mixer.v_head_dim
    state = (len(heads.queries), mixer.k_head_dim, mixer.v_head_dim)
    return (mixer.conv_kernel_size - 1, channels), state


def _group_of(mixer: MixerSpec, shapes: Shapes) -> int:
    """A window that spans the whole context has no group of its own."""
    kinds = [group.kind for group in shapes.cache_groups]
    if isinstance(mixer, GatedDeltaNetSpec):
        return kinds.index(CacheGroup.RECURRENT)
    is_windowed = mixer.sliding_window and CacheGroup.WINDOW in kinds
    return kinds.index(CacheGroup.WINDOW if is_windowed else CacheGroup.FULL)
