"""The kernels that multiply by weights, and look up embeddings.

A matrix has scales if it is quantized, and may have a bias. These functions find those by the
matrix's name, so models know of neither.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from ..weights.quantization import dequantize
from .tensors import Tensors, scales_name

# [rows, inputs] by [outputs, inputs] to [rows, outputs].
Matmul = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def plain_matmul(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return x @ matrix.to(x.dtype).T


_matmul: ContextVar[Matmul] = ContextVar("matmul", default=plain_matmul)


@contextmanager
def using_matmul(matmul: Matmul) -> Iterator[None]:
    """Has `linear` use a back end's own product."""
    token = _matmul.set(matmul)
    try:
        yield
    finally:
        _matmul.reset(token)


def linear(x: torch.Tensor, weights: Tensors, name: str) -> torch.Tensor:
    """[..., inputs] to [..., outputs]."""
    matrix, scales = weights[f"{name}.weight"], weights.get(scales_name(f"{name}.weight"))
    if scales is not None and scales.shape[1] > 1:
        matrix, scales = dequantize(matrix, scales), None
    y = _matmul.get()(x.flatten(0, -2), matrix)
    if scales is not None:
        y = (y * scales.squeeze(1)).to(x.dtype)
    if (bias := weights.get(f"{name}.bias")) is not None:
        y = y + bias
    return y.unflatten(0, x.shape[:-1])


def embedding(ids: torch.Tensor, weights: Tensors, name: str) -> torch.Tensor:
    """[tokens] to [tokens, hidden]."""
    table = weights[f"{name}.weight"]
    return table.index_select(0, ids.clamp(max=len(table) - 1))
