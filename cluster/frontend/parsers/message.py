"""Splitting an assistant's text into reasoning, content and tool calls."""

from ..events import Delta, FinishReason, ReasoningDelta, TextDelta
from .reasoning import ReasoningParser
from .tool_calls import ToolParser


class MessageParser:
    def __init__(self, reasoning: ReasoningParser | None, tools: ToolParser | None) -> None:
        self._reasoning = reasoning
        self._tools = tools

    @property
    def may_reason(self) -> bool:
        """Whether the next text may be reasoning."""
        return self._reasoning is not None and not self._reasoning.is_over

    @property
    def has_reasoned(self) -> bool:
        return self._reasoning is not None and self._reasoning.has_opened

    def feed(self, text: str, ending: FinishReason | None = None) -> list[Delta]:
        """What is certain by now. `ending` comes with the last text."""
        deltas: list[Delta] = []
        if self._reasoning:
            reasoning, text = self._reasoning.feed(text, ending)
            if reasoning:
                deltas.append(ReasoningDelta(reasoning))
        if self._tools:
            return deltas + self._tools.feed(text, ending)
        return [*deltas, TextDelta(text)] if text else deltas
