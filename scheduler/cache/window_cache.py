"""The block tables of windowed and of recurrent layers, with their prefix caches.

A sequence takes blocks for a chunk at a time, and gives back those that it has passed. They stay
cached by the digest of the tokens up to their end, until the pool needs their pages.
"""

from collections import Counter
from dataclasses import dataclass, field

from ...protos.cache_groups import max_entries
from ...protos.shapes_pb2 import CacheGroup
from ...protos.worker_pb2 import Step
from ..requests.sequence import Sequence
from .block_pool import BlockPool, CachedPages


class Block:
    """One index of a group's block tables: a page for each of them."""

    __slots__ = ("cached_as", "pages", "ref_count")

    def __init__(self, pages: list[int]) -> None:
        self.pages = pages
        self.ref_count = 1
        # The prefix cache that has it, and its digest there.
        self.cached_as: tuple[dict[bytes, Block], bytes] | None = None

    def evict(self, max_pages: int) -> list[int]:
        assert self.cached_as is not None
        cache, digest = self.cached_as
        del cache[digest]
        pages, self.pages = self.pages, []
        return pages


@dataclass(slots=True)
class WindowTable:
    sequence: Sequence
    # By index, which ascends.
    blocks: dict[int, Block]
    # The index after the last that it has had, and the first that it may still add to the cache.
    end: int
    next_to_cache: int
    # How many blocks its prefill needs at once.
    num_reserved: int
    # The indices that the workers have yet to be sent.
    unsent: list[int] = field(default_factory=list)
    # The last snapshot of its output that it gave back.
    last_snapshot: Block | None = None


class WindowCache:
    def __init__(self, index: int, group: CacheGroup, pool: BlockPool, min_chunk: int = 1) -> None:
        """`min_chunk` is how many tokens of an image may have to run in one step."""
        self.pool = pool
        self.group = group
        self.page_size = group.page_size
        self.num_tables = group.num_tables
        self._index = index
        self._min_chunk = min_chunk
        self._cached: dict[bytes, Block] = {}
        # How many earlier tokens a token needs.
        self._look_back = group.window - 1

    def longest_hit(self, sequence: Sequence, max_tokens: int) -> int:
        """The most tokens, up to `max_tokens`, after which the cache lets the sequence go on."""
        size = self.page_size
        end = index = max_tokens // size
        while index > self._first_needed(end * size):
            index -= 1
            if sequence.prefix_digest((index + 1) * size) not in self._cached:
                end = index
        return end * size

    def pages_to_reserve(self, sequence: Sequence, num_cached: int) -> int:
        """Cached blocks count too: while another sequence holds one, passing it frees nothing."""
        length = sequence.prefill_length()
        ahead = -(-length // self.page_size) - self._first_needed(num_cached)
        chunk = self._min_chunk if sequence.images else 1
        return min(ahead, max_entries(self.group, length, chunk)) * self.num_tables

    def pages_promised(self, table: WindowTable) -> int:
        """What a prefilling sequence has reserved, and does not hold."""
        return max(table.num_reserved - len(table.blocks), 0) * self.num_tables

    def allocate(self, sequence: Sequence, num_cached: int) -> WindowTable:
        """A table with the cached blocks that `longest_hit` found."""
        size, blocks = self.page_size, {}
        end = num_cached // size
        for index in range(self._first_needed(num_cached), end):
            block = blocks[index] = self._cached[sequence.prefix_digest((index + 1) * size)]
            if not block.ref_count:
                self.pool.hold(block)
            block.ref_count += 1
        reserved = self.pages_to_reserve(sequence, num_cached) // self.num_tables
        return WindowTable(sequence, blocks, end, end, reserved, list(blocks))

    def pages_to_reach(self, table: WindowTable, end: int) -> int:
        return len(self._new_indices(table, end)) * self.num_tables

    def reachable(self, table: WindowTable, end: int) -> int:
        """How far towards `end` the pool lets the sequence go."""
        if self.pages_to_reach(table, end) <= self.pool.num_available:
            return end
        return (table.end + self.pool.num_available // self.num_tables) * self.page_size

    def extend(self, table: WindowTable, slot: int, start: int, end: int, step: Step) -> None:
        """Takes the blocks for the tokens from `start` to `end`, and tells the workers."""
        for index in self._new_indices(table, end):
            table.blocks[index] = Block(self.pool.take(self.num_tables))
            table.unsent.append(index)
            table.end = index + 1
        if indices := table.unsent:
            pages = [page for index in indices for page in table.blocks[index].pages]
            slots = [slot] * len(indices)
            step.edits.add(group=self._index, slots=slots, indices=indices, pages=pages)
            indices.clear()

    def free_behind(self, table: WindowTable, num_computed: int) -> None:
        """Caches the complete blocks, and gives back those that the next token does not read."""
        self._cache_blocks(table, num_computed)
        first, blocks = self._first_needed(num_computed), table.blocks
        while blocks and (index := next(iter(blocks))) < first:
            self._release(table, index)

    def free(self, table: WindowTable, num_computed: int) -> None:
        self._cache_blocks(table, num_computed)
        for index in list(table.blocks):
            self._release(table, index)

    def check_invariants(self, tables: list[WindowTable]) -> tuple[list[int], list[CachedPages]]:
        """Of all tables that are not freed. Gives its part of `BlockPool.check_invariants`."""
        ref_counts = Counter(block for table in tables for block in table.blocks.values())
        blocks = {*ref_counts, *self._cached.values()}
        for block in blocks:
            assert block.ref_count == ref_counts[block], "a block has the wrong reference count"
            assert block.cached_as or block.ref_count == 1, "an incomplete block is shared"
        for digest, block in self._cached.items():
            assert block.cached_as and block.cached_as[1] == digest, "a block has the wrong digest"
        pages = [page for block in blocks for page in block.pages]
        return pages, [block for block in blocks if not block.ref_count]

    def _first_needed(self, position: int) -> int:
        return max(position - self._look_back, 0) // self.page_size

    def _new_indices(self, table: WindowTable, end: int) -> range:
        return range(table.end, -(-end // self.page_size))

    def _cache_blocks(self, table: WindowTable, num_computed: int) -> None:
        """A token that is still in flight has no digest yet."""
        sequence, size = table.sequence, self.page_size
        end = min(num_computed, len(sequence.tokens)) // size
        for index in range(table.next_to_cache, end):
            if block := table.blocks.get(index):
                digest = sequence.prefix_digest((index + 1) * size)
                # Another sequence may have computed the same block, and this one stays private.
                if self._cached.setdefault(digest, block) is block:
                    block.cached_as = (self._cached, digest)
            table.next_to_cache = index + 1

    def _release(self, table: WindowTable, index: int) -> None:
        block = table.blocks.pop(index)
        block.ref_count -= 1
        if block.cached_as is None:
            self.pool.free(block.pages)
        elif not block.ref_count:
            self.pool.release(block)


class StateCache(WindowCache):
    """A recurrent layer looks back by one token, whose page holds the state after it.

    Once a step has ended exactly at the end of a page, that page is a snapshot.
    """

    def __init__(self, index: int, group: CacheGroup, pool: BlockPool) -> None:
        super().__init__(index, group, pool)
        self._look_back = 1

    def snapshot_positions(
        self, num_cached: int, num_shared: int, length: int, token_budget: int
    ) -> list[int]:
        """Where the chunks of a prefill must end. Each such end may cost a step.

        They are about a step apart. Others are where the prompt leaves a cached prefix, and the
        last two, since the next turn of a chat may render the prompt's last tokens otherwise.
        """
        size = self.page_size
        stride, last = -(-token_budget // size) * size, length // size * size
        positions = {*range(0, length, stride), num_shared // size * size, last - size, last}
        return sorted(each for each in positions if num_cached < each < length)

    def extend(self, table: WindowTable, slot: int, start: int, end: int, step: Step) -> None:
        if start % self.page_size and (indices := self._new_indices(table, end)):
            # The chunk leaves its page before that page's end.
            table.next_to_cache = indices.start
        super().extend(table, slot, start, end, step)

    def _new_indices(self, table: WindowTable, end: int) -> range:
        return super()._new_indices(table, end)[-1:]

    def _release(self, table: WindowTable, index: int) -> None:
        """Of an output only the last snapshot is likely to be of use."""
        block = table.blocks[index]
        super()._release(table, index)
        if block.cached_as and (index + 1) * self.page_size > table.sequence.prompt_length:
            if table.last_snapshot:
                self.pool.evict_first(table.last_snapshot)
            table.last_snapshot = block
