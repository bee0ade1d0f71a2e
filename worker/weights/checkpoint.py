"""A safetensors checkpoint, read a tensor or a part of one at a time, from a disk or a store."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from .safetensors_file import PARALLEL_RANGES, RANGE_BYTES
from .weight_files import WeightFiles


class Checkpoint(WeightFiles):
    """The tensors of a model. Call `check_unchanged` after the last read."""

    def read(
        self,
        name: str,
        part: slice = slice(None),
        index: int | None = None,
        is_mxfp4: bool = False,
    ) -> torch.Tensor:
        """Those rows of a tensor, or of `tensor[index]`, in the checkpoint's dtype.

        The others are never fetched. The blocks and the scales of MXFP4 are bytes.
        """
        file = self.file_of(name)
        entry, dtype = file.entries[name], getattr(torch, self.dtype(name, is_mxfp4))
        whole = entry.shape if index is None else entry.shape[1:]
        offset = entry.start + (index or 0) * math.prod(whole) * dtype.itemsize
        shape = whole or (1,)
        rows = range(shape[0])[part]
        if rows.step != 1:
            raise ValueError(f"Rows are read in one run, not by {part}")
        out = torch.empty(len(rows), *shape[1:], dtype=dtype)
        if out.numel() == 0:
            return out
        target = out.view(torch.uint8).numpy().reshape(len(rows), -1)
        row_bytes = target.shape[1]
        rows_per_range = max(1, RANGE_BYTES // row_bytes)

        def fetch(first: int) -> None:
            count = min(rows_per_range, len(rows) - first)
            start = offset + rows[first] * row_bytes
            data = file.read(range(start, start + count * row_bytes))
            target[first : first + count] = np.frombuffer(data, np.uint8).reshape(count, -1)

        if len(rows) <= rows_per_range:
            fetch(0)
        else:
            with ThreadPoolExecutor(PARALLEL_RANGES) as pool:
                list(pool.map(fetch, range(0, len(rows), rows_per_range)))
        return out if whole else out[0]
