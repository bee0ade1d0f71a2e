"""Rewriting a chat as the templates of gpt-oss and Gemma 4 need it."""

import json
from collections import defaultdict, deque
from dataclasses import replace
from typing import Any

from ..request import Chat, ReasoningHint
from .template_messages import PlainMessage

# gpt-oss knows low, medium and high, and always reasons.
_NEAREST_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def with_harmony_effort(chat: Chat) -> Chat:
    effort, hint = chat.reasoning_effort, chat.reasoning_hint
    return replace(
        chat,
        reasoning_effort=_NEAREST_EFFORTS.get(effort or "", effort),
        reasoning_hint=replace(hint, effort=_NEAREST_EFFORTS.get(hint.effort or "", hint.effort)),
    )


def with_effort_as_switch(chat: Chat) -> Chat:
    """Gemma 4 has no levels, and reasons only when it is asked to."""
    if not (effort := chat.reasoning_effort):
        return chat
    hint = ReasoningHint(effort != "none", effort)
    return replace(chat, reasoning_effort=None, reasoning_hint=hint)


def harmony_messages(messages: list[PlainMessage]) -> list[PlainMessage]:
    """The template reads reasoning as `thinking`, and refuses both that and text beside a call."""
    return [
        each | {"thinking": each["reasoning"]} if "reasoning" in each else each
        for each in _with_single_calls(with_preambles_as_reasoning(messages))
    ]


def harmony_tools(tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
    """The template fails without a description, and on a choice whose default is no string."""
    return tools and [tool | {"function": _harmony_function(tool["function"])} for tool in tools]


def with_preambles_apart(messages: list[PlainMessage]) -> list[PlainMessage]:
    """The text beside a call becomes a message before it.

    Gemma 4's template would write that text after the results, and end the model's turn there.
    """
    rewritten: list[PlainMessage] = []
    for message in messages:
        if "tool_calls" in message and _text(message):
            preamble = {key: value for key, value in message.items() if key != "tool_calls"}
            rewritten += [preamble, _only_calls(message, message["tool_calls"])]
        else:
            rewritten.append(message)
    return rewritten


def with_preambles_as_reasoning(messages: list[PlainMessage]) -> list[PlainMessage]:
    """The text beside a call joins the reasoning before it."""
    rewritten: list[PlainMessage] = []
    for message in messages:
        if "tool_calls" in message and (text := _text(message)):
            reasoning = "\n".join(filter(None, [message.get("reasoning"), text]))
            message = _only_calls(message, message["tool_calls"])
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        rewritten.append(message)
    return rewritten


def _with_single_calls(messages: list[PlainMessage]) -> list[PlainMessage]:
    """Harmony's template shows a message's first call, and names a result after the last call."""
    # Each is a message, and the results that are to follow it.
    groups: list[list[PlainMessage]] = []
    unanswered: dict[str | None, deque[list[PlainMessage]]] = defaultdict(deque)
    for message in messages:
        if calls := message.get("tool_calls"):
            for index, call in enumerate(calls):
                single = _only_calls(message, [call]) if index else message | {"tool_calls": [call]}
                groups.append([single])
                unanswered[call.get("id")].append(groups[-1])
        elif message["role"] == "tool" and groups:
            waiting = unanswered[message.get("tool_call_id")]
            (waiting.popleft() if waiting else groups[-1]).append(message)
        else:
            unanswered.clear()
            groups.append([message])
    return [message for group in groups for message in group]


def _only_calls(message: PlainMessage, calls: list[dict[str, Any]]) -> PlainMessage:
    return {"role": message["role"], "content": message["content"][:0], "tool_calls": calls}


def _text(message: PlainMessage) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(p.get("text", "") for p in content)


def _harmony_function(function: dict[str, Any]) -> dict[str, Any]:
    function = function | {"description": function.get("description") or ""}
    match function:
        case {"parameters": {"properties": dict(listed)} as parameters}:
            properties = {name: _harmony_parameter(schema) for name, schema in listed.items()}
            return function | {"parameters": {**parameters, "properties": properties}}
    return function


def _harmony_parameter(schema: Any) -> Any:
    match schema:
        case {"default": default} if not isinstance(default, str):
            if schema.get("enum") or schema.get("oneOf"):
                return {**schema, "default": json.dumps(default, ensure_ascii=False)}
    return schema
