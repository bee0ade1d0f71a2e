"""Finds a declared weight and its scales in a checkpoint, and checks their shapes and types."""

from dataclasses import dataclass

from ...protos.errors import StartError
from ..models.declarations.weight import Weight
from ..models.spec import MXFP4_BLOCK, Fp8Checkpoint
from .formats import FP8
from .weight_files import WeightFiles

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
    checkpoint: WeightFiles, fp8: Fp8Checkpoint | None, weight: Weight, expert: int | None = None
) -> CheckpointTensor:
    """Raises StartError."""
    name, shape, index, first_row = _locate(checkpoint, weight, expert)
    if weight.is_mxfp4:
        scales = _find_mxfp4_scales(checkpoint, name, shape)
        return CheckpointTensor(name, index, first_row, scales, (1, MXFP4_BLOCK))
    if weight.is_source_transposed:
        shape = (shape[0], shape[2], shape[1])
    _check_shape(checkpoint, name, shape)
    if checkpoint.dtype(name) != FP8:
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
    checkpoint.dtype(scales)
    return CheckpointTensor(name, index, first_row, scales, block)


def find_kv_scale(checkpoint: WeightFiles, fp8: Fp8Checkpoint | None, weight: Weight) -> str | None:
    """None if the checkpoint has none, and need not. Raises StartError."""
    name = checkpoint.find(weight.sources)
    if name is None and not (fp8 and fp8.has_kv_scales):
        return None
    name = name or weight.sources[0]
    checkpoint.dtype(name)
    return name


def _find_mxfp4_scales(checkpoint: WeightFiles, name: str, shape: tuple[int, ...]) -> str:
    """`shape` counts values, of which a byte holds two."""
    grid = (*shape[:-1], shape[-1] // MXFP4_BLOCK)
    scales = name.removesuffix("_blocks") + "_scales"
    _check_shape(checkpoint, name, (*grid, MXFP4_BLOCK // 2))
    _check_shape(checkpoint, scales, grid)
    for each in (name, scales):
        checkpoint.dtype(each, is_mxfp4=True)
    return scales


def _locate(
    checkpoint: WeightFiles, weight: Weight, expert: int | None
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


def _check_shape(checkpoint: WeightFiles, name: str, expected: tuple[int, ...]) -> None:
    if (shape := checkpoint.shape(name)) != expected:
        raise StartError(
            f"{name} has the shape {list(shape)} in the checkpoint, but config.json makes it "
            f"{list(expected)}. Check that both are of the same model."
        )


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
