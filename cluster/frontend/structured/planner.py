"""Plans a reply: the grammar that holds the model to its form, and the parser that reads it."""

from collections.abc import Mapping
from dataclasses import dataclass

from ..errors import ApiError
from ..offload import ThreadPools, json_size
from ..parsers import reasoning
from ..parsers.channels.formats import CHANNEL_FORMATS, GEMMA4, HARMONY, ChannelFormat
from ..parsers.channels.parser import ChannelParser, markers_of
from ..parsers.message import MessageParser
from ..parsers.reasoning import ReasoningParser, ReasoningState
from ..parsers.tool_calls import CALL_FORMATS, HERMES, LLAMA3, CallFormat, ToolParser
from ..request import Chat, GenerationRequest, OutputFormat, ToolChoice
from .compiler import GrammarCompiler
from .formats import encode
from .gemma4_rules import gemma4_reply
from .grammar_builder import GrammarBuilder
from .harmony_rules import harmony_reply
from .lark import LarkGrammar

_REPLY_RULES = {HARMONY: harmony_reply, GEMMA4: gemma4_reply}
_TOOL_CALL_PARSERS = [*CALL_FORMATS, *(each.tool_call_parser for each in CHANNEL_FORMATS)]


@dataclass(frozen=True)
class OutputPlan:
    # In llguidance's JSON form. Empty if the model is free.
    grammar: str
    # What the parser looks for, and those of them that are tokens: the detokenizer keeps these
    # even if they are special.
    tags: tuple[str, ...]
    tag_tokens: frozenset[int]
    # With a channel format the parser gets a marker in place of each of those tokens.
    channel_format: ChannelFormat | None
    markers: Mapping[int, str]
    reasoning: ReasoningState
    call_format: CallFormat
    tool_choice: ToolChoice | None
    # Whether the content is held to a format, and whether that is JSON.
    has_format: bool
    is_json: bool

    def new_parser(self) -> MessageParser | ChannelParser | None:
        """None if all that the model writes is content."""
        if self.channel_format:
            return self.channel_format.new_parser(self.reasoning, self.tool_choice)
        choice, reasoning = self.tool_choice, None
        if self.reasoning is not ReasoningState.OVER:
            reasoning = ReasoningParser(self.reasoning, choice and self.call_format.opener)
        tools = choice and ToolParser(self.call_format, choice, not self.has_format)
        return MessageParser(reasoning, tools) if reasoning or tools else None


class OutputPlanner:
    def __init__(
        self,
        tool_call_parser: str | None,
        reasoning_parser: str | None,
        added_tokens: Mapping[str, int],
        vocab_size: int,
        pools: ThreadPools,
        channel_format: ChannelFormat | None = None,
    ) -> None:
        """`channel_format` takes the place of both parsers."""
        self._channel_format = channel_format
        self._pools = pools
        self._token_ids = {text: id for text, id in added_tokens.items() if id < vocab_size}
        # A forced call needs no --tool-call-parser, since the grammar dictates its format.
        likeliest = HERMES if HERMES.opener in self._token_ids else LLAMA3
        self._call_format = CALL_FORMATS.get(tool_call_parser or "", likeliest)
        self._parses_calls = bool(tool_call_parser or channel_format)
        self._parses_reasoning = bool(reasoning_parser or channel_format)
        self._compiler = GrammarCompiler(self._token_ids, vocab_size)

    async def plan(self, request: GenerationRequest, state: ReasoningState) -> OutputPlan:
        """`state` is where the request's prompt leaves a model that reasons."""
        answer = request.output_format
        chat = request.input if isinstance(request.input, Chat) else None
        choice = chat.tool_choice if chat else None
        if choice and not choice.is_forced and not self._parses_calls:
            raise ApiError(
                'tool_choice "auto", the default with tools, needs a server started with '
                "--enable-auto-tool-choice and --tool-call-parser "
                f"({' or '.join(_TOOL_CALL_PARSERS)}). "
                "Without them it may force a call, or allow none.",
                "tool_choice",
            )
        if not self._parses_reasoning:
            state = ReasoningState.OVER
        channels = self._channel_format if chat else None
        tags = channels.tags if channels else self._tags(state, choice)
        tag_tokens = [self._token_ids[tag] for tag in tags if tag in self._token_ids]
        # A channel format has no text for a call that is not made, so "none" is enforced too.
        allowed = len(choice.tools) if choice else 0
        is_narrowed = bool(chat and (choice or channels) and allowed < len(chat.tools))
        return OutputPlan(
            grammar=await self._grammar(channels, state, choice, answer, is_narrowed),
            tags=tags,
            tag_tokens=frozenset(tag_tokens),
            channel_format=channels,
            markers=dict(zip(tag_tokens, markers_of(tags), strict=True)) if channels else {},
            reasoning=state,
            call_format=self._call_format,
            tool_choice=choice,
            has_format=answer is not None,
            is_json=answer is not None and answer.schema is not None,
        )

    async def _grammar(
        self,
        channels: ChannelFormat | None,
        state: ReasoningState,
        choice: ToolChoice | None,
        answer: OutputFormat | None,
        is_narrowed: bool,
    ) -> str:
        """`is_narrowed` is whether the prompt describes tools that the model may not call."""
        is_forced, tools = (choice.is_forced, choice.tools) if choice else (False, ())
        if not (answer or is_forced or is_narrowed or any(tool.strict for tool in tools)):
            return ""
        param = "tools" if not answer or is_forced else answer.param

        def build() -> list[bytes]:
            if channels:
                grammar = LarkGrammar(self._token_ids)
                start = _REPLY_RULES[channels](grammar, state, choice, answer)
                return [encode(grammar.whole(start), param)]
            builder = GrammarBuilder(self._token_ids, self._call_format)
            whole = builder.build(state, choice, answer)
            return [encode(each, param) for each in (*builder.without_leniency(), whole)]

        size = json_size(
            [answer and (answer.schema or answer.grammar), [t.parameters for t in tools]]
        )
        sources = await self._pools.run(size, build)
        return [await self._compiler.compile(source, param) for source in sources][-1]

    def _tags(self, state: ReasoningState, choice: ToolChoice | None) -> tuple[str, ...]:
        tags = [self._call_format.opener, self._call_format.closer] if choice else []
        if state is not ReasoningState.OVER:
            tags += [reasoning.OPENER, reasoning.CLOSER]
        return tuple(filter(None, tags))
