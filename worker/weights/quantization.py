"""Weights in 8 or 4 bits, with scales that restore them."""

import torch

from .formats import FP8_MAX

_INT8_MAX = 127
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
# Converting a whole output head to float32 at once would take gigabytes.
_ROWS_AT_ONCE = 1024


def quantize(
    matrix: torch.Tensor, dtype: torch.dtype, scale_dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """[outputs, inputs] to int8 or FP8 of that shape, and the [outputs, 1] scales of its rows."""
    values = torch.empty(matrix.shape, dtype=dtype)
    scales = torch.empty(len(matrix), 1, dtype=scale_dtype)
    largest = FP8_MAX if dtype.is_floating_point else _INT8_MAX
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        wide = matrix[rows].float()
        steps = wide.abs().amax(1, keepdim=True) / largest
        scales[rows] = steps.clamp(min=torch.finfo(scale_dtype).tiny)
        # Dividing by the scale as it is stored keeps its rounding out of the result.
        scaled = (wide / scales[rows].float()).clamp_(-largest, largest)
        values[rows] = scaled if dtype.is_floating_point else scaled.round_()
    return values, scales


def dequantize(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """[..., inputs] by [..., blocks of inputs] to float32."""
    blocks = values.float().unflatten(-1, (scales.shape[-1], -1))
    return (blocks * scales.unsqueeze(-1)).flatten(-2)


def unpack_fp4(words: torch.Tensor) -> torch.Tensor:
    """[..., inputs / 8] in int32 to [..., inputs] in float32."""
    codes = (words.unsqueeze(-1) >> torch.arange(0, 32, 4) & 15).flatten(-2)
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    return torch.cat([magnitudes, -magnitudes])[codes]


def mxfp4_scales(exponents: torch.Tensor) -> torch.Tensor:
    """A scale of MXFP4 is the eight bits of a float32's exponent."""
    return (exponents.int() << 23).view(torch.float32)
