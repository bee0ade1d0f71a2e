"""The kernels that multiply by weights, and look up embeddings.

A matrix has scales if it is quantized, and may have a bias and LoRA adapters. These functions
find those by the matrix's name, so models know of none of them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from ..weights.quantization import dequantize
from .tensors import Tensors, scales_name

# [rows, inputs] by [outputs, inputs], and the matrix's name, to [rows, outputs].
Matmul = Callable[[torch.Tensor, torch.Tensor, str], torch.Tensor]
# A matrix's name and [rows, inputs] to what the rows' adapters add to its product, if it has any.
LoraDelta = Callable[[str, torch.Tensor], torch.Tensor | None]


def plain_matmul(x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return x @ matrix.to(x.dtype).T


_matmul: ContextVar[Matmul] = ContextVar("matmul", default=lambda x, w, _: plain_matmul(x, w))
_lora_delta: ContextVar[LoraDelta] = ContextVar("lora_delta", default=lambda name, x: None)


@contextmanager
def using_matmul(matmul: Matmul) -> Iterator[None]:
    """Has `linear` use a back end's own product."""
    token = _matmul.set(matmul)
    try:
        yield
    finally:
        _matmul.reset(token)


@contextmanager
def using_lora(lora_delta: LoraDelta) -> Iterator[None]:
    token = _lora_delta.set(lora_delta)
    try:
        yield
    finally:
        _lora_delta.reset(token)


def linear(x: torch.Tensor, weights: Tensors, name: str) -> torch.Tensor:
    """[..., inputs] to [..., outputs]."""
    matrix, scales = weights[f"{name}.weight"], weights.get(scales_name(f"{name}.weight"))
    if scales is not None and scales.shape[1] > 1:
        matrix, scales = dequantize(matrix, scales), None
    y = _matmul.get()(x.flatten(0, -2), matrix, name)
    if scales is not None:
        y = (y * scales.squeeze(1)).to(x.dtype)
    if (bias := weights.get(f"{name}.bias")) is not None:
        y = y + bias
    if (delta := _lora_delta.get()(name, x.flatten(0, -2))) is not None:
        y = y + delta
    return y.unflatten(0, x.shape[:-1])


def embedding(ids: torch.Tensor, weights: Tensors, name: str) -> torch.Tensor:
    """[tokens] to [tokens, hidden]."""
    table, scales = weights[f"{name}.weight"], weights.get(scales_name(f"{name}.weight"))
    ids = ids.clamp(max=len(table) - 1)
    rows = table.index_select(0, ids)
    return rows if scales is None else rows.to(scales.dtype) * scales.index_select(0, ids)
