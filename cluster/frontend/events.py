"""The one stream of events that answers a request. Each protocol translates it to its own."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...protos.sampling_pb2 import TokenLogprobs

FinishReason = Literal["stop", "length", "tool_calls", "abort"]


@dataclass(slots=True)
class TextDelta:
    text: str
    # The positions in the output of the tokens that wrote it, if logprobs were asked for.
    positions: range = field(default=range(0), compare=False)


@dataclass(slots=True)
class ReasoningDelta:
    text: str


@dataclass(slots=True)
class ToolCallStart:
    # Among the calls of its choice.
    index: int
    id: str
    name: str


@dataclass(slots=True)
class ToolCallDelta:
    index: int
    # More of the JSON text of the arguments.
    arguments: str


Delta = TextDelta | ReasoningDelta | ToolCallStart | ToolCallDelta


@dataclass(slots=True)
class OutputLogprobs:
    """Each list has an entry for each token of its event."""

    logprobs: list[TokenLogprobs]
    # What the token adds to the text: nothing if it is skipped, or cut off by a stop string.
    token_bytes: list[bytes]
    # Where it starts, in characters from the start of the output.
    text_offsets: list[int]


@dataclass(slots=True)
class PromptOutput:
    tokens: Sequence[int]
    # Of the tokens from the second on, if the request asked for them.
    logprobs: list[TokenLogprobs]
    # With `echo`: the prompt's text, and where each token starts in it.
    text: str
    text_offsets: list[int]
    # How many of its tokens came from the prefix cache.
    cached_tokens: int = 0


class WeightSpan(NamedTuple):
    """The output's tokens from `start` up to `end` were sampled with this version."""

    version: str
    start: int
    end: int


@dataclass(slots=True)
class ChoiceOutput:
    """What is new in one choice. Text and logprobs may be held back for a possible stop string."""

    index: int
    # In the order in which the model wrote them.
    deltas: list[Delta]
    tokens: list[int]
    logprobs: OutputLogprobs | None
    # In the choice's first event only.
    prompt: PromptOutput | None
    # In its last event only. `stop_reason` is the stop string or the id from `stop_token_ids`.
    finish_reason: FinishReason | None
    stop_reason: str | int | None
    weight_versions: Sequence[WeightSpan] = ()


@dataclass(slots=True)
class KeepAlive:
    """Nothing is new, and the client should be shown that its connection lives."""


@dataclass(slots=True)
class Usage:
    """The last event."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    # Those of the completion's tokens that are reasoning, with its tags.
    reasoning_tokens: int


Event = ChoiceOutput | KeepAlive | Usage
