"""Translating a reply's blocks to the events of the Responses API, and to a whole response."""

import itertools
import time
import uuid
from collections.abc import Mapping
from typing import Any

import pydantic_core

from ...frontend.errors import ApiError
from ...frontend.events import ChoiceOutput, Usage
from ...frontend.parsers.tool_calls import new_call_id
from ...frontend.tokenizer.vocabulary import Vocabulary
from ..blocks.opaque_reasoning import encode_reasoning
from ..blocks.writer import Block, BlockWriter
from ..openai.logprobs import chat_logprobs
from ..response import Json
from .tools import CUSTOM_INPUT, Callee

# By the type of an item: how its id begins, the name of its text's events, and that text's field.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
_INCOMPLETE = {"length": "max_output_tokens", "abort": "abort"}
_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}
# Codex gives up after five minutes without an event, and a comment is none.
_LONGEST_WAIT_FOR_EVENT_SECONDS = 60.0


class ResponseWriter(BlockWriter):
    def __init__(
        self,
        echoed: Json,
        callees: Mapping[str, Callee],
        forced: Callee | None,
        vocabulary: Vocabulary,
        top_logprobs: int,
        encodes_reasoning: bool,
    ) -> None:
        """With `forced`, the reply's text is the input of a call of that custom tool."""
        super().__init__(top_logprobs)
        self.id = f"resp_{uuid.uuid4().hex}"
        self._head = {"id": self.id, "object": "response", "created_at": int(time.time()), **echoed}
        self._callees = callees
        self._forced = forced
        self._vocabulary = vocabulary
        self._encodes_reasoning = encodes_reasoning
        self._numbers = itertools.count()
        self._last_event_at = time.monotonic()
        self._output: list[Json] = []
        # The open item, as it was announced.
        self._item: Json = {}
        # For each token of the output, and the position up to which deltas have had them.
        self._logprobs: list[Json] = []
        self._logprobs_sent = 0

    def opening(self) -> list[Json]:
        response = self._response("in_progress")
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def keep_alive(self) -> Json | None:
        if time.monotonic() - self._last_event_at < _LONGEST_WAIT_FOR_EVENT_SECONDS:
            return None
        return self._event("in_progress", response=self._response("in_progress") | {"output": []})

    def ending(self, usage: Usage) -> list[Json]:
        response = self.whole(usage)
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> list[Json]:
        """OpenAI's clients raise the first event, and Codex reads the second."""
        fields = {"code": error.code, "message": error.message, "param": error.param}
        cause = {"code": _ERROR_CODES.get(error.status, "server_error"), "message": error.message}
        return [
            self._event("error", **fields, **error.body()) | {"type": "error"},
            self._event("failed", response=self._response("failed", error=cause)),
        ]

    def whole(self, usage: Usage) -> Json:
        if self.finish_reason == "completed":
            return self._response("completed", usage=_usage(usage), completed_at=int(time.time()))
        # The API has no reason that stands for an abort.
        details = {"reason": None if self.finish_reason == "abort" else self.finish_reason}
        return self._response("incomplete", usage=_usage(usage), incomplete_details=details)

    def _on_output(self, output: ChoiceOutput) -> None:
        if found := output.logprobs:
            spell, bytes_of = self._vocabulary.spelling, self._vocabulary.bytes_of
            written = chat_logprobs(output.tokens, found, self._top_logprobs, spell, bytes_of)
            self._logprobs += written["content"]
        if reason := output.finish_reason:
            self.finish_reason = _INCOMPLETE.get(reason, "completed")

    def _on_open(self, block: Block) -> None:
        item = self._empty_item(block)
        item_id = f"{_ITEMS[item['type']][0]}_{uuid.uuid4().hex}"
        self._item = {"id": item_id, **item, "status": "in_progress"}
        self._events.append(
            self._event("output_item.added", output_index=block.index, item=self._item)
        )
        if "content" in item:
            self._add("content_part.added", block, part=self._part("", []))

    def _on_delta(self, block: Block, text: str) -> None:
        kind = self._item["type"]
        if kind == "message":
            start = max(block.positions.start, self._logprobs_sent)
            self._logprobs_sent = min(block.positions.stop, len(self._logprobs))
            logprobs = self._logprobs_of(start, block.positions.stop)
            self._add("output_text.delta", block, delta=text, logprobs=logprobs)
        elif not self._is_wrapped(block):
            self._add(f"{_ITEMS[kind][1]}.delta", block, delta=text)

    def _on_close(self, block: Block) -> None:
        kind, text = self._item["type"], block.text
        _, events, field = _ITEMS[kind]
        if self._is_wrapped(block):
            text = _custom_input(text)
            self._add(f"{events}.delta", block, delta=text)
        logprobs = self._logprobs_of(block.positions.start, block.positions.stop)
        beside = {
            "message": {"logprobs": logprobs},
            "function_call": {"name": self._item.get("name")},
        }
        self._add(f"{events}.done", block, **{field: text}, **beside.get(kind, {}))
        item = self._item | {"status": "incomplete" if block.is_cut_off else "completed"}
        if "content" in item:
            item["content"] = [self._part(text, logprobs)]
            self._add("content_part.done", block, part=item["content"][0])
        else:
            item[field] = text
        if kind == "reasoning" and self._encodes_reasoning:
            item["encrypted_content"] = encode_reasoning(text)
        self._output.append(item)
        self._events.append(self._event("output_item.done", output_index=block.index, item=item))

    def _empty_item(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], "content": []}
        callee = self._forced
        if block.kind == "call":
            callee = self._callees.get(block.name) or Callee(block.name)
        if callee is None:
            return {"type": "message", "role": "assistant", "content": []}
        kind = "custom_tool_call" if callee.is_custom else "function_call"
        call_id = block.call_id or new_call_id()
        item = {"type": kind, "call_id": call_id, "name": callee.name, _ITEMS[kind][2]: ""}
        return item | {"namespace": callee.namespace} if callee.namespace else item

    def _is_wrapped(self, block: Block) -> bool:
        """Whether the block is a custom tool's input inside JSON, which is known only whole."""
        return block.kind == "call" and self._item["type"] == "custom_tool_call"

    def _part(self, text: str, logprobs: list[Json]) -> Json:
        if self._item["type"] == "reasoning":
            return {"type": "reasoning_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _logprobs_of(self, start: int, stop: int) -> list[Json]:
        """A token without bytes, such as the last, is no part of the text."""
        return [entry for entry in self._logprobs[start:stop] if entry["bytes"]]

    def _add(self, kind: str, block: Block, **fields: Any) -> None:
        """An event about the open item."""
        if "content" in self._item:
            fields["content_index"] = 0
        item_id = self._item["id"]
        self._events.append(self._event(kind, item_id=item_id, output_index=block.index, **fields))

    def _event(self, kind: str, **fields: Any) -> Json:
        self._last_event_at = time.monotonic()
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str, **fields: Any) -> Json:
        absent = {"error": None, "incomplete_details": None, "usage": None}
        return {**self._head, "status": status, "output": list(self._output), **absent, **fields}


def _custom_input(arguments: str) -> str:
    """Arguments of another form are passed on as the model wrote them."""
    try:
        parsed = pydantic_core.from_json(arguments, allow_partial="trailing-strings")
    except ValueError:
        return arguments
    text = parsed.get(CUSTOM_INPUT) if isinstance(parsed, dict) else None
    return text if isinstance(text, str) else arguments


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
