"""tokamax's grouped product on MXFP4 weights, which stay packed until a tile is in vector memory.

The kernel converts FP4 from tpu7x on. Earlier chips cannot, so they load the codes as int4, and a
hook that the kernel has for fusions decodes each tile.
"""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.pallas import tpu as pltpu
from tokamax._src.ops.gmm_v2.gmm_fuser import GmmFusionSpec
from tokamax._src.ops.gmm_v2.gmm_v2 import WeightsRef, gmm_v2

from ..layers.fp4 import decode_fp4

_FIRST_GENERATION_WITH_FP4 = 7


def mxfp4_matmul(
    x: jax.Array,  # [rows, inputs], sorted by expert
    words: jax.Array,  # [experts, inputs / 8, outputs]
    scales: jax.Array,  # [experts, blocks of inputs, 1, outputs]
    group_sizes: jax.Array,  # [experts]
) -> jax.Array:
    """[rows, outputs]. The rows after the last group may hold anything."""
    has_fp4 = pltpu.get_tpu_info().generation >= _FIRST_GENERATION_WITH_FP4
    return gmm_v2(
        x,
        words,
        group_sizes,
        rhs_scale=scales,
        rhs_quant_dtype=jnp.dtype(jnp.float4_e2m1fn if has_fp4 else jnp.int4),
        fusion_spec=None if has_fp4 else _DecodeWeights(),
        preferred_element_type=x.dtype,
        maybe_quantize_lhs=False,
        zero_initialize=False,
    )


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class _DecodedWeightsRef(WeightsRef):
    def get_weight(self, transpose_rhs: bool = False) -> jax.Array:
        return decode_fp4(super().get_weight(transpose_rhs).astype(jnp.int32))


@jax.tree_util.register_static
class _DecodeWeights(GmmFusionSpec):
    def prepare(self, **arguments: Any) -> Any:
        lhs, rhs, *outputs, transform = super().prepare(**arguments)

        # The weights' block specs must be a tree of the weights' own type.
        def transform_specs(*, rhs_spec: WeightsRef, **others: Any) -> Any:
            return transform(rhs_spec=_DecodedWeightsRef(**vars(rhs_spec)), **others)

        return lhs, _DecodedWeightsRef(**vars(rhs)), *outputs, transform_specs
