"""The grouped matrix product for XLA's CPU device.

The loops take their trip counts from the groups' sizes, so only the experts that were chosen are
read. A matrix product must first copy its expert's matrix, which pays only for many rows. So an
expert's rows go in tiles while there are enough of them, and the rest one by one.
"""

import jax.numpy as jnp
from jax import Array, lax

from ...weights.formats import FP4_PER_WORD, FP4_WORDS
from ..layers.fp4 import decode_fp4
from .indexing import ceil_div, find_owners, starts_of, take
from .storage import from_stored, from_stored_scales

_TILE_ROWS = 64
# Fewer rows than this take longer as a tile than one by one.
_MIN_TILE_ROWS = 24
# Of any experts, in one pass of the loop over single rows.
_ROWS_AT_ONCE = 16


def grouped_matmul(
    x: Array,  # [rows, inputs], sorted by expert
    matrices: Array,  # [experts, outputs, inputs], or words of 8 inputs in FP4
    scales: Array | None,  # [experts, outputs, blocks of inputs]
    group_sizes: Array,  # [experts]
) -> Array:
    """[rows, outputs]. The rows after the last group may hold anything."""
    rows, dtype = len(x), x.dtype
    # The last tile may overhang the rows.
    x = jnp.pad(x.astype(jnp.float32), ((0, _TILE_ROWS), (0, 0)))
    out = jnp.zeros((len(x), matrices.shape[1]))
    starts = starts_of(group_sizes)
    tiles = lax.div(group_sizes + _TILE_ROWS - _MIN_TILE_ROWS, _TILE_ROWS)
    singles = jnp.maximum(group_sizes - tiles * _TILE_ROWS, 0)
    at_once = min(rows, _ROWS_AT_ONCE)

    def read(experts: Array) -> Array:
        values = from_stored(take(matrices, experts))
        if scales is None:
            return values
        blocks = values.reshape(*values.shape[:-1], scales.shape[-1], -1)
        return (blocks * from_stored_scales(take(scales, experts))[..., None]).reshape(values.shape)

    def tile(number: Array, out: Array) -> Array:
        expert, index = find_owners(tiles, number)
        expert, start = lax.optimization_barrier((expert, starts[expert] + index * _TILE_ROWS))
        # As the left side of a product, the matrix is not copied a second time.
        columns = lax.optimization_barrier(lax.dynamic_slice_in_dim(x, start, _TILE_ROWS).T)
        product = lax.optimization_barrier(read(expert) @ columns)
        # Rows past the group's end are overwritten by their own group.
        return lax.dynamic_update_slice_in_dim(out, product.T, start, 0)

    def single_rows(number: Array, out: Array) -> Array:
        numbers = jnp.minimum(number * at_once + jnp.arange(at_once), singles.sum() - 1)
        experts, index = find_owners(singles, numbers)
        chosen = take(starts + tiles * _TILE_ROWS, experts) + index
        experts, inputs = lax.optimization_barrier((experts, take(x, chosen)))
        # A product and a sum, which XLA fuses with the read.
        if matrices.dtype == FP4_WORDS:
            assert scales is not None
            terms = _word_products(inputs, take(matrices, experts), take(scales, experts))
        else:
            terms = read(experts) * inputs[:, None]
        product = lax.optimization_barrier(terms.sum(-1))
        return out.at[chosen].set(product, mode="promise_in_bounds")

    if rows >= _MIN_TILE_ROWS:
        out = lax.fori_loop(0, tiles.sum(), tile, out)
    out = lax.fori_loop(0, ceil_div(singles.sum(), at_once), single_rows, out)
    return out[:rows].astype(dtype)


def _word_products(x: Array, words: Array, scales: Array) -> Array:
    """[rows, outputs, words]: each word of MXFP4 by its eight inputs.

    XLA vectorizes this across words, and would not the values that are unpacked in their order.
    """
    x = lax.optimization_barrier(x.reshape(len(x), 1, -1, FP4_PER_WORD).transpose(3, 0, 1, 2))
    products = sum(decode_fp4(words >> 4 * place) * x[place] for place in range(FP4_PER_WORD))
    return products * from_stored_scales(scales).repeat(words.shape[-1] // scales.shape[-1], -1)
