"""What a batch reads in the body of an answer, whichever protocol it is in."""

import base64
from typing import Any

import numpy as np

_STOP_REASONS = {"max_tokens": "length", "tool_use": "tool_calls"}


def token_counts(body: dict[str, Any]) -> tuple[int, int]:
    """Of the prompt and of the output."""
    usage = body.get("usage") or {}
    if "prompt_tokens" in usage:
        return usage["prompt_tokens"], usage.get("completion_tokens") or 0
    # The Messages API counts cached tokens apart.
    prompt = usage.get("input_tokens", 0) + usage.get("cache_read_input_tokens", 0)
    return prompt, usage.get("output_tokens", 0)


def ended_with_length(body: dict[str, Any]) -> bool:
    reasons = (choice.get("finish_reason") for choice in body.get("choices", ()))
    return "length" in reasons or finish_reason(body) == "length"


def finish_reason(body: dict[str, Any]) -> str | None:
    """Of the first choice, in the words of chat completions."""
    if choices := body.get("choices"):
        return choices[0].get("finish_reason")
    if "stop_reason" in body:
        return _STOP_REASONS.get(body["stop_reason"], "stop")
    if "output" not in body:
        return None
    if body.get("status") == "incomplete":
        return "length"
    has_calls = any(item["type"].endswith("_call") for item in body["output"])
    return "tool_calls" if has_calls else "stop"


def first_text(body: dict[str, Any]) -> str | None:
    """Without reasoning and tool calls. None if the request generates nothing."""
    if choices := body.get("choices"):
        return (
            choices[0]["text"] if "text" in choices[0] else choices[0]["message"]["content"] or ""
        )
    if "output" in body:
        messages = (item for item in body["output"] if item["type"] == "message")
        return "".join(part.get("text", "") for item in messages for part in item["content"])
    if "content" in body:
        return "".join(block["text"] for block in body["content"] if block["type"] == "text")
    return None


def first_embedding(body: dict[str, Any]) -> np.ndarray | None:
    data = body.get("data")
    if not data or (vector := data[0].get("embedding")) is None:
        return None
    if isinstance(vector, str):
        vector = np.frombuffer(base64.b64decode(vector), "<f4")
    return np.array(vector, np.float32)


def first_score(body: dict[str, Any]) -> float | None:
    """Of the first document as it was sent. A reranker sorts its results."""
    for item in body.get("results") or body.get("data") or ():
        if item["index"] == 0:
            return item.get("relevance_score", item.get("score"))
    return None
