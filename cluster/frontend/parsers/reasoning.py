"""Separates a Qwen3 model's reasoning from its answer."""

import re
from enum import Enum, auto

from ..events import FinishReason
from .tags import split_at

OPENER = "<think>"
CLOSER = "</think>"
# What the model writes between the closer and its answer.
GAP = "\n\n"
_ASSISTANT_TURN = "<|im_start|>assistant"
_CALL_START = r"\s*(\{|<function=)"


class ReasoningState(Enum):
    POSSIBLE = auto()
    OPEN = auto()
    OVER = auto()


def reasoning_state_after(prompt: str, continued: str = "") -> ReasoningState:
    """Where the prompt leaves the model: templates may open the reasoning, or close it empty.

    `continued` is the text of the last message, if the reply goes on with it.
    """
    _, found, turn = prompt.rpartition(_ASSISTANT_TURN)
    turn = turn.strip()
    if not found or "<|im_end|>" in turn:
        # The reply's own turn cannot be told from the user's text, so trust only the very end.
        turn = continued.strip() or next((t for t in (OPENER, CLOSER) if turn.endswith(t)), "")
    if not turn:
        return ReasoningState.POSSIBLE
    # Qwen3's template puts empty reasoning before a message that it finds no closer in.
    is_open = turn.rpartition(CLOSER)[2].lstrip().startswith(OPENER)
    return ReasoningState.OPEN if is_open else ReasoningState.OVER


class ReasoningParser:
    """Gives the same result however the text is cut into pieces."""

    def __init__(self, state: ReasoningState, call_opener: str | None = None) -> None:
        """`call_opener` is the tag that starts a tool call, if the model may make one."""
        self._state = state
        self._call_opener = call_opener
        self._held = ""
        # Line feeds that belong to the tag just passed, and are still to be dropped.
        self._padding = 0
        self.has_opened = state is ReasoningState.OPEN

    @property
    def is_over(self) -> bool:
        return self._state is ReasoningState.OVER

    def feed(self, text: str, ending: FinishReason | None) -> tuple[str, str]:
        """The new parts of the reasoning and of the answer. The last text has a finish reason."""
        text, self._held = self._held + text, ""
        reasoning = ""
        if self._state is ReasoningState.POSSIBLE:
            text = self._open(text, ending is not None)
        if self._state is ReasoningState.OPEN:
            reasoning, text = self._reason(self._unpad(text), ending)
        return reasoning, self._unpad(text)

    def _open(self, text: str, final: bool) -> str:
        start = text.lstrip()
        if start.startswith(OPENER):
            self._state, self._padding, self.has_opened = ReasoningState.OPEN, 1, True
            return start.removeprefix(OPENER)
        if OPENER.startswith(start) and not final:
            self._held = text
            return ""
        self._state = ReasoningState.OVER
        return text

    def _reason(self, text: str, ending: FinishReason | None) -> tuple[str, str]:
        reasoning, rest, closed = split_at(text, CLOSER, ending is not None)
        if closed:
            self._state, self._padding = ReasoningState.OVER, len(GAP)
            return reasoning, rest.partition(CLOSER)[2]
        # A model may forget the closer. Only the end tells whether a call was made or considered.
        if opener := self._call_opener:
            if ending is None:
                reasoning = split_at(reasoning, opener, False)[0]
            elif ending == "stop" and (call := re.search(re.escape(opener) + _CALL_START, text)):
                return text[: call.start()].rstrip(), text[call.start() :]
        self._held = text[len(reasoning) :]
        return reasoning, ""

    def _unpad(self, text: str) -> str:
        while self._padding and text:
            if text[0] == "\n":
                text, self._padding = text[1:], self._padding - 1
            else:
                self._padding = 0
        return text
