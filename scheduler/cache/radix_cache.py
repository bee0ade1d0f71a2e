"""The block tables of the layers that attend to the whole context, with their prefix cache.

The cache is a radix tree whose nodes each hold consecutive full pages with their key
(`Sequence.cache_key`), so finding, sharing and evicting a prefix cost a few operations a node, and
none a page. No node is released later than its parent, so the pool always evicts a leaf.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

from ..requests.sequence import TOKEN_BYTES
from .block_pool import BlockPool, CachedPages


class RadixNode:
    __slots__ = ("children", "edge", "end", "key", "pages", "parent", "ref_count")

    def __init__(
        self, parent: "RadixNode | None", edge: bytes, key: bytes, pages: list[int]
    ) -> None:
        # The root is its own parent.
        self.parent: RadixNode = parent or self
        # Its name among its siblings: the key of its first page, and under the root the salt too.
        self.edge = edge
        self.key = key
        self.pages = pages
        # The number of pages from the root to its end.
        self.end: int = len(pages) + (parent.end if parent else 0)
        self.children: dict[bytes, RadixNode] = {}
        # The block tables that hold it, or a node below it.
        self.ref_count = 0

    def evict(self, max_pages: int) -> list[int]:
        keep = max(len(self.pages) - max_pages, 0)
        evicted = self.pages[keep:]
        self.key = self.key[: len(self.key) // len(self.pages) * keep]
        self.end -= len(evicted)
        del self.pages[keep:]
        if not keep:
            del self.parent.children[self.edge]
        return evicted


@dataclass(slots=True)
class RadixTable:
    """A sequence's pages. The first `node.end` of them are the tree's, the rest its own."""

    salt: bytes
    pages: list[int]
    node: RadixNode


# The last node that a key reaches, and how many of the key's pages the tree has.
RadixMatch = tuple[RadixNode, int]


class RadixCache:
    def __init__(self, pool: BlockPool, page_size: int) -> None:
        self._pool = pool
        self._page_bytes = page_size * TOKEN_BYTES
        self._root = RadixNode(None, b"", b"", [])

    def has_first_page(self, salt: bytes, key: bytes) -> bool:
        return salt + key[: self._page_bytes] in self._root.children

    def match(self, salt: bytes, key: bytes, max_pages: int) -> RadixMatch:
        """The longest cached prefix of `key`, of at most `max_pages`."""
        return self._descend(self._root, salt, key, max_pages)

    def cost(self, match: RadixMatch, total: int) -> int:
        """By how much a table of `total` pages would lower the pool's `num_available`."""
        node, found = match
        held = found
        while not node.ref_count and node is not self._root:
            node = node.parent
            held = node.end
        return total - held

    def allocate(self, salt: bytes, match: RadixMatch, total: int) -> RadixTable:
        """A table of `total` pages that starts with the matched ones."""
        node = self._split(*match)
        path = self._acquire(node, self._root)
        pages: list[int] = []
        for held in reversed(path):
            pages += held.pages
        pages += self._pool.take(total - node.end)
        return RadixTable(salt, pages, node)

    def grow(self, tables: Collection[list[int]]) -> list[int]:
        """Appends a page to each `RadixTable.pages`, and returns them. Enough must be available."""
        pages = self._pool.take(len(tables))
        # A loop that runs in C.
        any(map(list.append, tables, pages))
        return pages

    def cache_pages(self, table: RadixTable, key: bytes, count: int) -> None:
        """Lets others share the table's first `count` pages, which scheduled steps fill."""
        node, width = table.node, self._page_bytes
        start = node.end
        if count <= start:
            return
        tail, pages = key[start * width : count * width], table.pages[start:count]
        if node.ref_count == 1 and not node.children:
            node.key += tail
            node.pages += pages
            node.end = count
            return
        edge = tail[:width] if start else table.salt + tail[:width]
        # Another sequence may have computed the same pages. A worker's block table cannot be
        # rewritten, so these then stay private until `free` sorts them out.
        if edge not in node.children:
            table.node = node.children[edge] = RadixNode(node, edge, tail, pages)
            table.node.ref_count = 1

    def free(self, table: RadixTable, key: bytes, count: int) -> None:
        """Gives a table's pages back, and leaves the first `count` of them in the cache."""
        spare: list[int] = []
        node, found = self._descend(table.node, table.salt, key, count)
        if node is not table.node:
            spare = table.pages[table.node.end : found]
            node = self._split(node, found)
            self._acquire(node, table.node)
            table.node = node
        self.cache_pages(table, key, count)
        node = table.node
        spare += table.pages[node.end :]
        self._pool.free(spare)
        while node is not self._root:
            node.ref_count -= 1
            if not node.ref_count:
                self._pool.release(node)
            node = node.parent

    def check_invariants(self, tables: list[RadixTable]) -> tuple[list[int], list[CachedPages]]:
        """Of all tables that are not freed. Gives its part of `BlockPool.check_invariants`."""
        nodes = list(self._root.children.values())
        for node in nodes:
            nodes += node.children.values()
            assert node.parent.children.get(node.edge) is node, "a node is not its parent's child"
            assert node.end == node.parent.end + len(node.pages), "a node has the wrong end"
            assert len(node.key) == len(node.pages) * self._page_bytes, "a key has the wrong length"
            assert node.edge.endswith(node.key[: self._page_bytes]), "a node has the wrong edge"

        pages = [page for node in nodes for page in node.pages]
        ref_counts: Counter[RadixNode] = Counter()
        for table in tables:
            node = table.node
            pages += table.pages[node.end :]
            while node is not self._root:
                shared = table.pages[node.parent.end : node.end]
                assert shared == node.pages, "a table differs from its prefix in the tree"
                ref_counts[node] += 1
                node = node.parent
        for node in [self._root, *nodes]:
            assert node.ref_count == ref_counts[node], "a node has the wrong reference count"

        ranks = {entry: rank for rank, entry in enumerate(self._pool.evictable)}
        for node in filter(ranks.__contains__, nodes):
            last = len(ranks)
            assert ranks[node] < ranks.get(node.parent, last), "a parent would be evicted first"
        return pages, [node for node in nodes if not node.ref_count]

    def _descend(self, node: RadixNode, salt: bytes, key: bytes, max_pages: int) -> RadixMatch:
        width = self._page_bytes
        while node.end < max_pages:
            offset = node.end * width
            page = key[offset : offset + width]
            child = node.children.get(page if offset else salt + page)
            if child is None:
                break
            if child.end > max_pages or not key.startswith(child.key, offset):
                common = self._common_pages(child, key, offset, max_pages - node.end)
                return child, node.end + common
            node = child
        return node, node.end

    def _common_pages(self, node: RadixNode, key: bytes, offset: int, max_pages: int) -> int:
        def differs(page: int) -> bool:
            return not key.startswith(node.key[: (page + 1) * self._page_bytes], offset)

        return bisect_left(range(min(max_pages, len(node.pages))), True, key=differs)

    def _split(self, node: RadixNode, end: int) -> RadixNode:
        """The node that ends at `end`, cut off the front of `node` if need be. Acquire it next."""
        if end == node.end:
            return node
        count = end - node.parent.end
        cut = count * self._page_bytes
        front = RadixNode(node.parent, node.edge, node.key[:cut], node.pages[:count])
        front.ref_count = node.ref_count
        front.parent.children[front.edge] = front
        node.parent, node.key, node.pages = front, node.key[cut:], node.pages[count:]
        node.edge = node.key[: self._page_bytes]
        front.children[node.edge] = node
        return front

    def _acquire(self, node: RadixNode, above: RadixNode) -> list[RadixNode]:
        """Holds `node` and its ancestors below `above`, and lists them from the bottom up."""
        path = []
        while node is not above:
            if not node.ref_count:
                self._pool.hold(node)
            node.ref_count += 1
            path.append(node)
            node = node.parent
        return path
