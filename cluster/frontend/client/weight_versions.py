"""Which version of the weights sampled which tokens of a sequence."""

from itertools import pairwise

from ..events import WeightSpan


class WeightVersions:
    __slots__ = ("_starts",)

    def __init__(self) -> None:
        self._starts: list[tuple[str, int]] = []

    def begin(self, version: str, position: int) -> None:
        """The output's tokens from `position` on are of `version`."""
        self._starts.append((version, position))

    def spans(self, length: int) -> list[WeightSpan]:
        """Over the first `length` tokens of the output."""
        pairs = pairwise([*self._starts, ("", length)])
        spans = (
            WeightSpan(version, start, min(end, length)) for (version, start), (_, end) in pairs
        )
        return [span for span in spans if span.start < span.end]
