"""What differs between kinds of device: opening them, their kernels, and compiling for them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, cast

import jax
import jax.numpy as jnp
import torch

from ..config import WorkerConfig
from ..models.layers.context import DeltaNetInputs
from ..models.spec import AttentionSpec, ExpertActivation, MixerSpec
from ..weights.sharding import split_axis
from .compilation.tracing import Kernel, call_jax
from .distributed import Rendezvous
from .layers.attention_metadata import AttentionMetadata, RecurrentMetadata
from .layers.cache_layout import state_shapes
from .layers.experts import ExpertWeights, GroupedMatmul, fused_experts
from .layers.kv_layout import KvLayout, kv_layout
from .layers.lora import LoraKernel, dense_lora
from .layers.w8a8 import UNROUNDED_INPUTS, w8a8_matmul
from .linear import plain_matmul
from .mesh import MODEL_AXIS, abstract_mesh, partition
from .tensors import StateSpec, TensorSpec


class Backend(ABC):
    def __init__(self, config: WorkerConfig) -> None:
        self.config = config
        # One jitted function for all layers of a kind, so that JAX traces and lowers it once.
        self._sharded_attention = cache(self._shard_attention)
        self._sharded_delta_rule = cache(self._shard_delta_rule)
        self._sharded_experts = cache(self._shard_experts)
        self._sharded_lora = cache(self._shard_lora)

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
        """A JAX function for one device, from (q, k, v, cache, *metadata) to (output, cache).

        It also takes `sinks`, `sliding_window`, `lookahead` and `tile_tokens`.
        """

    @property
    @abstractmethod
    def delta_rule_kernel(self) -> Callable[..., Any]:
        """A JAX function for one device, with the arguments of the CPU's `gated_delta_rule`."""

    @property
    @abstractmethod
    def grouped_matmul_kernel(self) -> GroupedMatmul:
        """A JAX function for one device, which takes experts as `WeightFormat` stores them."""

    @property
    def lora_kernel(self) -> LoraKernel:
        """A JAX function for one device."""
        return dense_lora

    @property
    def w8a8_kernel(self) -> Kernel:
        """A JAX function for all devices, which the compiler divides among them."""
        return w8a8_matmul

    @abstractmethod
    def page_shape(self, kv: KvLayout) -> tuple[int, ...]:
        """Of one page of a layer's KV cache. Its axis 1 counts KV heads."""

    @abstractmethod
    def block_depth(self, tokens: int) -> int:
        """How many layers one program holds. It divides the number of the stage's layers."""

    @property
    def compiler_options(self) -> dict[str, Any]:
        return {}

    @property
    def custom_calls(self) -> tuple[str, ...]:
        """The targets that its programs call, beside those that JAX knows."""
        return ()

    @property
    def matmul_precision(self) -> str:
        return "default"

    def matmul(self, x: torch.Tensor, matrix: torch.Tensor, name: str) -> torch.Tensor:
        """[rows, inputs] by [outputs, inputs] to [rows, outputs]."""
        is_w8a8 = self.config.quantization == "w8a8" and matrix.dtype == torch.int8
        if is_w8a8 and name not in UNROUNDED_INPUTS:
            return call_jax(self.w8a8_kernel, x, matrix)[0]
        return self.float_matmul(x, matrix)

    def float_matmul(self, x: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
        return plain_matmul(x, matrix)

    def cache_specs(self, mixer: MixerSpec, num_pages: int) -> dict[str, StateSpec]:
        """The tensors in which one layer remembers. Axis 0 of each counts pages."""
        config = self.config

        def paged(page: tuple[int, ...], dtype: str, heads_axis: int) -> StateSpec:
            axes = tuple("kv_heads" if i == heads_axis else None for i in range(len(page)))
            return StateSpec((num_pages, *page), dtype, (None, *axes), indexed_by="page")

        if isinstance(mixer, AttentionSpec):
            kv = kv_layout(mixer, config.device, config.dtype, config.tensor_parallel_size)
            return {"cache": paged(self.page_shape(kv), kv.dtype, 1)}
        conv, state = state_shapes(mixer, config.tensor_parallel_size)
        return {"conv_state": paged(conv, "float32", 1), "state": paged(state, "float32", 0)}

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        cache: torch.Tensor,
        metadata: AttentionMetadata,
        sinks: torch.Tensor | None = None,
        sliding_window: int | None = None,
        lookahead: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Writes k and v to the cache and attends, each device for its own heads.

        q, k, v: [tokens, heads, head_dim]. Gives the output, shaped like q, and the cache.
        lookahead: [tokens], how many later tokens each attends to: the rest of its image tile.
        """
        given = {"sinks": sinks, "lookahead": lookahead}
        optional = {name: each for name, each in given.items() if each is not None}
        kernel = self._sharded_attention(sliding_window, tuple(optional))
        out, cache = call_jax(kernel, q, k, v, cache, *metadata, *optional.values())
        return out, cache

    def gated_delta_rule(
        self,
        inputs: DeltaNetInputs[torch.Tensor],
        conv_state: torch.Tensor,
        state: torch.Tensor,
        metadata: RecurrentMetadata,
    ) -> list[torch.Tensor]:
        """Gives the output, [tokens, value heads, head_dim], and both states."""
        tensors = cast("tuple[torch.Tensor, ...]", inputs)
        return call_jax(self._sharded_delta_rule(), *tensors, conv_state, state, *metadata)

    def run_experts(
        self,
        x: torch.Tensor,
        topk_ids: torch.Tensor,
        topk_weights: torch.Tensor,
        weights: ExpertWeights[torch.Tensor],
        specs: ExpertWeights[TensorSpec],
        activation: ExpertActivation = "silu",
    ) -> torch.Tensor:
        """The weighted sum of each token's experts. An id of -1 chooses none.

        x and the result: [tokens, hidden]. topk_ids and topk_weights: [tokens, top_k].
        """
        tensors = (each for each in weights if each is not None)
        kernel = self._sharded_experts(specs, activation)
        return call_jax(kernel, x, topk_ids, topk_weights, *tensors)[0]

    def lora_delta(
        self,
        x: torch.Tensor,
        adapters: Sequence[torch.Tensor],
        specs: Sequence[TensorSpec],
        token_slots: torch.Tensor,
    ) -> torch.Tensor:
        """[tokens, inputs] to [tokens, outputs]. `adapters` are lora_a and lora_b."""
        cuts = (split_axis(spec, self.config.tensor_parallel_size) for spec in specs)
        return call_jax(self._sharded_lora(*cuts), x, *adapters, token_slots)[0]

    def _shard_attention(self, sliding_window: int | None, optional: tuple[str, ...]) -> Kernel:
        sizes = {
            "sliding_window": sliding_window,
            "tile_tokens": self.config.shapes.tokens_per_tile,
        }
        kernel = partial(self.attention_kernel, **sizes)
        cuts = [1, 1, 1, 2, *[None] * len(AttentionMetadata._fields)]

        def paged_attention(*arguments: jax.Array) -> tuple[jax.Array, ...]:
            named = dict(zip(optional, arguments[len(cuts) :], strict=True))
            return kernel(*arguments[: len(cuts)], **named)

        optional_cuts = ({"sinks": 0, "lookahead": None}[name] for name in optional)
        return self._shard(paged_attention, [*cuts, *optional_cuts], [1, 2])

    def _shard_delta_rule(self) -> Kernel:
        kernel, count = self.delta_rule_kernel, len(DeltaNetInputs._fields)

        def delta_rule(*arguments: jax.Array) -> tuple[jax.Array, ...]:
            x, rest = DeltaNetInputs(*arguments[:count]), arguments[count:]
            qkv = jnp.concatenate([x.q, x.k, x.v], axis=1)
            conv_weight = jnp.concatenate([x.q_conv, x.k_conv, x.v_conv])
            return kernel(qkv, x.b, x.a, conv_weight, x.a_log, x.dt_bias, *rest)

        inputs = DeltaNetInputs(1, 1, 1, 1, 1, 0, 0, 0, 0, 0)
        metadata = [None] * len(RecurrentMetadata._fields)
        return self._shard(delta_rule, [*inputs, 2, 1, *metadata], [1, 2, 1])

    def _shard_experts(
        self, specs: ExpertWeights[TensorSpec], activation: ExpertActivation
    ) -> Kernel:
        """Every device has all tokens, and either whole experts or a part of each one's width."""
        config, grouped_matmul = self.config, self.grouped_matmul_kernel
        present, structure = jax.tree.flatten(specs)

        def experts(x: jax.Array, ids: jax.Array, *rest: jax.Array) -> tuple[jax.Array]:
            topk_weights, weights = rest[0], structure.unflatten(rest[1:])
            if config.expert_parallel:
                ids -= jax.lax.axis_index(MODEL_AXIS) * len(weights.gate)
            elif weights.down_bias is not None:
                # Every device has it, and their results are summed.
                is_first = jax.lax.axis_index(MODEL_AXIS) == 0
                weights = weights._replace(down_bias=weights.down_bias * is_first)
            out = fused_experts(grouped_matmul, x, ids, topk_weights, weights, activation)
            return (jax.lax.psum(out, MODEL_AXIS),)

        cuts = (split_axis(spec, config.tensor_parallel_size) for spec in present)
        return self._shard(experts, [None, None, None, *cuts], [None])

    def _shard_lora(self, a_cut: int | None, b_cut: int | None) -> Kernel:
        """Devices divide the inputs or the outputs, as they do those of the projection."""
        kernel = self.lora_kernel

        def reduce(shrunk: jax.Array) -> jax.Array:
            return jax.lax.psum(shrunk, MODEL_AXIS) if a_cut else shrunk

        def lora(x: jax.Array, a: jax.Array, b: jax.Array, slots: jax.Array) -> tuple[jax.Array]:
            return (kernel(x, a, b, slots, reduce),)

        return self._shard(lora, [1 if a_cut else None, a_cut, b_cut, None], [1 if b_cut else None])

    def _shard(self, kernel: Kernel, inputs: list[int | None], outputs: list[int | None]) -> Kernel:
        """Runs it on each device. Each tensor is cut along the axis that is listed for it."""
        sharded = jax.shard_map(
            kernel,
            mesh=abstract_mesh(self.config),
            in_specs=tuple(map(partition, inputs)),
            out_specs=tuple(map(partition, outputs)),
            check_vma=False,
        )
        return jax.jit(sharded)
