"""A gated delta net's convolution and recurrence on one TPU device, by tokamax's kernel.

This is JAX, as the kernel is. Trace and lower it under a mesh that names the kind of device.
"""

import jax
from tokamax._src.ops.causal_conv1d_gated_delta_rule.wrapper import fused_conv1d_gdn

from .attention import distribution
from .tokamax_context import tokamax_context


def gated_delta_rule(
    qkv: jax.Array,
    b: jax.Array,
    a: jax.Array,
    conv_weight: jax.Array,
    a_log: jax.Array,
    dt_bias: jax.Array,
    conv_state: jax.Array,
    state: jax.Array,
    kv_lens: jax.Array,
    read_pages: jax.Array,
    write_pages: jax.Array,
    cu_q_lens: jax.Array,
    num_seqs: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Takes and gives what the CPU's does."""
    _, heads, k_dim, v_dim = state.shape
    with tokamax_context(qkv.dtype):
        (conv_state, state), out = fused_conv1d_gdn(
            qkv,
            b,
            a,
            (conv_state, state),
            conv_weight,
            None,
            a_log,
            dt_bias,
            cu_q_lens,
            write_pages,
            distribution(cu_q_lens, num_seqs[0]),
            kv_lens,
            read_pages,
            n_kq=(qkv.shape[1] - heads * v_dim) // (2 * k_dim),
            n_v=heads,
            d_k=k_dim,
            d_v=v_dim,
            kernel_size=conv_weight.shape[-1],
        )
    return out.reshape(len(qkv), heads, v_dim), conv_state, state
