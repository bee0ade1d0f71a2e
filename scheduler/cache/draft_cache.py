"""Which of a replica's pages the draft model has KV in, so that it shares cached prefixes too.

Only a draft depends on this, and no answer does. So a page is known by its own tokens and its
place, and not by all the tokens before it.
"""

from array import array


class DraftCache:
    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        # By page. None for one that is partly written.
        self._hashes: dict[int, int | None] = {}

    def num_cached(self, tokens: "array[int]", pages: list[int]) -> int:
        """The leading tokens that it need not compute. The last token is never among them."""
        whole = (len(tokens) - 1) // self._page_size
        misses = (i for i in range(whole) if self._hashes.get(pages[i]) != self._hash(tokens, i))
        return next(misses, whole) * self._page_size

    def record(self, tokens: "array[int]", pages: list[int], start: int, end: int) -> None:
        """The draft model computes the tokens from `start` up to `end`."""
        size = self._page_size
        for index in range(start // size, -(-end // size)):
            is_whole = (index + 1) * size <= end
            self._hashes[pages[index]] = self._hash(tokens, index) if is_whole else None

    def _hash(self, tokens: "array[int]", index: int) -> int:
        return hash((index, *tokens[index * self._page_size : (index + 1) * self._page_size]))
