"""How tensors are cut among the devices of a stage. Models only name their axes.

Sizing uses these rules too, so this imports no torch.
"""

from dataclasses import dataclass
from functools import cache
from typing import Protocol

from ..models.declarations.weight import Axes
from ..models.spec import MixerSpec

Index = tuple[slice, ...]
# In place of a head's number: a head of zeros, which adds nothing to a layer's output.
ZEROS = -1


class Shardable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def axes(self) -> Axes: ...


@dataclass(frozen=True)
class StoredHeads:
    """The model's heads in the order in which the devices store them, each an equal share."""

    queries: tuple[int, ...]
    kv: tuple[int, ...]


@cache
def stored_heads(mixer: MixerSpec, shards: int) -> StoredHeads:
    """A device holds whole KV heads, each with as many query heads as any other has.

    With fewer KV heads than devices, several devices each hold a copy of one and a part of its
    queries. Heads of zeros fill what does not divide.
    """
    group = mixer.num_heads // mixer.num_kv_heads
    repeats = max(1, shards // mixer.num_kv_heads)
    stored_group = -(-group // repeats)
    kv = [head for head in range(mixer.num_kv_heads) for _ in range(repeats)]
    queries = [
        head * group + member if member < group else ZEROS
        for head in range(mixer.num_kv_heads)
        for member in range(repeats * stored_group)
    ]
    missing = -len(kv) % shards
    return StoredHeads((*queries, *[ZEROS] * missing * stored_group), (*kv, *[ZEROS] * missing))


def split_axis(spec: Shardable, shards: int) -> int | None:
    """The dimension that is cut, or None if every device holds the whole tensor.

    Heads and the MLP are padded until they divide, so only an odd vocabulary stays whole.
    """
    axis = next((axis for axis, name in enumerate(spec.axes) if name), None)
    return None if shards == 1 or axis is None or spec.shape[axis] % shards else axis


def shard_shape(spec: Shardable, shards: int) -> tuple[int, ...]:
    """Of the part of the tensor that a device holds."""
    axis = split_axis(spec, shards)
    return tuple(size // shards if each == axis else size for each, size in enumerate(spec.shape))
