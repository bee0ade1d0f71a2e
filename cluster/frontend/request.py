"""The internal requests. Each protocol translates its own to these, with all shapes checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

Role = Literal["system", "developer", "user", "assistant", "tool"]


@dataclass(frozen=True, slots=True)
class Image:
    url: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str | None
    name: str
    # An object, or the text that the model wrote for it.
    arguments: dict[str, Any] | str


@dataclass(frozen=True, slots=True)
class Message:
    role: Role
    content: str | list[str | Image] = ""
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    # The call that a tool's message answers.
    tool_call_id: str | None = None

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "\n".join(part for part in self.content if isinstance(part, str))


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None
    # Whether its arguments are held to their schema even when the model calls it by choice.
    strict: bool
    # In the shape that chat templates expect, with the client's own keys in their order.
    definition: dict[str, Any]


@dataclass(frozen=True)
class ToolChoice:
    """What the model may do with a chat's tools, if it may call any."""

    tools: tuple[Tool, ...]
    mode: Literal["auto", "required", "named"]
    parallel: bool

    @property
    def is_forced(self) -> bool:
        """Whether the reply must be calls and nothing else."""
        return self.mode != "auto"


@dataclass(frozen=True)
class ReasoningHint:
    """What agents ask of every model. A template gets the parts that it has a use for."""

    enabled: bool | None = None
    effort: str | None = None


@dataclass(frozen=True)
class Chat:
    """A prompt that goes through the chat template."""

    messages: list[Message]
    tools: tuple[Tool, ...] = ()
    tool_choice: ToolChoice | None = None
    documents: list[dict[str, str]] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    # Refused if the template has no use for it.
    reasoning_effort: str | None = None
    reasoning_hint: ReasoningHint = ReasoningHint()
    # None leaves it to the model.
    add_special_tokens: bool | None = None


@dataclass(frozen=True)
class RawPrompts:
    """Prompts that are continued as they are, each a text or token ids."""

    prompts: list[str | list[int]]
    add_special_tokens: bool = True
    # Whether each choice's first event brings its prompt's text.
    echo: bool = False


@dataclass(frozen=True)
class OutputFormat:
    """What the content must fit: a JSON schema, or else a grammar in Lark or GBNF."""

    # The field of the request to blame if it does not compile.
    param: str
    schema: dict[str, Any] | None = None
    grammar: str = ""


@dataclass(frozen=True)
class SamplingParams:
    """As in vLLM, and as docs/api.md describes them. None takes the model's default."""

    n: int = 1
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] = field(default_factory=dict)
    stop: list[str] = field(default_factory=list)
    stop_token_ids: list[int] = field(default_factory=list)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    # How many top logprobs to give for each token of the output and the prompt. None is off.
    logprobs: int | None = None
    prompt_logprobs: int | None = None


@dataclass(frozen=True)
class GenerationRequest:
    input: Chat | RawPrompts
    sampling: SamplingParams = field(default_factory=SamplingParams)
    output_format: OutputFormat | None = None
    # -1 keeps as many tokens as leave room for the output.
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "left"
    # Whether a chat that does not fit loses its oldest turns.
    drops_old_turns: bool = False
    # Whether a max_tokens that the context has no room for is lowered. Otherwise it is refused.
    lowers_max_tokens: bool = False
    # Lower runs earlier.
    priority: int = 0
    cache_salt: str = ""
    # None for the base model.
    lora_name: str | None = None
    # Without it, each choice is one event, and they come in order once all have finished.
    stream: bool = False
    # The client's names for fields, and for paths like messages[1].content[0], for errors.
    aliases: Mapping[str, str] = field(default_factory=dict)

    @property
    def input_param(self) -> str:
        return self.param("messages" if isinstance(self.input, Chat) else "prompt")

    def param(self, name: str) -> str:
        return self.aliases.get(name, name)


class TextPair(NamedTuple):
    """What a reranker reads as one prompt."""

    query: str
    document: str


PoolingInput = str | list[int] | TextPair


@dataclass(frozen=True)
class PoolingRequest:
    """Inputs to embed or to score, each of which is one sequence."""

    inputs: list[PoolingInput]
    # Where each is in the client's body, for errors.
    params: list[str]
    # For a reranker's template.
    instruction: str | None = None
    add_special_tokens: bool = True
    # -1 keeps as many tokens as the context holds.
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] = "right"
    priority: int = 0
    cache_salt: str = ""
    lora_name: str | None = None
