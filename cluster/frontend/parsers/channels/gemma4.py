"""Reads a reply of Gemma 4.

<|channel>thought
REASONING<channel|>CONTENT<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:3}<tool_call|>
"""

import re

from ...events import FinishReason, TextDelta
from ...request import ToolChoice
from ..reasoning import ReasoningState
from .gemma4_arguments import ArgumentScanner
from .parser import ChannelParser, markers_of

CHANNEL_OPENER, CHANNEL_CLOSER, CALL_OPENER, CALL_CLOSER, QUOTE, RESPONSE_OPENER = TAGS = (
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    '<|"|>',
    "<|tool_response>",
)
CHANNEL_NAME = "thought\n"
CALL_PREFIX = "call:"

_CHANNEL_OPENER, _, _CALL_OPENER, _, _QUOTE, _ = markers_of(TAGS)
_NAME = re.compile(rf"\s*(?:{CALL_PREFIX})?+\s*([\w.:/-]{{1,256}})\s*")
_TURN_ENDS = ("<|turn>model\n", "<turn|>\n", "<tool_response|>")


def state_after(prompt: str) -> ReasoningState:
    """A template may open the reasoning, or close it empty. A tool's result may precede more."""
    if prompt.rfind(CHANNEL_OPENER) > prompt.rfind(CHANNEL_CLOSER):
        return ReasoningState.OPEN
    return ReasoningState.POSSIBLE if prompt.endswith(_TURN_ENDS) else ReasoningState.OVER


class Gemma4Parser(ChannelParser):
    """Text that opens like a call is content if it has no name, or the request has no tools."""

    def __init__(self, state: ReasoningState, choice: ToolChoice | None) -> None:
        super().__init__(state, choice)
        self._state = self._in_text
        # The start of the channel's or the call's name, or whitespace that may precede a marker.
        self._held = ""
        self._scanner = ArgumentScanner()

    def _on_marker(self, marker: str) -> None:
        if marker == _QUOTE:
            if self._state == self._in_arguments:
                self._add_arguments(self._scanner.feed_quote())
            return
        self._end_section("stop")
        self._begin_section(is_reasoning=marker == _CHANNEL_OPENER)
        self._state = self._in_channel_name if self.may_reason else self._in_text
        if marker == _CALL_OPENER and self._choice:
            self._state = self._in_call_name

    def _on_text(self, text: str) -> None:
        self._state(text)

    def _on_end(self, ending: FinishReason) -> None:
        if self._state == self._in_text:
            self._add_text(self._held if self._in_section or not self._follows_text else "")
        self._end_section(ending)

    def _end_section(self, ending: FinishReason) -> None:
        held, self._held = self._held, ""
        if self._state == self._in_arguments and ending == "stop":
            self._add_arguments(self._scanner.finish())
        elif self._state == self._in_call_name:
            name = _NAME.fullmatch(held)
            if name and ending == "stop":
                self._begin_call(name[1])
                self._add_arguments("{}")
            elif not name and held != CALL_PREFIX:
                self._add_text(held.strip())

    @property
    def _follows_text(self) -> bool:
        """Whether whitespace at the start of this section only sets it apart from another."""
        return self.may_reason or bool(self._num_calls) or TextDelta in self._in_reply

    def _in_text(self, text: str) -> None:
        text = self._held + text
        if self._follows_text and not self._in_section:
            text = text.lstrip()
        self._add_text(shown := text.rstrip())
        self._held = text[len(shown) :]

    def _in_channel_name(self, text: str) -> None:
        self._held += text
        if not CHANNEL_NAME.startswith(self._held):
            text, self._held, self._state = self._held, "", self._in_text
            self._state(text.removeprefix(CHANNEL_NAME))

    def _in_call_name(self, text: str) -> None:
        start, brace, rest = text.partition("{")
        self._held += start
        if not brace:
            return
        start, self._held = self._held, ""
        if name := _NAME.fullmatch(start):
            self._begin_call(name[1])
            self._state, self._scanner = self._in_arguments, ArgumentScanner()
            self._state(brace + rest)
        else:
            self._state = self._in_text
            self._state(start + brace + rest)

    def _in_arguments(self, text: str) -> None:
        self._add_arguments(self._scanner.feed(text))
