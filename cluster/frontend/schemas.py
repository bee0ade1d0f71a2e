"""The bodies that clients send. A field that is null counts as absent."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from . import limits


def _whole(value: Any) -> Any:
    """JSON has one type of number, so 5.0 is the integer 5."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _false_is_absent(value: Any) -> Any:
    return None if value is False else _whole(value)


def _refuse(_: Any) -> None:
    raise PydanticCustomError("unsupported", "This field is not supported")


_Unsupported = Annotated[None, BeforeValidator(_refuse, json_schema_input_type=None)]
_Whole = BeforeValidator(_whole)
_Count = Annotated[int, Field(ge=0, lt=2**31), _Whole]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
# A body may hold millions of token ids, and one complaint about them is enough.
_Tokens = Annotated[list[int], Field(fail_fast=True)]
_Stops = Annotated[
    list[Annotated[str, Field(max_length=limits.MAX_STOP_LENGTH)]],
    Field(max_length=limits.MAX_STOP_STRINGS),
    BeforeValidator(_listed, json_schema_input_type=str | list[str]),
]


class Body(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: Any) -> Any:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields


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
    # The model's processor decides the resolution, and it gives the highest that the model takes.
    detail: Literal["auto", "high"] = "auto"


def _bare_url(value: Any) -> Any:
    return {"url": value} if isinstance(value, str) else value


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: Annotated[ImageUrl, BeforeValidator(_bare_url)]


class FunctionCall(Body):
    name: str
    arguments: str | dict[str, Any] = ""


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    function: FunctionCall


Part = Annotated[TextPart | ImagePart | RefusalPart, Field(discriminator="type")]


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[Part], Field(fail_fast=True)] = ""
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], Field(fail_fast=True)] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    # OpenAI's client sends these as null with every reply that goes back into a conversation.
    audio: _Unsupported = None
    function_call: _Unsupported = None


class Conversation(Body):
    """What a chat template is given."""

    messages: Annotated[
        list[Message], Field(min_length=1, max_length=limits.MAX_MESSAGES, fail_fast=True)
    ]
    tools: Annotated[list[dict[str, Any]], Field(fail_fast=True)] | None = None
    documents: Annotated[list[dict[str, str]], Field(fail_fast=True)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None


class Generation(Body):
    """What chats and completions have in common."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=limits.MAX_CHOICES), _Whole] = 1
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None
    min_tokens: _Count = 0
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31), _Whole] | None = None

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31), _Whole] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64), _Whole] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    logit_bias: Annotated[
        dict[str, Annotated[float, Field(ge=-100, le=100)]], Field(fail_fast=True)
    ] = {}

    stop: _Stops = []
    stop_token_ids: _Tokens = []
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    echo: bool = False
    prompt_logprobs: _Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False

    priority: Annotated[int, Field(ge=-(2**31), lt=2**31), _Whole] = 0
    cache_salt: str = ""

    # Labels for the caller's own use, which ask for nothing.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: dict[str, Any] | None = None


class CompletionRequest(Generation):
    prompt: (
        str
        | _Tokens
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[_Tokens], Field(fail_fast=True)]
    )
    logprobs: Annotated[_Count | None, BeforeValidator(_false_is_absent)] = None
    add_special_tokens: bool = True


class ChatRequest(Generation, Conversation):
    logprobs: bool = False
    top_logprobs: _Count = 0
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None


class TokenizeTextRequest(Body):
    model: str | None = None
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(Conversation):
    model: str | None = None
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: Annotated[_Tokens, Field(max_length=limits.MAX_DETOKENIZE_TOKENS)]
