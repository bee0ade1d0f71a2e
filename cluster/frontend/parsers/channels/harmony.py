"""Reads a reply in Harmony, the format of gpt-oss: messages, each with a header and a body.

<|channel|>analysis<|message|>REASONING<|end|>
<|start|>assistant<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{…}<|call|>
"""

import re
from enum import Enum, auto

from ...events import FinishReason
from ...request import ToolChoice
from ..reasoning import ReasoningState
from .parser import ChannelParser, markers_of

START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL, RETURN = TAGS = (
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|call|>",
    "<|return|>",
)
NAMESPACE = "functions."

_, _CHANNEL, _CONSTRAIN, _MESSAGE, *_ = markers_of(TAGS)
_CHANNEL_NAME = re.compile(rf"{_CHANNEL}\s*(\w+)")
_RECIPIENT = re.compile(rf"\bto=([^\s{_CHANNEL}{_CONSTRAIN}{{]+)")
_FIELDS = re.compile(
    rf"(\s*(assistant\b|json\b|{_RECIPIENT.pattern}|[{_CHANNEL}{_CONSTRAIN}]\s*\w*\b(?!=)))*\s*"
)
_WITHOUT_MARKERS = dict.fromkeys(map(ord, _CHANNEL + _CONSTRAIN))


def state_after(prompt: str) -> ReasoningState:
    """POSSIBLE if the prompt ends in a header, or else whether it ends in the analysis channel."""
    header, is_in_body, body = prompt.rpartition(START)[2].partition(MESSAGE)
    if not is_in_body or any(tag in body for tag in (END, CALL, RETURN)):
        return ReasoningState.POSSIBLE
    return ReasoningState.OPEN if f"{CHANNEL}analysis" in header else ReasoningState.OVER


class _Place(Enum):
    HEADER = auto()
    TEXT = auto()
    BEFORE_ARGUMENTS = auto()
    ARGUMENTS = auto()


class HarmonyParser(ChannelParser):
    """A message to a function is a call, on whichever channel it is.

    The analysis channel is reasoning. So is a message to a tool that the request does not offer,
    such as the browser that the model was trained with. Any other message is content.
    """

    def __init__(self, state: ReasoningState, choice: ToolChoice | None) -> None:
        super().__init__(state, choice)
        self._place = _Place.HEADER if state is ReasoningState.POSSIBLE else _Place.TEXT
        self._header: list[str] = []

    def _on_marker(self, marker: str) -> None:
        if marker == _MESSAGE:
            if self._place is _Place.HEADER:
                self._begin_body()
        elif marker in (_CHANNEL, _CONSTRAIN):
            if marker == _CHANNEL and self._place is not _Place.HEADER:
                # The model has left out the end of a message and the start of the next.
                self._on_end("stop")
            if self._place is _Place.HEADER:
                self._header.append(marker)
        else:
            self._on_end("stop")

    def _on_text(self, text: str) -> None:
        if self._place is _Place.BEFORE_ARGUMENTS and (text := text.lstrip()):
            self._place = _Place.ARGUMENTS
        if self._place is _Place.HEADER:
            self._header.append(text)
        elif self._place is _Place.TEXT:
            self._add_text(text)
        else:
            self._add_arguments(text)

    def _on_end(self, ending: FinishReason) -> None:
        """Of a message."""
        if self._place is _Place.HEADER:
            self._read_header_as_message(ending)
        if self._place is _Place.BEFORE_ARGUMENTS and ending == "stop":
            self._add_arguments("{}")
        self._place, self._header = _Place.HEADER, []
        self._begin_section()

    def _read_header_as_message(self, ending: FinishReason) -> None:
        """Without <|message|>, the body is what follows the fields of the header."""
        header = "".join(self._header)
        fields = _FIELDS.match(header)
        assert fields is not None
        body = header[fields.end() :].translate(_WITHOUT_MARKERS)
        # A header that is cut off may end in a part of a field.
        if ending == "stop" or not any(
            each.startswith(body) for each in ("assistant", "to=", "json")
        ):
            self._header = [fields[0]]
            self._begin_body()
            self._on_text(body)

    def _begin_body(self) -> None:
        header = "".join(self._header)
        channel = match[1] if (match := _CHANNEL_NAME.search(header)) else ""
        recipient = match[1] if (match := _RECIPIENT.search(header)) else ""
        if name := self._function(recipient):
            self._place = _Place.BEFORE_ARGUMENTS
            self._begin_call(name)
        else:
            self._place = _Place.TEXT
            self._begin_section(channel == "analysis" or (bool(recipient) and channel != "final"))

    def _function(self, recipient: str) -> str:
        """The model may leave out the namespace before a tool of the request."""
        if self._choice and recipient.startswith(NAMESPACE):
            return recipient.removeprefix(NAMESPACE)
        is_tool = self._choice and any(tool.name == recipient for tool in self._choice.tools)
        return recipient if is_tool else ""
