"""What differs between kinds of device: opening them, their kernels, and compiling for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import jax
import torch

from ..config import WorkerConfig
from ..models.spec import MixerSpec
from ..weights.sharding import split_axis
from .attention_metadata import AttentionMetadata
from .compilation.tracing import Kernel, call_jax
from .distributed import Rendezvous
from .experts import ExpertWeights, GroupedMatmul, fused_experts
from .kv_layout import KvLayout, kv_layout
from .linear import plain_matmul
from .mesh import MODEL_AXIS, abstract_mesh, partition
from .tensors import StateSpec, TensorSpec


class Backend(ABC):
    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        self._sharded_experts = cache(self._shard_experts)

    @abstractmethod
    def open_devices(self, rendezvous: Rendezvous | None) -> list[Any]:
        """Those of all of the stage's hosts. Raises StartError."""

    @property
    @abstractmethod
    def needs_self_check(self) -> bool:
        """Whether a worker checks its collectives and kernels before it serves."""

    @property
    @abstractmethod
    def attention_kernel(self) -> Callable[..., Any]:
        """A JAX function for one device, from (q, k, v, cache, *metadata) to (output, cache)."""

    @property
    @abstractmethod
    def grouped_matmul_kernel(self) -> GroupedMatmul:
        """A JAX function for one device, which takes experts as `WeightFormat` stores them."""

    @abstractmethod
    def cache_shape(self, kv: KvLayout) -> tuple[int, ...]:
        """Of one layer's KV cache. Its axis 0 counts pages, and its axis 2 KV heads."""

    @abstractmethod
    def block_depth(self, tokens: int) -> int:
        """How many layers one program holds. It divides the number of the stage's layers."""

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {}

    @property
    def matmul_precision(self) -> str:
        return "default"

    def matmul(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        """[rows, inputs] by [outputs, inputs] to [rows, outputs]."""
        return plain_matmul(x, matrix)

    def cache_spec(self, mixer: MixerSpec) -> StateSpec:
        """One layer's KV cache."""
        config = self.config
        kv = kv_layout(mixer, config.device, config.dtype, config.tensor_parallel_size)
        shape = self.cache_shape(kv)
        axes = (None, None, "kv_heads", *[None] * (len(shape) - 3))
        return StateSpec(shape, kv.dtype, axes, indexed_by="page")

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        cache: torch.Tensor,
        metadata: AttentionMetadata,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Writes k and v to the cache and attends, each device for its own heads.

        q, k, v: [tokens, heads, head_dim]. Gives the output, shaped like q, and the cache.
        """
        out, cache = call_jax(self._sharded_attention, q, k, v, cache, *metadata)
        return out, cache

    def run_experts(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        weights: ExpertWeights[torch.Tensor],
        specs: ExpertWeights[TensorSpec],
    ) -> torch.Tensor:
        """The weighted sum of each token's experts. An id of -1 chooses none.

        x and the result: [tokens, hidden]. topk_ids and topk_weights: [tokens, top_k].
        """
        tensors = (each for each in weights if each is not None)
        return call_jax(self._sharded_experts(specs), x, topk_ids, topk_weights, *tensors)[0]

    def _shard_experts(self, specs: ExpertWeights[TensorSpec]) -> Kernel:
        """Every device has all tokens, and either whole experts or a part of each one's width."""
        config, grouped_matmul = self.config, self.grouped_matmul_kernel
        present, structure = jax.tree.flatten(specs)

        def experts(x: jax.Array, ids: jax.Array, *rest: jax.Array) -> tuple[jax.Array]:
            topk_weights, weights = rest[0], structure.unflatten(rest[1:])
            if config.expert_parallel:
                ids -= jax.lax.axis_index(MODEL_AXIS) * len(weights.gate)
            out = fused_experts(grouped_matmul, x, ids, topk_weights, weights)
            return (jax.lax.psum(out, MODEL_AXIS),)

        whole = partition(None)
        cuts = (partition(split_axis(spec, config.tensor_parallel_size)) for spec in present)
        sharded = jax.shard_map(
            experts,
            mesh=abstract_mesh(config),
            in_specs=(whole, whole, whole, *cuts),
            out_specs=(whole,),
            check_vma=False,
        )
        return jax.jit(sharded)

    @cached_property
    def _sharded_attention(self) -> Kernel:
        """One jitted function for all layers, so that JAX traces and lowers the kernel once."""
        heads, cached_heads, whole = partition(1), partition(2), partition(None)
        metadata = [whole] * len(AttentionMetadata._fields)
        sharded = jax.shard_map(
            self.attention_kernel,
            mesh=abstract_mesh(self.config),
            in_specs=(heads, heads, heads, cached_heads, *metadata),
            out_specs=(heads, cached_heads),
            check_vma=False,
        )
        return jax.jit(sharded)
