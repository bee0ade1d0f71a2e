"""Where a request's stop strings apply, and finding them in text that arrives in pieces."""

import re
from collections.abc import Collection, Mapping

from ..request import SamplingParams
from ..tokenizer.control_tokens import MARKERS, STOP_SURROGATES

_WITHOUT_SURROGATES = dict.fromkeys(map(ord, STOP_SURROGATES + MARKERS))


class StopRules:
    """What the choices of one request share.

    A stop string that names a skipped special token or one of `tags` is looked for in all that the
    model writes. With a parser, any other is looked for in the content alone, so that it cuts
    neither reasoning nor a tool call.

    A skipped token has no text in which to find a stop string, so it is written as a surrogate.
    That of a token in `markers` is its marker.
    """

    def __init__(
        self,
        params: SamplingParams,
        skipped: Mapping[int, str],
        tags: Collection[str],
        markers: Mapping[int, str],
        is_json: bool,
    ) -> None:
        self._keeps_stop = params.include_stop_str_in_output
        stops = [stop for stop in params.stop if stop]
        joined = "\0".join(stops)
        named = [token for token, text in skipped.items() if text in joined] if stops else []
        self.surrogates = dict(zip(named, STOP_SURROGATES, strict=False)) | dict(markers)
        by_text = {skipped[t]: self.surrogates[t] for t in named if t in self.surrogates}
        # From each form in which a stop string may appear, to the string as it was given.
        self._in_output: dict[str, str] = {}
        self._in_content: dict[str, str] = {}
        for stop in stops:
            spelled = _substituted(stop, by_text)
            if spelled != stop or any(tag in stop for tag in tags):
                self._in_output |= {spelled: stop} if is_json else {stop: stop, spelled: stop}
            elif not is_json:
                (self._in_content if tags else self._in_output)[stop] = stop

    def in_output(self) -> "StopStrings | None":
        return StopStrings(self._in_output, self._keeps_stop) if self._in_output else None

    def in_content(self) -> "StopStrings | None":
        return StopStrings(self._in_content, self._keeps_stop) if self._in_content else None

    def visible(self, text: str) -> str:
        return text.translate(_WITHOUT_SURROGATES) if self.surrogates else text


def _substituted(text: str, substitutes: Mapping[str, str]) -> str:
    if not substitutes:
        return text
    pattern = "|".join(map(re.escape, sorted(substitutes, key=len, reverse=True)))
    return re.sub(pattern, lambda match: substitutes[match[0]], text)


class StopStrings:
    """Holds back text that may be the start of a stop string, until it is or it is not."""

    __slots__ = ("_initials", "_keeps_stop", "_longest", "_stops", "found", "held")

    def __init__(self, stops: Mapping[str, str], keeps_stop: bool) -> None:
        """`stops` maps each text to look for to the name under which it is `found`."""
        self._stops = stops
        self._keeps_stop = keeps_stop
        self._initials = {stop[0] for stop in stops}
        self._longest = max(map(len, stops))
        # Once a stop string is found, this is the text that was cut off.
        self.held = ""
        self.found: str | None = None

    def add(self, text: str, may_stop: bool, final: bool = False) -> str:
        """The text that is now safe to show."""
        window = self.held + text
        if self._initials.isdisjoint(window):
            return window
        cut = self._match(window) if may_stop else None
        if cut is None:
            cut = len(window) if final else self._open_start(window)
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
        end, start, stop = min(matches)
        self.found = self._stops[stop]
        return end if self._keeps_stop else start

    def _open_start(self, window: str) -> int:
        for start in range(max(len(window) - self._longest + 1, 0), len(window)):
            if window[start] in self._initials:
                tail = window[start:]
                if any(stop.startswith(tail) for stop in self._stops):
                    return start
        return len(window)
