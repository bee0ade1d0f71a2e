"""Translating a checked body of the Messages API to the frontend's request."""

import functools
import json

from ...frontend.errors import ApiError
from ...frontend.frontend import Frontend
from ...frontend.request import (
    Chat,
    GenerationRequest,
    Message,
    OutputFormat,
    ReasoningHint,
    ToolChoice,
)
from ...frontend.structured.formats import json_format
from ..blocks.response import BlockResponse
from ..blocks.tools import ToolSet
from ..response import Json, Translation
from ..schema.sampling import sampling_params
from . import protocol
from .history import read_history
from .writer import MessageWriter

# How the types of the tools begin that Anthropic's servers run.
_HOSTED = ("web_search", "web_fetch", "code_execution", "tool_search")


def translate_messages(
    body: protocol.CountTokensRequest, _: Json, frontend: Frontend
) -> Translation:
    conversation, tools = read_history(body), _tools(body)
    messages, continues = _with_prefill(conversation.finish())
    choice, thinking = _tool_choice(body.tool_choice, tools), body.thinking
    hint = ReasoningHint(thinking and thinking.type != "disabled", body.output_config.effort)
    request = GenerationRequest(
        input=Chat(
            messages=messages,
            tools=tools.tools,
            tool_choice=choice,
            add_generation_prompt=not continues,
            continue_final_message=continues,
            template_kwargs=body.chat_template_kwargs,
            reasoning_hint=hint,
        ),
        sampling=sampling_params(body, max_tokens=body.max_tokens, stop=body.stop_sequences),
        output_format=_output_format(body),
        lowers_max_tokens=True,
        priority=body.priority,
        cache_salt=body.cache_salt,
        stream=body.stream,
        aliases=conversation.aliases,
    )
    is_forced = choice is not None and choice.is_forced
    writer = MessageWriter(
        frontend.reply_model(body.model),
        shows_thinking=not thinking or thinking.display != "omitted",
        streamed_tools={
            tool.name
            for tool in body.tools
            if isinstance(tool, protocol.ClientTool)
            and (is_forced or tool.strict or tool.eager_input_streaming)
        },
    )
    return request, functools.partial(BlockResponse, writer, frontend.pools)


def _with_prefill(messages: list[Message]) -> tuple[list[Message], bool]:
    """The messages, and whether the reply goes on with the text of the last."""
    last = messages[-1]
    if last.role != "assistant" or last.tool_calls or (last.reasoning and not last.content):
        return messages, False
    return (messages, True) if last.content else (messages[:-1] or messages, False)


def _tools(body: protocol.CountTokensRequest) -> ToolSet:
    tools = ToolSet()
    for index, tool in enumerate(body.tools):
        path = f"tools[{index}]"
        if isinstance(tool, protocol.ClientTool):
            description = tool.description
            if tool.input_examples:
                examples = json.dumps(tool.input_examples, ensure_ascii=False)
                description = f"{description or ''}\nExamples of arguments: {examples}".lstrip()
            tools.add(path, tool.name, description, tool.input_schema, tool.strict)
        elif not tool.type.startswith(_HOSTED):
            raise ApiError(
                f"{path}.type is {tool.type!r:.60}, which only Anthropic's models know. Describe "
                "the tool with a name and an input_schema, and no type.",
                f"{path}.type",
                code="unsupported",
            )
    return tools


def _tool_choice(given: protocol.ToolUseChoice, tools: ToolSet) -> ToolChoice | None:
    parallel = not given.disable_parallel_tool_use
    if given.type == "none":
        return None
    if given.type != "tool":
        return tools.choice("auto" if given.type == "auto" else "required", parallel)
    if given.name is None:
        raise ApiError("tool_choice.name is required.", "tool_choice.name")
    return tools.choice("named", parallel, [given.name])


def _output_format(body: protocol.CountTokensRequest) -> OutputFormat | None:
    if body.output_config.format and body.output_format:
        raise ApiError("Give output_config.format or output_format, not both.", "output_format")
    if given := body.output_config.format:
        return json_format("output_config.format", given.schema_)
    return body.output_format and json_format("output_format", body.output_format.schema_)
