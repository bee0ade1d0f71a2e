"""One declared weight: its names in a checkpoint, its shape, and how it may be cut and stored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..spec import MixerSpec

# What each dimension of a tensor counts: "heads", "kv_heads", "mlp", "experts", "expert_mlp",
# "vocab" or None.
Axes = tuple[str | None, ...]


@dataclass(frozen=True)
class Weight:
    # The names that a checkpoint may have for it. The first that exists is read. One with
    # {expert} in it is for a tensor of each expert.
    sources: tuple[str, ...]
    shape: tuple[int, ...]
    axes: Axes = ()
    # True for the [outputs, inputs] matrix of a linear layer, or a stack of one for each expert.
    is_matrix: bool = False
    # True for an embedding that is also the matrix of the output head.
    is_tied_head: bool = False
    # Whose heads it holds, if an axis counts "heads" or "kv_heads".
    mixer: MixerSpec | None = None
    # If any are listed, only these rows of the checkpoint's tensor are stored.
    rows: tuple[int, ...] = ()
    # The names of a tensor that holds the rows of several weights: this one's from
    # `fused_start` on and `fused_step` apart, and `fused_rows` in all.
    fused_sources: tuple[str, ...] = ()
    fused_start: int = 0
    fused_step: int = 1
    fused_rows: int = 0
    # Whether the checkpoint has each expert's matrix as [inputs, outputs].
    is_source_transposed: bool = False
    # Whether it is a matrix or a bias of experts in MXFP4. Devices share those in whole blocks.
    of_mxfp4_experts: bool = False
    # If it stays in the FP8 of its checkpoint: the rows and the columns that share a scale.
    fp8_block: tuple[int | None, int | None] | None = None
    # The scale of a layer's cached keys or values, which is 1 if the checkpoint has none.
    is_kv_scale: bool = False
    # Whether it is kept in float32, whatever the model's dtype.
    is_float32: bool = False

    @property
    def is_stacked(self) -> bool:
        return "experts" in self.axes

    @property
    def is_mxfp4(self) -> bool:
        return self.of_mxfp4_experts and self.is_matrix


# By the name under which the forward pass finds each.
Weights = dict[str, Weight]


def linear_weights(
    name: str, source: str, shape: tuple[int, int], axes: Axes, has_bias: bool
) -> Weights:
    """shape: [outputs, inputs]."""
    matrix = Weight((f"{source}.weight",), shape, axes, is_matrix=True)
    bias = Weight((f"{source}.bias",), shape[:1], axes[:1])
    return {f"{name}.weight": matrix} | ({f"{name}.bias": bias} if has_bias else {})


def fused(sources: tuple[str, ...], parts: Sequence[Weight]) -> list[Weight]:
    """Weights that a checkpoint may also hold as one tensor, in this order."""
    rows = [part.shape[part.is_stacked] for part in parts]
    return [
        replace(part, fused_sources=sources, fused_start=sum(rows[:i]), fused_rows=sum(rows))
        for i, part in enumerate(parts)
    ]


def interleaved(part: Weight) -> list[Weight]:
    """Two weights like `part`, which are the even and the odd rows of its source."""
    rows = 2 * part.shape[part.is_stacked]
    both = replace(part, sources=(), fused_sources=part.sources, fused_step=2, fused_rows=rows)
    return [replace(both, fused_start=start) for start in range(2)]


def norm_weight(source: str, size: int) -> Weight:
    return Weight((f"{source}.weight",), (size,))
