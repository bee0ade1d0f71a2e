"""Paged attention for XLA's CPU device.

The shapes are static, but the loops take their trip counts from the batch, so that one graph
serves every context length and costs only what is live. PyTorch cannot trace such loops, so
this is written in JAX. Each pass of a loop is large enough for XLA to share it among its threads.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ..layers.kv_layout import KvLayout
from .indexing import ceil_div, find_owners, take
from .storage import from_stored, to_stored

# A pass of the prefill loop takes this many queries of one sequence, against this many keys.
_PREFILL_QUERIES, _PREFILL_KEYS = 128, 256
# A pass of the decode loop takes blocks of keys, from any sequences, up to a total.
_DECODE_BLOCK, _DECODE_KEYS_PER_ROW, _DECODE_KEYS = 64, 256, 2048
# Below every score, and finite, so that a row with no keys yet gives no NaN.
_NO_SCORE = -1e30
_KEYS, _VALUES = 0, 1


class _Sequences(NamedTuple):
    """The step's sequences, as one of the two loops sees them: those of the other have no keys."""

    # For each: its first row in the flat batch, its rows, and its keys with this step's.
    starts: Array
    num_rows: Array
    num_keys: Array
    page_indices: Array


class _Softmax(NamedTuple):
    """What limits a row's keys, and the score and the sum of weights that it starts with."""

    sliding_window: int | None
    # [kv_heads, group]
    best: Array
    total: Array


def page_shape(page_size: int, kv: KvLayout) -> tuple[int, ...]:
    """[K or V, kv_heads * page_size, head_dim].

    With an axis for the heads alone, XLA would copy the cache of a device that has one head.
    """
    return (2, kv.kv_heads * page_size, kv.head_dim)


def paged_attention(
    q: Array,  # [tokens, heads, head_dim]
    k: Array,  # [tokens, kv_heads, head_dim]
    v: Array,  # [tokens, kv_heads, head_dim]
    cache: Array,
    slot_mapping: Array,
    kv_lens: Array,
    page_indices: Array,
    cu_q_lens: Array,
    num_seqs: Array,  # unused: the sequences after the last have no rows
    sinks: Array | None = None,  # [heads]
    sliding_window: int | None = None,
    lookahead: Array | None = None,  # [tokens]
    tile_tokens: int = 0,  # unused: the loops go as far as `lookahead` says
) -> tuple[Array, Array]:
    """Writes k and v to the cache, and attends."""
    tokens, kv_heads, head_dim = k.shape
    stored_shape = cache.shape
    cache = _write(cache.reshape(len(cache), 2, kv_heads, -1, head_dim), k, v, slot_mapping)
    queries = q.astype(jnp.float32).reshape(tokens, kv_heads, -1, head_dim) * head_dim**-0.5
    starts, rows = cu_q_lens[:-1][:tokens], jnp.diff(cu_q_lens)[:tokens]

    def sequences(chosen: Array) -> _Sequences:
        return _Sequences(starts, rows, jnp.where(chosen, kv_lens[:tokens], 0), page_indices)

    zeros = jnp.zeros(queries.shape[1:3])
    if sinks is None:
        softmax = _Softmax(sliding_window, zeros + _NO_SCORE, zeros)
    else:
        softmax = _Softmax(sliding_window, sinks.reshape(zeros.shape), zeros + 1)
    out = jnp.zeros_like(queries)
    if tokens > 1:
        out = _prefill(queries, cache, sequences(rows > 1), softmax, lookahead)
    decoded = _decode(queries, cache, sequences(rows == 1), softmax)
    out = out.at[jnp.where(rows == 1, starts, tokens)].set(decoded, mode="drop")
    return out.reshape(q.shape).astype(q.dtype), cache.reshape(stored_shape)


def _write(cache: Array, k: Array, v: Array, slot_mapping: Array) -> Array:
    _, _, heads, page_size, head_dim = cache.shape
    page, offset = lax.div(slot_mapping, page_size), lax.rem(slot_mapping, page_size)
    rows = (page[:, None] * 2 * heads + jnp.arange(2 * heads)) * page_size + offset[:, None]
    values = to_stored(jnp.concatenate([k, v], axis=1).reshape(-1, head_dim), cache.dtype)
    target = cache.reshape(-1, head_dim).at[rows.reshape(-1)]
    written = target.set(values, mode="promise_in_bounds", wrap_negative_indices=False)
    return written.reshape(cache.shape)


def _prefill(
    queries: Array, cache: Array, seqs: _Sequences, softmax: _Softmax, lookahead: Array | None
) -> Array:
    """queries: [tokens, kv_heads, group, head_dim]. Rows of other sequences may hold anything."""
    tokens, heads, group, head_dim = queries.shape
    page_size, rows = cache.shape[3], min(tokens, _PREFILL_QUERIES)
    pages = max(1, _PREFILL_KEYS // page_size)
    width, window = pages * page_size, softmax.sliding_window
    # A sequence's last tile may overhang the batch.
    queries = jnp.pad(queries, ((0, rows), (0, 0), (0, 0), (0, 0)))
    tiles = jnp.where(seqs.num_keys > 0, ceil_div(seqs.num_rows, rows), 0)

    def tile(number: Array, out: Array) -> Array:
        seq, index = find_owners(tiles, number)
        start, num_keys = seqs.starts[seq] + index * rows, seqs.num_keys[seq]
        position = num_keys - seqs.num_rows[seq] + index * rows
        own_rows = jnp.arange(rows * group) // group
        last_keys = own_keys = jnp.minimum(position + own_rows, num_keys - 1)
        if lookahead is not None:
            later = lookahead.at[start + own_rows].get(mode="clip")
            last_keys = jnp.minimum(own_keys + later, num_keys - 1)
        q = lax.dynamic_slice_in_dim(queries, start, rows).swapaxes(0, 1)
        q = q.reshape(heads, rows * group, head_dim)

        def block(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            best, total, summed = carry
            chosen = seqs.page_indices.at[seq, index * pages + jnp.arange(pages)].get(mode="clip")
            k, v = (
                _read(cache, chosen, part, jnp.arange(heads)[:, None]).reshape(heads, width, -1)
                for part in (_KEYS, _VALUES)
            )
            keys = index * width + jnp.arange(width)
            is_live = _is_live(keys, own_keys[:, None], last_keys[:, None], window)
            scores = jnp.where(is_live, q @ k.swapaxes(1, 2), -jnp.inf)
            new_best = jnp.maximum(best, _max(scores, (2,))[..., None])
            weights, decay = jnp.exp(scores - new_best), jnp.exp(best - new_best)
            # What lies past the sequence's end may be NaN, which a weight of 0 would not cancel.
            summed = summed * decay + weights @ jnp.where(keys[:, None] < num_keys, v, 0)
            return new_best, total * decay + weights.sum(-1, keepdims=True), summed

        best, total = (jnp.tile(x, (1, rows))[..., None] for x in (softmax.best, softmax.total))
        first = lax.div(jnp.maximum(position + 1 - window, 0), width) if window else 0
        end = ceil_div(last_keys[-1] + 1, width)
        _, total, summed = lax.fori_loop(first, end, block, (best, total, jnp.zeros_like(q)))
        # Rows past the sequence's end are overwritten by the next one, or are padding.
        attended = (summed / total).reshape(heads, rows, group, head_dim).swapaxes(0, 1)
        return lax.dynamic_update_slice_in_dim(out, attended, start, 0)

    return lax.fori_loop(0, tiles.sum(), tile, jnp.zeros_like(queries))[:tokens]


def _decode(queries: Array, cache: Array, seqs: _Sequences, softmax: _Softmax) -> Array:
    """Gives a row for each sequence: [seqs, kv_heads, group, head_dim].

    Reading the cache is most of the work. A matrix product would first copy the pages together, so
    these are products and sums, which XLA fuses with the read. It does so only if each value that
    is read is used once, so each query head reads the pages for itself.
    """
    tokens, heads, group, _ = queries.shape
    page_size = cache.shape[3]
    pages = max(1, _DECODE_BLOCK // page_size)
    count = max(1, min(tokens * _DECODE_KEYS_PER_ROW, _DECODE_KEYS) // (pages * page_size))
    queries, blocks = take(queries, seqs.starts), ceil_div(seqs.num_keys, pages * page_size)
    every_head = jnp.broadcast_to(jnp.arange(heads)[:, None, None], (heads, 1, group))

    def some_blocks(number: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        best, total, summed = carry
        seq, index = find_owners(blocks, number * count + jnp.arange(count))
        numbers = index[:, None] * pages + jnp.arange(pages)
        chosen = seqs.page_indices.at[seq[:, None], numbers].get(mode="clip")
        # [blocks, kv_heads, pages, group, page_size, head_dim]
        k, v = (_read(cache, chosen[:, None, :, None], p, every_head) for p in (_KEYS, _VALUES))
        keys = numbers[:, None, :, None, None] * page_size + jnp.arange(page_size)
        own_key = take(seqs.num_keys, seq).reshape(-1, 1, 1, 1, 1) - 1
        is_live = _is_live(keys, own_key, own_key, softmax.sliding_window)
        # The barriers keep each of the two sums an operation of its own, which XLA vectorizes.
        scores = lax.optimization_barrier((k * take(queries, seq)[:, :, None, :, None]).sum(-1))
        scores = jnp.where(is_live, scores, -jnp.inf)
        new_best = best.at[seq].max(_max(scores, (2, 4)), mode="promise_in_bounds")
        # The exponential too: fused with the mask, it is computed one element at a time.
        scores = lax.optimization_barrier(scores - take(new_best, seq)[:, :, None, :, None])
        weights = lax.optimization_barrier(jnp.exp(scores))[..., None]
        # What lies past the sequence's end may be NaN, which a weight of 0 would not cancel.
        by_page = lax.optimization_barrier(jnp.where(weights > 0, v * weights, 0).sum(-2))
        decay = jnp.exp(best - new_best)
        total = (total * decay).at[seq].add(weights.sum((2, 4, 5)), mode="promise_in_bounds")
        summed = (summed * decay[..., None]).at[seq].add(by_page.sum(2), mode="promise_in_bounds")
        return new_best, total, summed

    zeros = jnp.zeros(queries.shape[:-1])
    empty = (zeros + softmax.best, zeros + softmax.total, jnp.zeros_like(queries))
    _, total, summed = lax.fori_loop(0, ceil_div(blocks.sum(), count), some_blocks, empty)
    return summed / total[..., None]


def _is_live(keys: Array, own: Array, last: Array, sliding_window: int | None) -> Array:
    """A window limits how far back a row sees from its own key, and not how far ahead."""
    return (keys <= last) & (keys > own - sliding_window) if sliding_window else keys <= last


def _read(cache: Array, pages: Array, part: int, heads: Array) -> Array:
    """[..., page_size, head_dim] in float32, for pages and heads that broadcast to [...]."""
    rows = (pages * 2 + part) * cache.shape[2] + heads
    return from_stored(take(cache.reshape(-1, *cache.shape[3:]), rows))


def _max(x: Array, axes: tuple[int, ...]) -> Array:
    """Through integers in the same order: a maximum of floats is not vectorized."""

    def flip(bits: Array) -> Array:
        return bits ^ ((bits >> 31) & 0x7FFFFFFF)

    largest = flip(lax.bitcast_convert_type(x, jnp.int32)).max(axes)
    return lax.bitcast_convert_type(flip(largest), jnp.float32)
