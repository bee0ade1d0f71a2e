"""Makes an assistant's message of a model's text. A whole reply is a stream that was kept."""

from typing import Any

from .reasoning import ReasoningParser
from .tool_parsers import Call, ToolParser


class MessageParser:
    def __init__(self, reasoning: ReasoningParser | None, tools: ToolParser | None) -> None:
        self._reasoning = reasoning
        self._tools = tools
        self._thought: list[str] = []
        self._content: list[str] = []
        self._calls: list[Call] = tools.calls if tools else []
        # For each call that was announced, how many pieces of its arguments were sent.
        self._sent: list[int] = []

    def feed(self, text: str, final: bool = False) -> dict[str, Any]:
        """The delta of a stream's chunk, which is empty while text is held back."""
        delta: dict[str, Any] = {}
        if self._reasoning:
            thought, text = self._reasoning.feed(text, final)
            if thought:
                self._thought.append(thought)
                delta = _reasoning_fields(thought)
        if self._tools:
            text = self._tools.feed(text, final)
            if calls := self._call_deltas():
                delta["tool_calls"] = calls
        if text:
            self._content.append(text)
            delta["content"] = text
        return delta

    def finish_reason(self, reason: str) -> str:
        return "tool_calls" if reason == "stop" and self._calls else reason

    def message(self) -> dict[str, Any]:
        """All that was fed."""
        content = "".join(self._content)
        if not content and (self._calls or self._thought):
            content = None
        message: dict[str, Any] = {"role": "assistant", "content": content}
        if self._thought:
            message |= _reasoning_fields("".join(self._thought))
        if self._calls:
            message["tool_calls"] = [_whole_call(call) for call in self._calls]
        return message

    def _call_deltas(self) -> list[dict[str, Any]]:
        deltas = []
        # Only the last call that was announced can have grown.
        for index in range(max(len(self._sent) - 1, 0), len(self._calls)):
            call = self._calls[index]
            if index == len(self._sent):
                deltas.append({"index": index} | _whole_call(call))
                self._sent.append(len(call.arguments))
            elif pieces := call.arguments[self._sent[index] :]:
                deltas.append({"index": index, "function": {"arguments": "".join(pieces)}})
                self._sent[index] = len(call.arguments)
        return deltas


def _reasoning_fields(thought: str) -> dict[str, Any]:
    # vLLM has renamed the field, and clients read one name or the other.
    return {"reasoning": thought, "reasoning_content": thought}


def _whole_call(call: Call) -> dict[str, Any]:
    function = {"name": call.name, "arguments": "".join(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}
