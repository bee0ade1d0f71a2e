"""Translating a checked body of the Responses API to the frontend's request."""

import functools
import json
from typing import Any

import orjson
from pydantic import BaseModel

from ...frontend.frontend import Frontend
from ...frontend.request import Chat, GenerationRequest, OutputFormat, ReasoningHint
from ...frontend.structured import formats
from ..blocks.response import BlockResponse
from ..response import Json, Translation
from ..schema.sampling import sampling_params
from . import protocol
from .history import read_history
from .tools import ResponseTools
from .writer import ResponseWriter

_ALIASES = {"max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}


def translate_responses(
    body: protocol.ResponsesRequest, raw: Json, frontend: Frontend
) -> Translation:
    conversation, tools = read_history(body, raw), _tools(body)
    choice, output_format, forced = tools.read_choice(body), _output_format(body.text), None
    if found := tools.forced_grammar(choice):
        choice, (forced, output_format) = None, found
    effort = body.reasoning.effort
    has_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
    request = GenerationRequest(
        input=Chat(
            messages=conversation.finish(),
            tools=tools.tools,
            tool_choice=choice,
            template_kwargs=body.chat_template_kwargs,
            reasoning_hint=ReasoningHint(effort != "none" if effort else None, effort),
        ),
        sampling=sampling_params(
            body,
            max_tokens=body.max_output_tokens,
            stop=body.stop,
            logprobs=body.top_logprobs if has_logprobs else None,
        ),
        output_format=output_format,
        drops_old_turns=body.truncation == "auto",
        priority=body.priority,
        cache_salt=body.cache_salt,
        stream=body.stream,
        aliases=conversation.aliases | _ALIASES,
    )
    writer = ResponseWriter(
        _echoed(body) | {"model": frontend.reply_model(body.model)},
        tools.callees,
        forced,
        frontend.vocabulary,
        body.top_logprobs,
        encodes_reasoning="reasoning.encrypted_content" in body.include,
    )
    return request, functools.partial(BlockResponse, writer, frontend.pools)


def _tools(body: protocol.ResponsesRequest) -> ResponseTools:
    tools = ResponseTools()
    tools.add_all(body.tools, "tools")
    for index, item in enumerate(() if isinstance(body.input, str) else body.input):
        if isinstance(item, protocol.AdditionalToolsItem):
            tools.add_all(item.tools, f"input[{index}].tools")
    return tools


def _output_format(text: protocol.TextConfig) -> OutputFormat | None:
    if isinstance(text.format, protocol.SchemaFormat):
        return formats.json_format("text.format", text.format.schema_)
    if text.format.type == "json_object":
        return formats.json_format("text.format", formats.ANY_OBJECT)
    return None


def _echoed(body: protocol.ResponsesRequest) -> Json:
    """The fields that a reply repeats. Those that may be large are encoded here, and only once."""
    large = {
        "instructions": body.instructions,
        "metadata": body.metadata,
        "text": body.text,
        "tool_choice": body.tool_choice,
        "tools": [tool for tool in body.tools if not isinstance(tool, protocol.HostedTool)],
    }
    return {
        **{name: orjson.Fragment(json.dumps(each, default=_given)) for name, each in large.items()},
        "max_output_tokens": body.max_output_tokens,
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "temperature": body.temperature,
        "top_logprobs": body.top_logprobs,
        "top_p": body.top_p,
        "truncation": body.truncation,
        "background": False,
        "previous_response_id": None,
        "store": False,
    }


def _given(body: BaseModel) -> dict[str, Any]:
    fields = type(body).model_fields
    return {fields[name].alias or name: value for name, value in body if value is not None}
