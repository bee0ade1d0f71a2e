"""How often a sequence's drafts have been right lately.

Each draft is compared with the text that followed, whether or not a step verified it. So a sequence
whose drafts fail costs the devices nothing until they are right again.
"""

from array import array

_FIRST_RATE = 0.35
# The weight of the latest token in the moving average.
_WEIGHT = 0.125


class Acceptance:
    __slots__ = ("_draft", "_start", "rate")

    def __init__(self) -> None:
        # The chance that a draft token is right, if those before it were.
        self.rate = _FIRST_RATE
        self._draft: list[int] = []
        self._start = 0

    def update(self, tokens: "array[int]", draft: list[int]) -> None:
        """Scores the last draft by the sequence's `tokens`, and keeps the one that follows them."""
        for drafted, drawn in zip(self._draft, tokens[self._start :], strict=False):
            self.rate += _WEIGHT * ((drafted == drawn) - self.rate)
            if drafted != drawn:
                break
        self._draft, self._start = draft, len(tokens)
