"""Translating a choice's events to entries of `choices`: of a completion, or of a chat."""

from abc import ABC, abstractmethod
from typing import Any

from ...frontend.events import (
    ChoiceOutput,
    Delta,
    PromptOutput,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
)
from ...frontend.request import Chat, GenerationRequest
from ...frontend.tokenizer.vocabulary import Vocabulary, spelled_as_id
from .logprobs import chat_logprobs, completion_logprobs, prompt_logprobs
from .protocol import GenerationBody


class ChoiceWriter(ABC):
    """It copies what it needs of a request, since that may hold megabytes of images."""

    id_prefix: str
    object_name: str

    def __init__(
        self, body: GenerationBody, request: GenerationRequest, vocabulary: Vocabulary
    ) -> None:
        self.stream_options = body.stream_options
        self._streams = body.stream
        self._bytes_of = vocabulary.bytes_of
        self._spell = spelled_as_id if body.return_tokens_as_token_ids else vocabulary.spelling
        self._returns_ids = body.return_token_ids
        self._returns_versions = body.return_weight_versions
        self._prompt_logprobs = body.prompt_logprobs
        self._top_logprobs = request.sampling.logprobs or 0
        of_prompt = request.sampling.prompt_logprobs
        self._prompt_token_size = (
            (body.echo or self._returns_ids) if of_prompt is None else of_prompt + 1
        )

    def size(self, output: ChoiceOutput) -> int:
        """How many tokens and logprobs there are to write."""
        size = len(output.tokens) * (self._top_logprobs + 1)
        return size + len(output.prompt.tokens) * self._prompt_token_size if output.prompt else size

    @abstractmethod
    def entry(self, output: ChoiceOutput) -> dict[str, Any] | None:
        """None if the event shows nothing."""

    def beside_choices(self, prompt: PromptOutput) -> dict[str, Any]:
        """What stands at the top of the response, or of a stream's first chunk."""
        return {}

    def _prompt_fields(self, prompt: PromptOutput) -> dict[str, Any]:
        """vLLM's additions about the prompt. In a whole reply they are null if not asked for."""
        fields: dict[str, Any] = {}
        if not self._streams:
            fields = {"prompt_token_ids": None, "prompt_logprobs": None}
        if self._returns_ids:
            fields["prompt_token_ids"] = list(prompt.tokens)
        if self._prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprobs(prompt, self._prompt_logprobs, self._spell)
        return fields

    def _finished(
        self, entry: dict[str, Any], output: ChoiceOutput, shows: bool
    ) -> dict[str, Any] | None:
        if self._returns_ids or not self._streams:
            entry["token_ids"] = output.tokens if self._returns_ids else None
        if output.finish_reason:
            entry["stop_reason"] = output.stop_reason
            if self._returns_versions:
                entry["weight_versions"] = [span._asdict() for span in output.weight_versions]
        elif not (shows or output.prompt or entry["logprobs"] or entry.get("token_ids")):
            return None
        return entry


class CompletionWriter(ChoiceWriter):
    id_prefix, object_name = "cmpl-", "text_completion"

    def __init__(
        self, body: GenerationBody, request: GenerationRequest, vocabulary: Vocabulary
    ) -> None:
        super().__init__(body, request, vocabulary)
        self._echoes = body.echo
        # By choice: the length of the echoed prompt, from which the offsets of the output count.
        self._starts: dict[int, int] = {}

    def entry(self, output: ChoiceOutput) -> dict[str, Any] | None:
        text = "".join([delta.text for delta in output.deltas if isinstance(delta, TextDelta)])
        if echoed := output.prompt if self._echoes else None:
            text, self._starts[output.index] = echoed.text + text, len(echoed.text)
        logprobs = None
        if output.logprobs and (output.tokens or echoed or output.finish_reason):
            start = self._starts.get(output.index, 0)
            logprobs = completion_logprobs(
                output.tokens, output.logprobs, echoed, start, self._top_logprobs, self._spell
            )
        entry = {
            "index": output.index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": output.finish_reason,
        }
        if output.prompt:
            entry |= self._prompt_fields(output.prompt)
        return self._finished(entry, output, bool(text))


class ChatWriter(ChoiceWriter):
    id_prefix = "chatcmpl-"

    def __init__(
        self, body: GenerationBody, request: GenerationRequest, vocabulary: Vocabulary, chat: Chat
    ) -> None:
        super().__init__(body, request, vocabulary)
        self.object_name = "chat.completion.chunk" if body.stream else "chat.completion"
        last = chat.messages[-1]
        self._echo = last.text if body.echo and last.role == "assistant" else ""

    def entry(self, output: ChoiceOutput) -> dict[str, Any] | None:
        said = _merged(output.deltas)
        if output.prompt:
            # With the first token and no sooner, since load generators time the first choice.
            content = self._echo + said.get("content", "")
            said = {"role": "assistant", **said, "content": content}
        logprobs = None
        if output.logprobs and (output.tokens or not self._streams):
            logprobs = chat_logprobs(
                output.tokens, output.logprobs, self._top_logprobs, self._spell, self._bytes_of
            )
        entry = {
            "index": output.index,
            **({"delta": said} if self._streams else {"message": _whole_message(said)}),
            "logprobs": logprobs,
            "finish_reason": output.finish_reason,
        }
        return self._finished(entry, output, bool(said))

    def beside_choices(self, prompt: PromptOutput) -> dict[str, Any]:
        """A chat has one prompt, so what is said about it is said once."""
        return self._prompt_fields(prompt)


def choice_writer(
    body: GenerationBody, request: GenerationRequest, vocabulary: Vocabulary
) -> ChoiceWriter:
    if isinstance(request.input, Chat):
        return ChatWriter(body, request, vocabulary, request.input)
    return CompletionWriter(body, request, vocabulary)


def _merged(deltas: list[Delta]) -> dict[str, Any]:
    """As the `delta` of one chunk."""
    content, reasoning = "", ""
    calls: dict[int, dict[str, Any]] = {}
    for delta in deltas:
        if isinstance(delta, TextDelta):
            content += delta.text
        elif isinstance(delta, ReasoningDelta):
            reasoning += delta.text
        else:
            _add_to_call(calls, delta)
    said: dict[str, Any] = {"content": content} if content else {}
    if reasoning:
        # vLLM has renamed the field, and clients read one name or the other.
        said["reasoning"] = said["reasoning_content"] = reasoning
    if calls:
        said["tool_calls"] = list(calls.values())
    return said


def _add_to_call(calls: dict[int, dict[str, Any]], delta: ToolCallStart | ToolCallDelta) -> None:
    call = calls.setdefault(delta.index, {"index": delta.index, "function": {"arguments": ""}})
    if isinstance(delta, ToolCallStart):
        call |= {
            "id": delta.id,
            "type": "function",
            "function": {"name": delta.name, "arguments": ""},
        }
    else:
        call["function"]["arguments"] += delta.arguments


def _whole_message(said: dict[str, Any]) -> dict[str, Any]:
    if not said["content"] and ("reasoning" in said or "tool_calls" in said):
        said["content"] = None
    for call in said.get("tool_calls", ()):
        del call["index"]
    return said | {name: said.get(name) for name in ("reasoning", "reasoning_content")}
