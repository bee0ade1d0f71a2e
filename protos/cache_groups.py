"""How many pages a sequence needs of each cache group, and how many sequences the pools hold."""

from bisect import bisect
from collections import Counter

from .shapes_pb2 import CacheGroup, Shapes

MAIN_POOL = 0


def pool_of(shapes: Shapes, group: int) -> int:
    """A pool of its own has its group's index."""
    return group if shapes.cache_groups[group].num_pages else MAIN_POOL


def pool_sizes(shapes: Shapes) -> dict[int, int]:
    """The pages of each pool, page 0 included."""
    groups = enumerate(shapes.cache_groups)
    return {MAIN_POOL: shapes.num_pages} | {i: g.num_pages for i, g in groups if g.num_pages}


def min_chunk(shapes: Shapes) -> int:
    """The most tokens of one sequence that cannot be divided between steps."""
    return shapes.tokens_per_tile if shapes.bidirectional_tiles else 1


def max_entries(group: CacheGroup, length: int, chunk: int = 1) -> int:
    """The most entries that a block table has at once, for steps of up to `chunk` tokens.

    A decoding sequence gives entries back only when it takes a new one, so it counts as a chunk
    of a page.
    """
    whole = -(-length // group.page_size)
    if group.kind == CacheGroup.FULL:
        return whole
    if group.kind == CacheGroup.RECURRENT:
        return min(whole, 2)
    tokens = group.window - 1 + max(chunk, group.page_size)
    return min(whole, -(-(tokens - 1) // group.page_size) + 1)


def pages_needed(shapes: Shapes, length: int) -> Counter[int]:
    """By pool: the pages with which a sequence of `length` tokens can always go on."""
    needed: Counter[int] = Counter()
    chunk = min_chunk(shapes)
    for index, group in enumerate(shapes.cache_groups):
        needed[pool_of(shapes, index)] += group.num_tables * max_entries(group, length, chunk)
    return needed


def max_cached_length(shapes: Shapes) -> int:
    """The most tokens of one sequence that the pools have room for, up to the model's context."""

    def is_too_long(length: int) -> bool:
        needed = pages_needed(shapes, length)
        return any(needed[pool] >= size for pool, size in pool_sizes(shapes).items())

    return bisect(range(1, shapes.max_model_len + 1), False, key=is_too_long)


def max_concurrency(shapes: Shapes) -> float:
    """How many sequences of the longest length the pools hold."""
    needed = pages_needed(shapes, shapes.max_model_len)
    return min((size - 1) / needed[pool] for pool, size in pool_sizes(shapes).items())


def kv_tokens(shapes: Shapes) -> int:
    """The tokens that the main pool holds, in sequences of the longest length."""
    needed = pages_needed(shapes, shapes.max_model_len)[MAIN_POOL]
    return (shapes.num_pages - 1) * shapes.pages_per_slot * shapes.page_size // needed


def draft_shapes(shapes: Shapes) -> Shapes:
    """A draft model keeps the KV of all its layers under the page numbers of the FULL group.

    It has no adapters, and sees an image's placeholders as text.
    """
    draft = Shapes()
    draft.CopyFrom(shapes)
    del draft.cache_groups[1:], draft.tile_buckets[:]
    draft.max_loras = draft.num_cached_tiles = 0
    draft.bidirectional_tiles = False
    return draft
