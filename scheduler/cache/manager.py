"""One replica's KV cache over all of its cache groups. It counts pages, and knows no model."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from ...protos.cache_groups import MAIN_POOL, min_chunk, pool_of, pool_sizes
from ...protos.shapes_pb2 import CacheGroup, Shapes
from ...protos.worker_pb2 import Step
from ..requests.sequence import Sequence
from .block_pool import BlockPool, CachedPages
from .radix_cache import RadixCache, RadixMatch, RadixTable
from .window_cache import StateCache, WindowCache, WindowTable

# An admission leaves the running sequences pages for this many steps, or it would soon be undone.
_HEADROOM_STEPS = 16


@dataclass(slots=True)
class PrefixMatch:
    # The tokens after which every group lets the sequence go on.
    num_tokens: int
    # Those that the FULL group alone has.
    num_shared: int
    in_tree: RadixMatch | None


@dataclass(slots=True)
class BlockTables:
    """A sequence's pages in every group."""

    sequence: Sequence
    # The FULL group's table, if there is one, and its pages.
    full: RadixTable | None
    pages: list[int]
    windows: list[tuple[WindowCache, WindowTable]]


class KvCacheManager:
    def __init__(self, shapes: Shapes) -> None:
        self._page_size = shapes.page_size
        self._token_budget = shapes.max_num_batched_tokens
        self._pools = {pool: BlockPool(size) for pool, size in pool_sizes(shapes).items()}
        self.main_pool = self._pools[MAIN_POOL]
        self._radix: RadixCache | None = None
        self._states: StateCache | None = None
        # Those of the groups that give back what they have passed.
        self.windows: list[WindowCache] = []
        for index, group in enumerate(shapes.cache_groups):
            pool = self._pools[pool_of(shapes, index)]
            if group.kind == CacheGroup.FULL:
                self._radix = RadixCache(pool, group.page_size)
            elif group.kind == CacheGroup.WINDOW:
                self.windows.append(WindowCache(index, group, pool, min_chunk(shapes)))
            else:
                self._states = StateCache(index, group, pool)
                self.windows.append(self._states)

    @property
    def has_snapshots(self) -> bool:
        """Whether a sequence can go on only from where a chunk ended."""
        return self._states is not None

    @property
    def usage(self) -> float:
        """Of the fullest pool."""
        return max(1 - pool.num_available / pool.capacity for pool in self._pools.values())

    def usage_of(self, all_tables: list[BlockTables]) -> float:
        """What `usage` would be with these tables alone. It looks at each of their pages."""
        held = {pool: set[int]() for pool in self._pools.values()}
        for tables in all_tables:
            held[self.main_pool].update(tables.pages)
            for cache, table in tables.windows:
                held[cache.pool].update(*(block.pages for block in table.blocks.values()))
        return max(len(pages) / pool.capacity for pool, pages in held.items())

    def may_match(self, sequence: Sequence) -> bool:
        """False only if nothing of the sequence is cached. Quicker than `match`."""
        radix = self._radix
        return not radix or radix.has_first_page(sequence.salt, sequence.cache_key())

    def match(self, sequence: Sequence) -> PrefixMatch:
        radix, size, in_tree = self._radix, self._page_size, None
        shared = sequence.reusable_tokens() // size * size
        if radix:
            in_tree = radix.match(sequence.salt, sequence.cache_key(), shared // size)
            shared = in_tree[1] * size
        found = shared
        while self.windows:
            # A shorter hit of one group may be none for another.
            hit = min(cache.longest_hit(sequence, found) for cache in self.windows)
            if hit == found:
                break
            found = hit
        if radix and found < shared:
            in_tree = radix.match(sequence.salt, sequence.cache_key(), found // size)
        return PrefixMatch(found, shared, in_tree)

    def can_allocate(
        self,
        sequence: Sequence,
        match: PrefixMatch,
        prefilling: Iterable[BlockTables],
        num_running: int,
    ) -> bool:
        """Whether there are pages for its prefill, beside those that others will soon need."""
        headroom, in_full = self._num_pages(num_running * _HEADROOM_STEPS), 0
        if self._radix and match.in_tree:
            total = self._num_pages(sequence.prefill_length())
            in_full = self._radix.cost(match.in_tree, total) + headroom
        if not self.windows:
            return in_full <= self.main_pool.num_available
        needed = Counter({self.main_pool: in_full})
        for cache in self.windows:
            needed[cache.pool] += cache.pages_to_reserve(sequence, match.num_tokens)
            if cache is not self._states:
                needed[cache.pool] += headroom * cache.num_tables
        for tables in prefilling:
            for cache, table in tables.windows:
                needed[cache.pool] += cache.pages_promised(table)
        return _are_available(needed)

    def allocate(self, sequence: Sequence, match: PrefixMatch) -> BlockTables:
        """With the FULL group's pages for all of its tokens, and the others' cached blocks."""
        # These come first, since taking pages may evict them.
        windows = [(cache, cache.allocate(sequence, match.num_tokens)) for cache in self.windows]
        if not (self._radix and match.in_tree):
            return BlockTables(sequence, None, [], windows)
        total = self._num_pages(sequence.prefill_length())
        table = self._radix.allocate(sequence.salt, match.in_tree, total)
        return BlockTables(sequence, table, table.pages, windows)

    def chunk_ends(self, sequence: Sequence, match: PrefixMatch) -> list[int]:
        """The positions, ascending, that no chunk of its prefill may cross."""
        if self._states is None:
            return []
        positions = self._states.snapshot_positions(
            match.num_tokens, match.num_shared, sequence.prefill_length(), self._token_budget
        )
        return [each for each in positions if not sequence.tile_around(each)]

    def extend(self, tables: BlockTables, slot: int, start: int, end: int, step: Step) -> int:
        """Takes window pages and states for these tokens. Returns how many it had room for."""
        for cache, table in tables.windows:
            end = cache.reachable(table, end)
        if tables.sequence.images:
            end = start + tables.sequence.chunk_length(start, end)
        if end > start:
            for cache, table in tables.windows:
                cache.extend(table, slot, start, end, step)
        return end - start

    def can_grow(self, count: int, growing: Iterable[tuple[BlockTables, int]]) -> bool:
        """Whether `count` sequences can each start a page, after their computed tokens."""
        if not self.windows:
            return count <= self.main_pool.num_available
        needed = Counter({self.main_pool: count if self._radix else 0})
        for tables, num_computed in growing:
            for cache, table in tables.windows:
                needed[cache.pool] += cache.pages_to_reach(table, num_computed + 1)
        return _are_available(needed)

    def grow_full(self, pages: dict[int, list[int]], step: Step) -> None:
        """Adds one to the FULL group's pages of each slot."""
        if self._radix:
            edits = step.edits.add(slots=list(pages), indices=list(map(len, pages.values())))
            edits.pages.extend(self._radix.grow(pages.values()))

    def cache_prefill(self, tables: BlockTables, num_computed: int) -> None:
        """Lets others share the FULL group's pages that scheduled chunks fill."""
        if self._radix and tables.full:
            key = tables.sequence.cache_key()
            self._radix.cache_pages(tables.full, key, num_computed // self._page_size)

    def free_behind(self, tables: BlockTables, num_computed: int) -> None:
        """Call it once a step is built. Steps run in order, so the next may reuse the pages."""
        for cache, table in tables.windows:
            cache.free_behind(table, num_computed)

    def free(self, tables: BlockTables, num_computed: int) -> None:
        """Gives all pages back, and leaves those of the computed tokens cached."""
        for cache, table in tables.windows:
            cache.free(table, num_computed)
        if self._radix and tables.full:
            key = tables.sequence.cache_key()
            self._radix.free(tables.full, key, num_computed // self._page_size)

    def check_invariants(self, all_tables: list[BlockTables]) -> None:
        """`all_tables` lists those that were allocated and not yet freed."""
        parts: list[tuple[BlockPool, list[int], list[CachedPages]]] = []
        if self._radix:
            full = [tables.full for tables in all_tables if tables.full]
            parts.append((self.main_pool, *self._radix.check_invariants(full)))
        for index, cache in enumerate(self.windows):
            own = [tables.windows[index][1] for tables in all_tables]
            parts.append((cache.pool, *cache.check_invariants(own)))
        for pool in self._pools.values():
            pool.check_invariants(
                [page for owner, pages, _ in parts if owner is pool for page in pages],
                [entry for owner, _, entries in parts if owner is pool for entry in entries],
            )

    def _num_pages(self, tokens: int) -> int:
        return -(-tokens // self._page_size)


def _are_available(needed: Counter[BlockPool]) -> bool:
    return all(count <= pool.num_available for pool, count in needed.items())
