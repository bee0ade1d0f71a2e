"""Turning one sequence's tokens into text, reasoning, tool calls, logprobs and a finish reason."""

from ....protos.sampling_pb2 import Sampling
from ....protos.scheduler_pb2 import Finish
from ..client.request_state import SequenceState
from ..events import (
    ChoiceOutput,
    Delta,
    FinishReason,
    OutputLogprobs,
    PromptOutput,
    TextDelta,
    ToolCallStart,
)
from ..inputs.prompts import Prompt
from ..request import Chat, GenerationRequest
from ..structured.planner import OutputPlan
from ..tokenizer.detokenizer import Detokenizer
from ..tokenizer.vocabulary import Vocabulary
from .stops import StopRules, StopStrings

_FINISH_REASONS: dict[int, FinishReason] = {
    Finish.STOP: "stop",
    Finish.LENGTH: "length",
    Finish.ABORTED: "abort",
}


class _TextRules:
    """How the tokens of a request's choices become text."""

    def __init__(
        self,
        request: GenerationRequest,
        sampling: Sampling,
        plan: OutputPlan,
        vocabulary: Vocabulary,
    ) -> None:
        params = request.sampling
        self.bytes_of = vocabulary.bytes_of
        self.new_parser = plan.new_parser
        skipped = (
            vocabulary.special - plan.tag_tokens if params.skip_special_tokens else frozenset()
        )
        texts = {token: vocabulary.special_texts[token] for token in skipped if params.stop}
        self.has_markers = bool(plan.markers)
        if self.has_markers:
            skipped = skipped.union(plan.markers)
            texts |= zip(plan.markers, plan.tags, strict=True)
        # The tokens that add nothing to the text.
        self.hidden = skipped
        if not params.include_stop_str_in_output:
            self.hidden = skipped.union(sampling.stop_tokens)
        self.stops = StopRules(params, texts, plan.tags, plan.markers, plan.is_json)
        self.min_tokens = sampling.min_tokens
        self.stop_token_ids = params.stop_token_ids
        self.has_logprobs = params.logprobs is not None
        # A raw prompt is continued, and a format spells out every character.
        self.drops_prefix_space = (
            vocabulary.adds_prefix_space
            and isinstance(request.input, Chat)
            and not (request.input.continue_final_message or request.output_format)
        )


class OutputProcessor:
    """A token passes the detokenizer, the stop strings of the output, the parser if there is one,
    and the stop strings of the content."""

    def __init__(
        self,
        index: int,
        sequence: SequenceState,
        first_choice: SequenceState,
        prompt: Prompt,
        rules: _TextRules,
    ) -> None:
        """`first_choice` is of the same prompt, and alone is sent the prompt's logprobs."""
        self.sequence = sequence
        self._index = index
        self._first_choice = first_choice
        self._rules = rules
        self._prompt: PromptOutput | None = PromptOutput(
            first_choice.request.prompt,
            first_choice.prompt_logprobs,
            prompt.text,
            prompt.text_offsets,
        )
        self._detokenizer = Detokenizer(rules.bytes_of, rules.hidden, prompt.unfinished_character)
        self._parser = rules.new_parser()
        self._output_stops = rules.stops.in_output()
        self._content_stops = rules.stops.in_content()
        self._stops = [each for each in (self._output_stops, self._content_stops) if each]
        # Text is held back and cut, so the tokens' offsets are measured apart from it.
        self._offsets = Detokenizer(rules.bytes_of, rules.hidden, prompt.unfinished_character)
        self._offset = 0

        # Tokens processed so far. Any that the model added after a stop string never are.
        self.length = 0
        self.reasoning_tokens = 0
        self._taken = 0
        # The length at the last content, or None if the next content follows something else.
        self._content_end: int | None = None if self._parser else 0
        self._deltas: list[Delta] = []
        self._awaits_first_text = rules.drops_prefix_space
        self._has_prefix_space = self._has_calls = False
        self.finish_reason: FinishReason | None = None
        self._stop_reason: str | int | None = None

    @property
    def awaits_prompt_logprobs(self) -> bool:
        return not self.length and not self._first_choice.has_prompt_logprobs()

    def process(self, limit: int) -> bool:
        """Takes up to `limit` of the tokens that have come, and says whether more are waiting."""
        sequence, add, parser = self.sequence, self._detokenizer.add, self._parser
        tokens = sequence.output[self.length : self.length + limit]
        # One by one where it matters at which token a text, or the reasoning, ends.
        surrogates = self._rules.stops.surrogates
        if (
            self._stops
            or surrogates
            or (parser and (parser.may_reason or self._rules.has_logprobs))
        ):
            for token in tokens:
                self.length += 1
                may_reason = parser and parser.may_reason
                self._add_text(surrogates.get(token) or add(token), None)
                if parser and may_reason and parser.has_reasoned:
                    self.reasoning_tokens = self.length
                if self.finish_reason:
                    return False
        else:
            self.length += len(tokens)
            self._add_text("".join(map(add, tokens)), None)
        if self.length < len(sequence.output):
            return True
        if sequence.finish and sequence.finish.reason in _FINISH_REASONS:
            if self.length and sequence.output[-1] in self._rules.stop_token_ids:
                self._stop_reason = sequence.output[-1]
            self._add_text(self._detokenizer.flush(), _FINISH_REASONS[sequence.finish.reason])
        return False

    def take(self) -> ChoiceOutput:
        """All that was processed since the last call."""
        deltas, self._deltas = self._deltas, []
        prompt, self._prompt = self._prompt, None
        if prompt:
            prompt.cached_tokens = self._first_choice.cached_tokens
        tokens, logprobs = self.sequence.output[self._taken : self.length], None
        if self._rules.has_logprobs:
            # Logprobs spell their tokens out, so they wait as long as the text does.
            if not self.finish_reason and any(stops.held for stops in self._stops):
                tokens = []
            logprobs = self._logprobs(tokens)
        self._taken += len(tokens)
        reason = self.finish_reason
        spans = self.sequence.weight_versions.spans(self.length) if reason else ()
        return ChoiceOutput(
            self._index, deltas, tokens, logprobs, prompt, reason, self._stop_reason, spans
        )

    def _add_text(self, text: str, ending: FinishReason | None) -> None:
        """`ending` comes with the last text."""
        if self._awaits_first_text and text:
            self._awaits_first_text, self._has_prefix_space = False, text[0] == " "
            text = text.removeprefix(" ")
        self.finish_reason = ending
        if self._output_stops:
            text = self._until_stop(self._output_stops, text, ending)
            # A parser that reads markers drops the other surrogates itself.
            text = text if self._rules.has_markers else self._rules.stops.visible(text)
        if self._parser:
            self._add_parsed(self._parser.feed(text, self.finish_reason))
        else:
            self._add_content(text, self.finish_reason)

    def _add_parsed(self, deltas: list[Delta]) -> None:
        stops, ending = self._content_stops, self.finish_reason
        for delta in deltas:
            if isinstance(delta, TextDelta):
                self._add_content(delta.text, None)
            else:
                self._has_calls |= isinstance(delta, ToolCallStart)
                self._deltas.append(delta)
                self._content_end = None
            if stops and stops.found is not None:
                break
        else:
            self._add_content("", ending)
        if self.finish_reason == "stop" and self._has_calls:
            self.finish_reason = "tool_calls"

    def _add_content(self, text: str, ending: FinishReason | None) -> None:
        if self._content_stops:
            text = self._until_stop(self._content_stops, text, ending)
        if text and self._rules.has_logprobs:
            self._deltas.append(TextDelta(text, self._take_positions(text)))
        elif text:
            self._deltas.append(TextDelta(text))

    def _take_positions(self, content: str) -> range:
        """Tags and the gaps around them belong to no delta, so a text's start is counted back."""
        start = self._content_end
        if start is None:
            start, missing = self.length, len(content.encode())
            while start and missing > 0:
                start -= 1
                if (token := self.sequence.output[start]) not in self._rules.hidden:
                    missing -= len(self._rules.bytes_of(token))
        self._content_end = self.length
        return range(start, self.length)

    def _until_stop(self, stops: StopStrings, text: str, ending: FinishReason | None) -> str:
        text = stops.add(text, self.length > self._rules.min_tokens, ending is not None)
        if stops.found is not None:
            self.finish_reason, self._stop_reason = "stop", stops.found
        return text

    def _logprobs(self, tokens: list[int]) -> OutputLogprobs:
        rules, received = self._rules, self.sequence.logprobs
        logprobs = received[: len(tokens)]
        del received[: len(tokens)]
        text, offsets = self._offsets.lay_out(tokens, self._offset)
        self._offset += len(text)
        token_bytes = [b"" if token in rules.hidden else rules.bytes_of(token) for token in tokens]
        if self._has_prefix_space and tokens:
            first = next(index for index, data in enumerate(token_bytes) if data)
            self._has_prefix_space, token_bytes[first] = False, token_bytes[first][1:]
        if isinstance(self._stop_reason, str):
            held = rules.stops.visible("".join(stops.held for stops in self._stops))
            _cut_end(token_bytes, len(held.encode()) + len(self._detokenizer.pending))
        return OutputLogprobs(logprobs, token_bytes, offsets)


def output_processors(
    request: GenerationRequest,
    prompts: list[Prompt],
    sequences: list[SequenceState],
    plan: OutputPlan,
    vocabulary: Vocabulary,
) -> list[OutputProcessor]:
    """One for each sequence. They keep nothing of `request`, which may hold megabytes of images."""
    rules, n = (
        _TextRules(request, sequences[0].request.sampling, plan, vocabulary),
        request.sampling.n,
    )
    return [
        OutputProcessor(index, sequence, sequences[index - index % n], prompts[index // n], rules)
        for index, sequence in enumerate(sequences)
    ]


def _cut_end(parts: list[bytes], count: int) -> None:
    for index in reversed(range(len(parts))):
        if count <= 0:
            return
        part = parts[index]
        parts[index], count = part[: max(len(part) - count, 0)], count - len(part)
