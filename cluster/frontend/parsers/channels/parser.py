"""What the parsers of all channel formats share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from ...events import Delta, FinishReason, ReasoningDelta, TextDelta, ToolCallDelta, ToolCallStart
from ...request import ToolChoice
from ...tokenizer.control_tokens import MARKERS
from ..reasoning import ReasoningState
from ..tool_calls import new_call_id

_SURROGATE = re.compile(r"([\ud800-\udfff])")


def markers_of(tags: Sequence[str]) -> str:
    """The character that stands for each of a format's special tokens in a parser's input."""
    return MARKERS[: len(tags)]


class ChannelParser(ABC):
    """Gives the same result however the text is cut into pieces.

    Each of the format's special tokens comes as one marker. So a model that spells one out in
    ordinary tokens, as when it quotes a web page, neither ends its reply nor makes a call.
    """

    def __init__(self, state: ReasoningState, choice: ToolChoice | None) -> None:
        # Whether the next text is reasoning, and whether there has been any.
        self.may_reason = self.has_reasoned = state is ReasoningState.OPEN
        self._choice = choice
        self._deltas: list[Delta] = []
        self._num_calls = 0
        # The kinds of text that the reply has so far, and those that the current section has.
        self._in_reply: set[type] = set()
        self._in_section: set[type] = set()

    def feed(self, text: str, ending: FinishReason | None = None) -> list[Delta]:
        """What is certain by now. `ending` comes with the last text."""
        for index, piece in enumerate(_SURROGATE.split(text)):
            if index % 2 and piece in MARKERS:
                self._on_marker(piece)
            elif piece and not index % 2:
                self._on_text(piece)
        if ending:
            self._on_end(ending)
        deltas, self._deltas = self._deltas, []
        return deltas

    @abstractmethod
    def _on_marker(self, marker: str) -> None: ...

    @abstractmethod
    def _on_text(self, text: str) -> None: ...

    @abstractmethod
    def _on_end(self, ending: FinishReason) -> None: ...

    def _begin_section(self, is_reasoning: bool = False) -> None:
        self.may_reason = is_reasoning
        self.has_reasoned |= is_reasoning
        self._in_section.clear()

    def _add_text(self, text: str) -> None:
        """Reasoning or content, as the section is. A line feed joins the sections of one kind."""
        kind = ReasoningDelta if self.may_reason else TextDelta
        if text:
            is_next_section = kind in self._in_reply and kind not in self._in_section
            self._deltas.append(kind("\n" * is_next_section + text))
            self._in_reply.add(kind)
            self._in_section.add(kind)

    def _begin_call(self, name: str) -> None:
        self._num_calls += 1
        self._add_to_call(ToolCallStart(self._num_calls - 1, new_call_id(), name))

    def _add_arguments(self, text: str) -> None:
        if text:
            self._add_to_call(ToolCallDelta(self._num_calls - 1, text))

    def _add_to_call(self, delta: ToolCallStart | ToolCallDelta) -> None:
        if delta.index == 0 or (self._choice and self._choice.parallel):
            self._deltas.append(delta)
