"""Finds a declared weight and its scales in a checkpoint, and checks their shapes and types."""

from dataclasses import dataclass

from ...protos.errors import StartError
from ..models.declarations.weight import Weight
from ..models.spec import MXFP4_BLOCK, Fp8Checkpoint
from .checkpoint import Checkpoint

_SCALE_SUFFIXES = ("_scale_inv", "_scale")


@dataclass(frozen=True)
class CheckpointTensor:
    """Where a weight is, or one expert of it."""

    name: str
    # Its place along the first axis, if the tensor and its scales hold all experts.
    index: int | None
    # Above 0 for the later parts of a tensor that holds several weights.
    first_row: int
    # None unless it is stored in FP8 or MXFP4.
    scales: str | None
    # The rows and the columns that share a scale.
    block: tuple[int, int] = (1, 1)


def find_tensor(
    checkpoint: Checkpoint, fp8: Fp8Checkpoint | None, weight: Weight, expert: int | None = None
) -> CheckpointTensor:
    """Raises StartError."""
    name, shape, index, first_row = _locate(checkpoint, weight, expert)
    if weight.is_mxfp4:
        scales = _find_mxfp4_scales(checkpoint, name, shape)
        return CheckpointTensor(name, index, first_row, scales, (1, MXFP4_BLOCK))
    if weight.is_source_transposed:
        shape = (shape[0], shape[2], shape[1])
    _check_shape(checkpoint, name, shape)
    if not checkpoint.is_fp8(name):
        if weight.fp8_block:
            raise StartError(
                f"{name} is not stored in FP8, though quantization_config in config.json says so. "
                "Check that both are of the same model, or list it among the ignored modules."
            )
        return CheckpointTensor(name, index, first_row, None)
    if fp8 is None:
        raise StartError(f"{name} is stored in FP8, but config.json has no quantization_config.")
    if weight.is_source_transposed:
        raise StartError(f"{name} is stored in FP8. Use this family's MXFP4 or bfloat16 weights.")
    if len(shape) != (2 if index is None else 3):
        raise StartError(f"{name} is stored in FP8, which only a linear layer's matrix may be.")
    scales = checkpoint.find(name + suffix for suffix in _SCALE_SUFFIXES)
    if scales is None:
        raise StartError(
            f"The checkpoint has {name} in FP8 without its scales, "
            f"{' or '.join(name + suffix for suffix in _SCALE_SUFFIXES)}. Download it again."
        )
    *experts, rows, columns = shape
    block = (fp8.block[0] or rows, fp8.block[1] or columns)
    grid = (-(-rows // block[0]), -(-columns // block[1]))
    # Sizes of 1 are written in several ways.
    if _squeezed(checkpoint.shape(scales)) != _squeezed((*experts, *grid)):
        _check_shape(checkpoint, scales, (*experts, *grid))
    if fp8.block[0] and first_row % block[0]:
        raise StartError(f"A block of {scales} spans two of the matrices that {name} holds.")
    return CheckpointTensor(name, index, first_row, scales, block)


def _find_mxfp4_scales(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> str:
    """`shape` counts values, of which a byte holds two."""
    grid = (*shape[:-1], shape[-1] // MXFP4_BLOCK)
    scales = name.removesuffix("_blocks") + "_scales"
    _check_shape(checkpoint, name, (*grid, MXFP4_BLOCK // 2))
    _check_shape(checkpoint, scales, grid)
    return scales


def _locate(
    checkpoint: Checkpoint, weight: Weight, expert: int | None
) -> tuple[str, tuple[int, ...], int | None, int]:
    """The tensor's name and shape, and the index and the row at which the weight starts in it."""
    if (name := checkpoint.find(weight.fused_sources)) or not weight.sources:
        shape = list(weight.shape)
        shape[weight.is_stacked] = weight.fused_rows
        return name or weight.fused_sources[0], tuple(shape), expert, weight.fused_start
    # The first expert's name tells how the checkpoint names the others, even one that it lacks.
    present = (each for each in weight.sources if checkpoint.find([each.format(expert=0)]))
    source = next(present, weight.sources[0])
    name = source.format(expert=expert)
    if name != source:
        return checkpoint.find([name]) or name, weight.shape[1:], None, 0
    return checkpoint.find(weight.sources) or name, weight.shape, expert, 0


def _check_shape(checkpoint: Checkpoint, name: str, expected: tuple[int, ...]) -> None:
    if (shape := checkpoint.shape(name)) != expected:
        raise StartError(
            f"{name} has the shape {list(shape)} in the checkpoint, but config.json makes it "
            f"{list(expected)}. Check that both are of the same model."
        )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
