"""A gated delta net's convolution and recurrence, for XLA's CPU device.

As in attention, the loops take their trip counts from the batch. A sequence with one token updates
its state directly. Longer ones go in chunks, in which all of the work is matrix products.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .indexing import ceil_div, find_owners, take

_CHUNK = 64
_NORM_EPS = 1e-6


class _Tokens(NamedTuple):
    """By token and value head. q, k and v have a last axis for the head's values."""

    q: Array
    k: Array
    v: Array
    # How much of the token's value is written, and the logarithm of the state's decay before that.
    beta: Array
    decay: Array


def gated_delta_rule(
    qkv: Array,  # [tokens, channels]: all heads of q, then of k, then of v
    b: Array,  # [tokens, value heads]
    a: Array,  # [tokens, value heads]
    conv_weight: Array,  # [channels, 1, kernel size]
    a_log: Array,  # [value heads]
    dt_bias: Array,  # [value heads]
    conv_state: Array,  # [pages, kernel size - 1, channels]
    state: Array,  # [pages, value heads, k_head_dim, v_head_dim]
    kv_lens: Array,
    read_pages: Array,
    write_pages: Array,
    cu_q_lens: Array,
    num_seqs: Array,  # unused: the sequences after the last have no rows
) -> tuple[Array, Array, Array]:
    """Gives the output, [tokens, value heads, v_head_dim], and both states."""
    count, (_, heads, k_dim, v_dim) = len(qkv), state.shape
    starts, rows = cu_q_lens[:-1][:count], jnp.diff(cu_q_lens)[:count]
    reads, writes, has_state = read_pages[:count], write_pages[:count], kv_lens[:count] > rows

    earlier = jnp.where(has_state[:, None, None], take(conv_state, reads), 0)
    # Without the barriers, XLA would copy all pages to read one while it writes another.
    earlier = lax.optimization_barrier(earlier)
    mixed, last_inputs = _convolve(qkv.astype(jnp.float32), earlier, conv_weight, starts, rows)
    conv_state = conv_state.at[writes].set(last_inputs, mode="promise_in_bounds")
    qk, v = mixed[:, : -heads * v_dim].reshape(count, 2, -1, k_dim), mixed[:, -heads * v_dim :]
    qk *= lax.rsqrt((qk * qk).sum(-1, keepdims=True) + _NORM_EPS)
    qk = jnp.repeat(qk, heads // qk.shape[2], axis=2)
    beta = jax.nn.sigmoid(b.astype(jnp.float32))
    decay = -jnp.exp(a_log) * jax.nn.softplus(a.astype(jnp.float32) + dt_bias)
    tokens = _Tokens(qk[:, 0] * k_dim**-0.5, qk[:, 1], v.reshape(count, heads, v_dim), beta, decay)

    def initial(state: Array, seq: Array) -> Array:
        # A page that has no state yet may hold NaN.
        return jnp.where(has_state[seq], lax.dynamic_index_in_dim(state, reads[seq], 0, False), 0)

    def prefill(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (out, state), (seq, _) = carry, find_owners((rows > 1).astype(jnp.int32), number)
        out, last = _chunks(padded, out, initial(state, seq), starts[seq], rows[seq], size)
        return out, lax.dynamic_update_index_in_dim(state, last, writes[seq], 0)

    def decode(number: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        (out, state), (seq, _) = carry, find_owners((rows == 1).astype(jnp.int32), number)
        before = lax.optimization_barrier(initial(state, seq))
        row, last = _one_token(_Tokens(*(x[starts[seq]] for x in tokens)), before)
        out = lax.dynamic_update_index_in_dim(out, row, starts[seq], 0)
        return out, lax.dynamic_update_index_in_dim(state, last, writes[seq], 0)

    # A sequence's last chunk may overhang the batch.
    size = min(count, _CHUNK)
    padded = _Tokens(*(jnp.pad(x, [(0, size)] + [(0, 0)] * (x.ndim - 1)) for x in tokens))
    carry = (jnp.zeros_like(padded.v), state)
    if count > 1:
        carry = lax.fori_loop(0, (rows > 1).sum(), prefill, carry)
    out, state = lax.fori_loop(0, (rows == 1).sum(), decode, carry)
    return out[:count].astype(qkv.dtype), conv_state, state


def _convolve(
    x: Array, earlier: Array, weight: Array, starts: Array, rows: Array
) -> tuple[Array, Array]:
    """`earlier` has each sequence's inputs before this step. Gives those after it too."""
    count, kept = len(x), earlier.shape[1]
    inputs = jnp.concatenate([x, earlier.reshape(-1, x.shape[1])])

    def inputs_at(seqs: Array, offsets: Array) -> Array:
        before = count + (seqs + 1) * kept + offsets
        return take(inputs, jnp.where(offsets < 0, before, take(starts, seqs) + offsets))

    seqs, offsets = find_owners(rows, jnp.arange(count))
    taps = weight[:, 0].astype(jnp.float32).T
    mixed = sum(inputs_at(seqs, offsets - kept + i) * tap for i, tap in enumerate(taps))
    last = inputs_at(jnp.arange(len(rows))[:, None], rows[:, None] + jnp.arange(-kept, 0))
    return jax.nn.silu(mixed), last


def _one_token(token: _Tokens, state: Array) -> tuple[Array, Array]:
    q, k, v, beta, decay = token
    state = state * jnp.exp(decay)[:, None, None]
    delta = (v - (state * k[..., None]).sum(1)) * beta[:, None]
    state += k[..., None] * delta[:, None]
    return (state * q[..., None]).sum(1), state


def _chunks(
    tokens: _Tokens, out: Array, state: Array, start: Array, rows: Array, size: int
) -> tuple[Array, Array]:
    """Runs one sequence. Rows past its end are overwritten by the next one, or are padding."""
    is_lower = jnp.tri(size, dtype=bool)

    def chunk(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        out, state = carry
        first, is_live = start + index * size, index * size + jnp.arange(size) < rows

        def read(x: Array) -> Array:
            """[heads, size, ...], with zeros for rows past the end, which so change nothing."""
            part = lax.dynamic_slice_in_dim(x, first, size).reshape(size, x.shape[1], -1)
            return jnp.where(is_live[:, None, None], part, 0).swapaxes(0, 1)

        q, k, v, beta, decay = map(read, tokens)
        since_start = jnp.cumsum(decay, axis=1)
        between = jnp.exp(jnp.where(is_lower, since_start - since_start.mT, -jnp.inf))
        kept, total = jnp.exp(since_start), since_start[:, -1:]
        # What each token writes depends on what those before it wrote.
        written = _inverse(beta * (k @ k.mT) * between) @ (beta * (v - (k * kept) @ state))
        mixed = (q * kept) @ state + ((q @ k.mT) * between) @ written
        state = state * jnp.exp(total) + (k * jnp.exp(total - since_start)).mT @ written
        return lax.dynamic_update_slice_in_dim(out, mixed.swapaxes(0, 1), first, 0), state

    return lax.fori_loop(0, ceil_div(rows, size), chunk, (out, state))


def _inverse(lower: Array) -> Array:
    """Of matrices with ones on their diagonal, and below it the values of `lower`.

    It inverts the blocks on the diagonal, which double in size. A power series would be shorter,
    but its terms overflow float32's precision when keys repeat.
    """
    size = lower.shape[-1]
    row, column = jnp.arange(size)[:, None], jnp.arange(size)

    def double(level: Array, inverse: Array) -> Array:
        joins_halves = ((row ^ column) >> level == 1) & (row > column)
        return inverse - inverse @ jnp.where(joins_halves, lower, 0) @ inverse

    identity = jnp.broadcast_to(jnp.eye(size), lower.shape)
    return lax.fori_loop(0, (size - 1).bit_length(), double, identity)
