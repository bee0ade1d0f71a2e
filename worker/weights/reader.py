"""Reads parts of a declared weight from a checkpoint, in the form in which a device stores it."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from ...protos.errors import StartError
from ..backend.tensors import torch_dtype
from ..models.declarations.weight import Weight
from ..models.spec import MXFP4_BLOCK, Fp8Checkpoint
from .checkpoint import Checkpoint
from .formats import FP4_PER_WORD, FP8, WeightFormat
from .quantization import mxfp4_scales, quantize
from .safetensors_file import PARALLEL_RANGES
from .sharding import ZEROS
from .tensor_lookup import CheckpointTensor, find_kv_scale, find_tensor

# A weight's values, and then its scales if it has them.
Parts = tuple[torch.Tensor, ...]

_NAN_EXPONENT = 255


@dataclass(frozen=True)
class WeightReader:
    checkpoint: Checkpoint
    fp8: Fp8Checkpoint | None
    weight_format: WeightFormat
    weight: Weight
    # As `checkpoint.read`, for an expert of which another weight may have the other rows.
    read_shared: Callable[..., torch.Tensor]

    def read(self, start: int, stop: int) -> Parts:
        """Those places along the first axis. Past its end are zeros. Raises StartError."""
        if self.weight.is_kv_scale:
            return (self._read_kv_scale(),)
        if self.weight.is_stacked:
            return self._read_experts(range(start, stop))
        rows = self.weight_format.sources(self.weight, 0)[start:stop]
        rows = np.pad(rows, (0, stop - start - len(rows)), constant_values=ZEROS)
        return self._read_rows(find_tensor(self.checkpoint, self.fp8, self.weight), rows)

    def _read_experts(self, experts: range) -> Parts:
        weight, rows = self.weight, self.weight_format.sources(self.weight, 1)
        present = range(experts.start, min(experts.stop, weight.shape[0]))
        tensors = [find_tensor(self.checkpoint, self.fp8, weight, expert) for expert in present]
        stacks = tuple(
            torch.zeros(len(experts), *stored.shape[1:], dtype=torch_dtype(stored.dtype))
            for stored in filter(None, self.weight_format.stored_as(weight))
        )

        def read_expert(index: int) -> None:
            for stack, part in zip(stacks, self._read_rows(tensors[index], rows), strict=True):
                oriented = part.T if self.weight_format.is_transposed(weight) else part
                stack[index] = oriented.reshape(stack.shape[1:])

        with ThreadPoolExecutor(PARALLEL_RANGES) as pool:
            list(pool.map(read_expert, range(len(tensors))))
        return stacks

    def _read_rows(self, tensor: CheckpointTensor, rows: np.ndarray) -> Parts:
        """`rows` are the weight's, or ZEROS."""
        weight, weight_format = self.weight, self.weight_format
        rows = np.where(rows == ZEROS, ZEROS, tensor.first_row + rows * weight.fused_step)
        columns = weight_format.sources(weight, -1)
        if weight.is_mxfp4:
            return self._read_mxfp4(tensor, rows, columns)
        values = self._fetch(tensor.name, tensor.index, rows)
        if values.ndim == 2:
            values = _take(values, 1, columns)

        stored, stored_scales = weight_format.stored_as(weight)
        dtype = torch_dtype(stored.dtype)
        if weight.fp8_block:
            blocks = columns[:: weight_format.block_width(weight)]
            return values.view(dtype), self._read_scales(tensor, rows, blocks)
        if tensor.scales:
            values = values.float() * self._read_scales(tensor, rows, columns)
        if stored_scales is None:
            return (values.to(dtype),)
        target = torch.int8 if dtype == torch.int8 else torch_dtype(FP8)
        values, scales = quantize(values, target, torch_dtype(stored_scales.dtype))
        return values.view(dtype), scales

    def _fetch(self, name: str, index: int | None, rows: np.ndarray) -> torch.Tensor:
        """Those rows of the checkpoint's tensor, as if that were [outputs, ...]."""
        weight = self.weight
        if weight.fused_step > 1 or weight.is_source_transposed:
            read = self.read_shared if weight.fused_step > 1 else self.checkpoint.read
            whole = read(name, slice(None), index, weight.is_mxfp4)
            return _take(whole.T if weight.is_source_transposed else whole, 0, rows)
        needed = rows[rows != ZEROS]
        first, last = (int(needed.min()), int(needed.max())) if len(needed) else (0, 0)
        values = self.checkpoint.read(name, slice(first, last + 1), index, weight.is_mxfp4)
        return _take(values, 0, np.where(rows == ZEROS, ZEROS, rows - first))

    def _read_mxfp4(self, tensor: CheckpointTensor, rows: np.ndarray, columns: np.ndarray) -> Parts:
        assert tensor.scales is not None
        words = self._fetch(tensor.name, tensor.index, rows).flatten(1).view(torch.int32)
        exponents = self._fetch(tensor.scales, tensor.index, rows)
        if (exponents == _NAN_EXPONENT).any():
            raise _not_finite(tensor.scales)
        words = _take(words, 1, columns[::FP4_PER_WORD] // FP4_PER_WORD)
        exponents = _take(exponents, 1, columns[::MXFP4_BLOCK] // MXFP4_BLOCK)
        return words, exponents if self.weight_format.device == "cpu" else mxfp4_scales(exponents)

    def _read_scales(
        self, tensor: CheckpointTensor, rows: np.ndarray, columns: np.ndarray
    ) -> torch.Tensor:
        """[rows, columns] in float32: the scale of the value at each of those places."""
        assert tensor.scales is not None
        height, width = tensor.block
        grid = self.checkpoint.read(tensor.scales, index=tensor.index).float()
        if not grid.isfinite().all():
            raise _not_finite(tensor.scales)
        grid = grid.reshape(-1, -(-self.weight.shape[-1] // width))
        # Floor division leaves ZEROS as it is.
        return _take(_take(grid, 0, rows // height), 1, columns // width)

    def _read_kv_scale(self) -> torch.Tensor:
        name = find_kv_scale(self.checkpoint, self.fp8, self.weight)
        if name is None:
            return torch.ones(1)
        scale = self.checkpoint.read(name).float().flatten()
        if len(scale) != 1 or not 0 < scale.item() < math.inf:
            raise StartError(
                f"{name} in the checkpoint is {scale.tolist()!s:.80}, and --kv-cache-dtype fp8 "
                "needs one positive scale for a layer. Leave the flag out."
            )
        return scale


def _not_finite(scales: str) -> StartError:
    return StartError(f"{scales} in the checkpoint has a scale that is not finite.")


def _take(values: torch.Tensor, axis: int, sources: np.ndarray) -> torch.Tensor:
    if np.array_equal(sources, np.arange(values.shape[axis])):
        return values
    # torch has few operations for FP8.
    plain = values.view(torch.uint8) if values.itemsize == 1 else values
    taken = plain.index_select(axis, torch.from_numpy(sources.clip(min=0)))
    taken.index_fill_(axis, torch.from_numpy(np.flatnonzero(sources == ZEROS)), 0)
    return taken.view(values.dtype)
