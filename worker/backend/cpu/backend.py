"""The back end of XLA's CPU device."""

import ctypes
import platform
from collections.abc import Callable
from typing import Any

import jax
import torch

from ..base import Backend
from ..compilation.tracing import Kernel, call_jax
from ..distributed import Rendezvous, join_hosts, use_as_many_cores_as_each_host, use_gloo
from ..layers.experts import GroupedMatmul
from ..layers.kv_layout import KvLayout
from ..layers.lora import LoraKernel
from . import attention, native
from .gated_delta_rule import gated_delta_rule
from .grouped_matmul import grouped_matmul
from .lora import gathered_lora
from .matmul import matmul, w8a8_matmul

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class CpuBackend(Backend):
    def open_devices(self, rendezvous: Rendezvous | None) -> list[Any]:
        config = self.config
        _keep_freed_memory()
        native.register_kernels()
        jax.config.update("jax_platforms", "cpu")
        if config.tensor_parallel_size > 1:
            local = config.tensor_parallel_size // config.hosts_per_stage
            jax.config.update("jax_num_cpu_devices", local)
        if rendezvous:
            join_hosts(rendezvous, config.hosts_per_stage)
            use_as_many_cores_as_each_host(rendezvous.rank, config.hosts_per_stage)
            use_gloo(rendezvous.host)
        return jax.devices("cpu")

    @property
    def needs_self_check(self) -> bool:
        """One CPU device has no collective that could fail, and should start quickly."""
        return self.config.tensor_parallel_size > 1

    @property
    def attention_kernel(self) -> Callable[..., Any]:
        return attention.paged_attention

    @property
    def delta_rule_kernel(self) -> Callable[..., Any]:
        return gated_delta_rule

    @property
    def grouped_matmul_kernel(self) -> GroupedMatmul:
        return grouped_matmul

    @property
    def lora_kernel(self) -> LoraKernel:
        return gathered_lora

    @property
    def w8a8_kernel(self) -> Kernel:
        return w8a8_matmul if self._has_whole_matrices else super().w8a8_kernel

    @property
    def custom_calls(self) -> tuple[str, ...]:
        return native.TARGETS

    def page_shape(self, kv: KvLayout) -> tuple[int, ...]:
        return attention.page_shape(self.config.shapes.page_size, kv)

    def block_depth(self, tokens: int) -> int:
        """The CPU's compiler takes longer for more layers, so it gets one, or a few where a step
        is so short that launching programs would show."""
        most = 10 if tokens <= 4 else 1
        return max(depth for depth in range(1, most + 1) if len(self.config.layers) % depth == 0)

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {
            "xla_cpu_prefer_vector_width": 512,
            # YNNPACK gets the matrix products alone. A sum that it takes is not fused with what
            # it sums, and one that is made a tree is not vectorized.
            "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
            # A loop that XLA takes for small runs on one thread, whatever its trip count.
            "xla_disable_hlo_passes": "tree_reduction_rewriter,small-while-loop-hoisting",
        }

    def float_matmul(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        if self._has_whole_matrices:
            return call_jax(matmul, x, matrix)[0]
        if len(x) == 1:
            # XLA would run the product of a matrix and a vector on one thread.
            return (matrix.float() * x.float()).sum(-1).to(x.dtype).unsqueeze(0)
        return super().float_matmul(x, matrix)

    @property
    def _has_whole_matrices(self) -> bool:
        """XLA cannot divide a native product among devices."""
        return self.config.tensor_parallel_size == 1


def _keep_freed_memory() -> None:
    """XLA allocates scratch for each run. Returned to the kernel, it faults in again each time."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 256 << 20)
