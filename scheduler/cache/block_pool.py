"""A pool of pages, and the order in which cached ones are evicted.

A page is what vLLM calls a block. Several cache groups may take their pages from one pool.
"""

from collections import OrderedDict
from collections.abc import Collection
from typing import Protocol


class CachedPages(Protocol):
    """An entry of a prefix cache."""

    pages: list[int]

    def evict(self, max_pages: int) -> list[int]:
        """Gives up about that many pages. With none left, it leaves its cache."""
        ...


class BlockPool:
    def __init__(self, num_pages: int) -> None:
        self.capacity = num_pages - 1
        # Free pages, and cached ones that nobody holds.
        self.num_available = self.capacity
        # A table's pages are a slice of this, and memory is read fastest in rising order.
        self._free = list(range(1, num_pages))
        # Oldest first.
        self.evictable: OrderedDict[CachedPages, None] = OrderedDict()

    def take(self, count: int) -> list[int]:
        """Enough must be available."""
        free = self._free
        while len(free) < count:
            entry = next(iter(self.evictable))
            free += entry.evict(count - len(free))
            if not entry.pages:
                del self.evictable[entry]
        start = len(free) - count
        pages = free[start:]
        del free[start:]
        self.num_available -= count
        return pages

    def free(self, pages: list[int]) -> None:
        self._free += pages
        self.num_available += len(pages)

    def hold(self, entry: CachedPages) -> None:
        """For an entry that nobody held."""
        self.evictable.pop(entry, None)
        self.num_available -= len(entry.pages)

    def release(self, entry: CachedPages) -> None:
        """For an entry that nobody holds any more."""
        self.evictable[entry] = None
        self.num_available += len(entry.pages)

    def evict_first(self, entry: CachedPages) -> None:
        if entry in self.evictable:
            self.evictable.move_to_end(entry, last=False)

    def check_invariants(self, taken: list[int], unheld: Collection[CachedPages]) -> None:
        """`taken` has the pages of all caches and tables, and `unheld` the entries with no user."""
        pages = sorted(self._free + taken)
        assert pages == list(range(1, self.capacity + 1)), "a page is lost or held twice"
        assert self.evictable.keys() == set(unheld), "the wrong entries are evictable"
        num_available = len(self._free) + sum(len(entry.pages) for entry in unheld)
        assert self.num_available == num_available, "the count of available pages is wrong"
