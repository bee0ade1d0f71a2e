"""Separates a Qwen3 model's thinking from its answer."""

from enum import Enum, auto

from .markers import split_at

OPENER = "<think>"
CLOSER = "</think>"
# What the model writes between the closer and its answer.
GAP = "\n\n"
_ASSISTANT_TURN = "<|im_start|>assistant"


class Thinking(Enum):
    POSSIBLE = auto()
    OPEN = auto()
    OVER = auto()


def thinking_after(prompt: str) -> Thinking:
    """Where the prompt leaves the model: templates may open the thought, or close an empty one."""
    _, found, turn = prompt.rpartition(_ASSISTANT_TURN)
    turn = turn.strip()
    if not found or "<|im_end|>" in turn:
        # The reply's own turn cannot be told from the user's text, so trust only the very end.
        turn = next((tag for tag in (OPENER, CLOSER) if turn.endswith(tag)), "")
    if not turn:
        return Thinking.POSSIBLE
    return Thinking.OPEN if turn.startswith(OPENER) and CLOSER not in turn else Thinking.OVER


class ReasoningParser:
    """Gives the same result however the text is cut into pieces."""

    def __init__(self, state: Thinking) -> None:
        self._state = state
        self._held = ""
        # Line feeds that belong to the marker just passed, and are still to be dropped.
        self._padding = 0

    def feed(self, text: str, final: bool) -> tuple[str, str]:
        """The new part of the thought, and the new part of the answer."""
        text, self._held = self._held + text, ""
        thought = ""
        if self._state is Thinking.POSSIBLE:
            text = self._open(text, final)
        if self._state is Thinking.OPEN:
            thought, text = self._think(self._unpad(text), final)
        return thought, self._unpad(text)

    def _open(self, text: str, final: bool) -> str:
        start = text.lstrip()
        if start.startswith(OPENER):
            self._state, self._padding = Thinking.OPEN, 1
            return start.removeprefix(OPENER)
        if OPENER.startswith(start) and not final:
            self._held = text
            return ""
        self._state = Thinking.OVER
        return text

    def _think(self, text: str, final: bool) -> tuple[str, str]:
        thought, rest, closed = split_at(text, CLOSER, final)
        if not closed:
            self._held = rest
            return thought, ""
        self._state, self._padding = Thinking.OVER, len(GAP)
        return thought, rest.partition(CLOSER)[2]

    def _unpad(self, text: str) -> str:
        while self._padding and text:
            if text[0] == "\n":
                text, self._padding = text[1:], self._padding - 1
            else:
                self._padding = 0
        return text
