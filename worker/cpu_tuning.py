"""What makes XLA's CPU device fast. None of it applies to a TPU, or changes a TPU's programs."""

import ctypes
import os
import platform
from functools import cache

import torch

from .config import WorkerConfig

# Smaller matrices are multiplied sooner than a second thread wakes.
_LEAST_CUT_WIDTH = 256
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@cache
def tune_process() -> None:
    """Must come before XLA starts, which reads its flags once."""
    # Of a flag that is given twice XLA takes the last, which is the user's.
    os.environ["XLA_FLAGS"] = f"{_xla_flags()} {os.environ.get('XLA_FLAGS', '')}"
    _keep_freed_memory()


def _xla_flags() -> str:
    # A tile of the product stays in vector registers: 24 of AVX-512's 32, or 12 of 16.
    rows = 12 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 6
    options = [
        # Products by generated code, which reads weights in place. Eigen repacks them every time.
        "xla_force_enable_experimental_llvm_ir_gemm=1",
        f"xla_llvm_ir_gemm_tile_size={rows}:1:2*vectwidth",
        # Each of attention's loops becomes one function, in place of a dispatch for each operation.
        f"xla_cpu_small_while_loop_byte_threshold={1 << 60}",
        # A short loop that is unrolled first is never vectorized.
        "xla_cpu_disable_loop_unrolling=1",
    ]
    flags = [
        "--xla_cpu_multi_thread_eigen=false",
        "--xla_cpu_prefer_vector_width=512",
        # Such a function cannot fork, and a reduction that is made a tree is not vectorized.
        "--xla_disable_hlo_passes=cpu-parallel-task-assigner,tree_reduction_rewriter",
        f"--xla_backend_extra_options={','.join(options)}",
    ]
    return " ".join(flags)


def slab_factor(config: WorkerConfig) -> int:
    """Multiplies each Weight's `slabs`. 0 leaves the matrices whole.

    A generated product runs on one thread, and XLA shares work among its threads, four at most,
    only while more than eight operations are ready at once. So the matrices that a layer
    multiplies side by side are stored as twelve slabs of rows, or twice that for more cores.
    """
    is_one_device = config.device == "cpu" and config.tensor_parallel_size == 1
    if not is_one_device or config.spec.decoder.hidden_size < _LEAST_CUT_WIDTH:
        return 0
    return 1 if (os.cpu_count() or 1) <= 2 else 2


def _keep_freed_memory() -> None:
    """XLA allocates scratch for each run. Returned to the kernel, it faults in again each time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
