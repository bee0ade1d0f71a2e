"""Cutting a reply's deltas into blocks, of which each is closed before the next one opens."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from ...frontend.errors import ApiError
from ...frontend.events import (
    ChoiceOutput,
    Delta,
    ReasoningDelta,
    TextDelta,
    ToolCallStart,
    Usage,
)
from ..response import Json


@dataclass
class Block:
    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    # Of its text, or of a call's arguments.
    pieces: list[str] = field(default_factory=list)
    # For a text with logprobs: where its tokens are in the output.
    positions: range = range(0)
    # Whether the reply ran out of tokens in it, or was aborted.
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    """A protocol's events for one reply. A whole reply is what those events add up to."""

    # Of the reply.
    id: str
    # As the client is told it, once the reply has ended.
    finish_reason: str

    def __init__(self, top_logprobs: int = 0) -> None:
        self._top_logprobs = top_logprobs
        self._events: list[Json] = []
        self._block: Block | None = None
        self._count = 0
        # The tokens and logprobs so far.
        self.size = 0

    def size_of(self, output: ChoiceOutput) -> int:
        """Of the work of writing it. Closing a block repeats all that it holds."""
        size = len(output.tokens) * (self._top_logprobs + 1)
        closes = output.finish_reason or any(map(self._opens_block, output.deltas))
        return size + self.size if closes else size

    def write(self, output: ChoiceOutput) -> list[Json]:
        self.size += len(output.tokens) * (self._top_logprobs + 1)
        self._on_output(output)
        new: list[str] = []
        for delta in output.deltas:
            if self._opens_block(delta):
                self._flush(new)
                self._open_next(delta)
            if isinstance(delta, TextDelta) and (block := self._block):
                first = block.positions or delta.positions
                block.positions = range(first.start, delta.positions.stop)
            if isinstance(delta, TextDelta | ReasoningDelta):
                new.append(delta.text)
            elif not isinstance(delta, ToolCallStart):
                new.append(delta.arguments)
        self._flush(new)
        if output.finish_reason:
            if self._block is None:
                self._open_next(TextDelta(""))
            assert self._block is not None
            self._block.is_cut_off = output.finish_reason in ("length", "abort")
            self._on_close(self._block)
        events, self._events = self._events, []
        return events

    def opening(self) -> list[Json]:
        return []

    @abstractmethod
    def keep_alive(self) -> Json | None:
        """None for a comment."""

    @abstractmethod
    def ending(self, usage: Usage) -> list[Json]: ...

    @abstractmethod
    def failure(self, error: ApiError) -> list[Json]: ...

    @abstractmethod
    def whole(self, usage: Usage) -> Json: ...

    # These four add to `_events`.

    @abstractmethod
    def _on_output(self, output: ChoiceOutput) -> None:
        """Comes before the blocks of that output."""

    @abstractmethod
    def _on_open(self, block: Block) -> None: ...

    @abstractmethod
    def _on_delta(self, block: Block, text: str) -> None: ...

    @abstractmethod
    def _on_close(self, block: Block) -> None: ...

    def _opens_block(self, delta: Delta) -> bool:
        kind = self._block and self._block.kind
        return isinstance(delta, ToolCallStart) or kind != _kind(delta)

    def _open_next(self, delta: Delta) -> None:
        if self._block:
            self._on_close(self._block)
        block = self._block = Block(_kind(delta), self._count)
        self._count += 1
        if isinstance(delta, ToolCallStart):
            block.call_id, block.name = delta.id, delta.name
        self._on_open(block)

    def _flush(self, new: list[str]) -> None:
        """The deltas that came together are one."""
        if self._block and (text := "".join(new)):
            self._block.pieces.append(text)
            self._on_delta(self._block, text)
        new.clear()


def _kind(delta: Delta) -> Literal["reasoning", "text", "call"]:
    if isinstance(delta, TextDelta):
        return "text"
    return "reasoning" if isinstance(delta, ReasoningDelta) else "call"
