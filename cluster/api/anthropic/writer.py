"""Translating a reply's blocks to Anthropic's events, and to a whole message."""

import uuid
from collections.abc import Collection

import orjson
import pydantic_core

from ...frontend.errors import ApiError
from ...frontend.events import ChoiceOutput, Usage
from ..blocks.opaque_reasoning import encode_reasoning
from ..blocks.writer import Block, BlockWriter
from ..response import Json
from .errors import anthropic_error

_STOP_REASONS = {
    "stop": "end_turn",
    "length": "max_tokens",
    "tool_calls": "tool_use",
    "abort": "pause_turn",
}


class MessageWriter(BlockWriter):
    def __init__(self, model: str, shows_thinking: bool, streamed_tools: Collection[str]) -> None:
        """A client fails on an input that is not JSON, so inputs are checked and sent whole, but
        for those of `streamed_tools`."""
        super().__init__()
        self.id = f"msg_{uuid.uuid4().hex}"
        self._model = model
        self._shows_thinking = shows_thinking
        self._streamed_tools = streamed_tools
        self._has_started = False
        self._content: list[Json] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def keep_alive(self) -> Json | None:
        return {"type": "ping"} if self._has_started else None

    def ending(self, usage: Usage) -> list[Json]:
        delta = {"type": "message_delta", "delta": self._stop, "usage": _usage(usage)}
        return [delta, {"type": "message_stop"}]

    def failure(self, error: ApiError) -> list[Json]:
        return [anthropic_error(error)]

    def whole(self, usage: Usage) -> Json:
        return {
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": list(self._content),
            **self._stop,
            "usage": _usage(usage),
        }

    def _on_output(self, output: ChoiceOutput) -> None:
        if prompt := output.prompt:
            self._has_started = True
            usage = Usage(len(prompt.tokens), prompt.cached_tokens, 0, 0)
            self._events.append({"type": "message_start", "message": self.whole(usage)})
        if output.finish_reason:
            self.finish_reason, sequence = _STOP_REASONS[output.finish_reason], None
            if output.finish_reason == "stop" and isinstance(output.stop_reason, str):
                self.finish_reason, sequence = "stop_sequence", output.stop_reason
            self._stop = {"stop_reason": self.finish_reason, "stop_sequence": sequence}

    def _on_open(self, block: Block) -> None:
        match block.kind:
            case "reasoning":
                empty = {"type": "thinking", "thinking": "", "signature": ""}
            case "text":
                empty = {"type": "text", "text": ""}
            case "call":
                empty = _tool_use(block, {})
        self._add("content_block_start", block, content_block=empty)

    def _on_delta(self, block: Block, text: str) -> None:
        if block.kind == "text":
            self._add_delta(block, type="text_delta", text=text)
        elif block.kind == "reasoning" and self._shows_thinking:
            self._add_delta(block, type="thinking_delta", thinking=text)
        elif block.kind == "call" and block.name in self._streamed_tools:
            self._add_delta(block, type="input_json_delta", partial_json=text)

    def _on_close(self, block: Block) -> None:
        text = block.text
        if block.kind == "text":
            self._content.append({"type": "text", "text": text})
        elif block.kind == "reasoning":
            # The signature brings back the reasoning that the block does not show.
            shown, hidden = (text, "") if self._shows_thinking else ("", text)
            signature = encode_reasoning(hidden)
            self._add_delta(block, type="signature_delta", signature=signature)
            self._content.append({"type": "thinking", "thinking": shown, "signature": signature})
        else:
            arguments = _input(text, block.is_cut_off)
            if block.name not in self._streamed_tools:
                checked = orjson.dumps(arguments).decode()
                self._add_delta(block, type="input_json_delta", partial_json=checked)
            self._content.append(_tool_use(block, arguments))
        self._add("content_block_stop", block)

    def _add_delta(self, block: Block, **delta: str) -> None:
        self._add("content_block_delta", block, delta=delta)

    def _add(self, kind: str, block: Block, **fields: Json) -> None:
        self._events.append({"type": kind, "index": block.index, **fields})


def _tool_use(block: Block, arguments: Json) -> Json:
    call_id = f"toolu_{block.call_id.removeprefix('call_')}"
    return {"type": "tool_use", "id": call_id, "name": block.name, "input": arguments}


def _input(arguments: str, is_cut_off: bool) -> Json:
    """An input is an object, whatever the model wrote."""
    try:
        parsed = pydantic_core.from_json(
            arguments or "{}", allow_inf_nan=False, allow_partial=is_cut_off
        )
        if isinstance(parsed, dict):
            # The second reading leaves only numbers that orjson can write.
            return orjson.loads(pydantic_core.to_json(parsed))
    except ValueError:
        pass
    return {"INVALID_JSON": arguments}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
