"""Turning tokens into text as they come, up to a stop string."""

from codecs import utf_8_decode
from collections.abc import Callable, Iterable


class Detokenizer:
    """Gives each character once all its bytes are here, however tokens split it.

    It works on the tokens' bytes, so the text and the `bytes` of logprobs cannot disagree.
    """

    __slots__ = ("_bytes_of", "_hidden", "pending")

    def __init__(self, bytes_of: Callable[[int], bytes], hidden: frozenset[int]) -> None:
        self._bytes_of = bytes_of
        self._hidden = hidden
        # The start of a character whose end has not come.
        self.pending = b""

    def add(self, token: int) -> str:
        if token in self._hidden:
            return ""
        data = self.pending + self._bytes_of(token)
        text, used = utf_8_decode(data, "replace", False)
        self.pending = data[used:]
        return text

    def flush(self) -> str:
        pending, self.pending = self.pending, b""
        return pending.decode(errors="replace")

    def lay_out(self, tokens: Iterable[int], start: int) -> tuple[str, list[int]]:
        """The tokens' text, and the offset of each token in it, counted from `start`."""
        parts, offsets = [], []
        for token in tokens:
            offsets.append(start)
            parts.append(text := self.add(token))
            start += len(text)
        return "".join(parts), offsets


class StopStrings:
    """Holds back text that may be the start of a stop string, until it is or it is not."""

    __slots__ = ("_initials", "_keeps_stop", "_longest", "_stops", "found", "held")

    def __init__(self, stops: list[str], keeps_stop: bool) -> None:
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._initials = {stop[0] for stop in stops}
        self._longest = max(map(len, stops))
        # Once a stop string is found, this is the text that was cut off.
        self.held = ""
        self.found: str | None = None

    def add(self, text: str, may_stop: bool) -> str:
        """The text that is now safe to show."""
        window = self.held + text
        if self._initials.isdisjoint(window):
            return window
        cut = self._match(window) if may_stop else None
        if cut is None:
            cut = self._open_start(window)
        self.held = window[cut:]
        return window[:cut]

    def _match(self, window: str) -> int | None:
        """Where to cut for the stop string that ends first, as if characters came one by one."""
        seen = len(self.held)
        matches = [
            (start + len(stop), start, stop)
            for stop in self._stops
            if (start := window.find(stop, max(seen - len(stop) + 1, 0))) >= 0
        ]
        if not matches:
            return None
        end, start, self.found = min(matches)
        return end if self._keeps_stop else start

    def _open_start(self, window: str) -> int:
        for start in range(max(len(window) - self._longest + 1, 0), len(window)):
            if window[start] in self._initials:
                tail = window[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(window)
