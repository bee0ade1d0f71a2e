"""The bodies that clients send. A field that is null counts as absent."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError

from ...frontend import limits
from ...frontend.misspellings import EMPTY
from ...frontend.structured.formats import JSON_WHITESPACE
from ..schema.fields import (
    Body,
    ByType,
    Count,
    RequestBody,
    Stops,
    TemplateVariables,
    Tokens,
    ToolName,
    Whole,
    field_names,
    whole_number,
)
from ..schema.sampling import SamplingBody


def _false_is_absent(value: Any) -> Any:
    return None if value is False else whole_number(value)


def _refuse(_: Any) -> None:
    raise PydanticCustomError("unsupported", "This field is not supported")


_Unsupported = Annotated[None, BeforeValidator(_refuse, json_schema_input_type=None)]
_EmptyIsAbsent = BeforeValidator(lambda value: None if value == {} else value)


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class TextPart(Body):
    type: Literal["text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str


class ImageUrl(Body):
    url: str
    # A hint about cost. The model's processor decides the resolution.
    detail: Literal["auto", "low", "high", "original"] = "auto"


def _bare_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(_bare_url)]


class FunctionCall(Body):
    name: str
    arguments: str | dict[str, Any] = ""


class MessageToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


Part = Annotated[TextPart | ImagePart | RefusalPart, ByType()]


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] = ""
    name: str | None = None
    tool_calls: Annotated[list[MessageToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    # OpenAI's client sends these as null with every reply that goes back into a conversation.
    audio: _Unsupported = None
    function_call: _Unsupported = None

    @classmethod
    def _misspelling(cls, fields: dict[str, Any]) -> tuple[str, str] | None:
        """In a message that says nothing, any other field with a value is its content."""
        said = [name for name, value in fields.items() if value not in EMPTY]
        unknown = [name for name in said if name not in field_names(cls)]
        if "images" in unknown:
            return "images", "content, with parts of the type image_url"
        if found := super()._misspelling(fields):
            return found
        if unknown and {"content", "tool_calls", "refusal"}.isdisjoint(fields):
            return str(unknown[0])[:64], "content"
        return None


def _misplaced(value: Any) -> None:
    if value is not False:
        raise PydanticCustomError("misplaced", "It belongs inside function")


_Misplaced = SkipJsonSchema[Annotated[None, BeforeValidator(_misplaced)]]


class FunctionDefinition(Body):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class ToolDefinition(Body):
    type: Literal["function"] = "function"
    function: FunctionDefinition
    # The Responses API has these here.
    parameters: _Misplaced = None
    strict: _Misplaced = None


class FunctionName(Body):
    name: str


class NamedToolChoice(Body):
    type: Literal["function"]
    function: FunctionName


class JsonSchema(Body):
    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Annotated[JsonSchema | None, _EmptyIsAbsent] = None


class StructuredOutputs(Body, extra="forbid"):
    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool = False
    regex: Annotated[str, Field(min_length=1)] | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: Annotated[str, Field(pattern=r"\S")] | None = None
    disable_any_whitespace: bool = False
    whitespace_pattern: str = JSON_WHITESPACE


def _without_false(fields: Any) -> Any:
    """vLLM's clients send all of their switches, also those that podserve lacks."""
    if isinstance(fields, dict):
        return {name: value for name, value in fields.items() if value is not False}
    return fields


class Conversation(RequestBody):
    """What a chat template is given."""

    unions = {
        "tool_choice": '"none", "auto", "required" or '
        '{"type": "function", "function": {"name": NAME}}'
    }

    messages: Annotated[
        list[ChatMessage], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    ]
    tools: Annotated[list[ToolDefinition], Field(max_length=limits.MAX_TOOLS, fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | NamedToolChoice = "auto"
    parallel_tool_calls: bool = True
    documents: Annotated[list[dict[str, str]], Field(fail_fast=True)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: TemplateVariables = {}
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None


class GenerationBody(SamplingBody):
    """What chats and completions have in common."""

    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES), Whole] = 1
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31), Whole] | None = None
    truncation_side: Literal["left", "right"] = "left"

    stop: Stops = []
    spaces_between_special_tokens: bool = False

    response_format: Annotated[ResponseFormat | None, _EmptyIsAbsent] = None
    structured_outputs: Annotated[StructuredOutputs | None, BeforeValidator(_without_false)] = None

    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    return_weight_versions: bool = False


class CompletionRequest(GenerationBody):
    unions = {"prompt": "a string, a list of strings, a list of token ids or a list of such lists"}

    prompt: (
        str
        | Tokens
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[Tokens], Field(fail_fast=True)]
    )
    logprobs: Annotated[Count | None, BeforeValidator(_false_is_absent)] = None
    add_special_tokens: bool = True


class ChatRequest(GenerationBody, Conversation):
    logprobs: bool = False
    top_logprobs: Count = 0


class TokenizeTextRequest(RequestBody):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(Conversation):
    return_token_strs: bool = False


class DetokenizeRequest(RequestBody):
    tokens: Annotated[Tokens, Field(max_length=limits.MAX_DETOKENIZE_TOKENS)]
