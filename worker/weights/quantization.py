"""Weights in 8 bits, with scales that restore them. Activations keep the model's dtype."""

import torch

from .formats import FP8_MAX

_INT8_MAX = 127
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
