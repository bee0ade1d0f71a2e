"""Writing a conversation as the text that the model was trained on."""

import contextlib
import functools
import inspect
import itertools
from dataclasses import dataclass, replace
from typing import Any

import jinja2

from ....protos.errors import StartError
from ..errors import ApiError
from ..misspellings import refuse_misspelling
from ..parsers.channels.formats import GEMMA4, HARMONY, ChannelFormat
from ..parsers.reasoning import CLOSER, OPENER
from ..parsers.tool_calls import CallFormat
from ..request import Chat, Message, ReasoningHint, ToolCall
from ..tokenizer.control_tokens import SpecialTokenEscaper
from . import template_channels as channels
from .template_messages import MessageFormat, PlainMessage, plain_message
from .template_omissions import refuse_omissions
from .template_rewrites import with_alternating_roles, with_images_after_results, with_tools_as_text

_SAMPLE_TURNS = [{"role": role, "content": "a"} for role in ("user", "assistant", "user")]
# As coding agents begin a conversation.
_AGENT_ROLES = ("system", "system", "user", "user", "system")
_SAMPLE_ARGUMENTS = {"city": "Oslo"}
_SAMPLE_ID = "call_0123456789abcdef"
_SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "f",
        "description": "a",
        "parameters": {"type": "object", "properties": {}},
    },
}
_SAMPLE_CALL = [
    Message("user", "a"),
    Message("assistant", tool_calls=(ToolCall(_SAMPLE_ID, "f", _SAMPLE_ARGUMENTS),)),
    Message("tool", "a", tool_call_id=_SAMPLE_ID),
]


@dataclass(frozen=True)
class _Words:
    """What a template's code holds. Its prose and its comments do not count."""

    names: frozenset[str]
    strings: frozenset[str]


class ChatTemplate:
    """The tokenizer's template, or `override` in its place."""

    def __init__(
        self,
        tokenizer: Any,
        override: str | None,
        call_format: CallFormat | None,
        channel_format: ChannelFormat | None,
        defaults: dict[str, Any],
    ) -> None:
        """`call_format` is that of --tool-call-parser; `defaults` are the server's variables."""
        self._tokenizer = tokenizer
        self._call_format = call_format
        self._channel_format = channel_format
        self._override = override
        self._defaults = defaults
        # Passed as keywords, these would steer transformers and never reach the template.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*parameters, "self", "messages", "conversations"}
        self._compile()
        self._check_defaults()
        self._format = functools.cache(self._find_format)
        self._refuses_free_order = functools.cache(self._try_free_order)
        self._drops_result_images = functools.cache(self._try_result_images)
        self._joins_replies = functools.cache(self._try_two_replies)
        self._escape = SpecialTokenEscaper(self._control_tokens()).escape

    @property
    def default(self) -> str | None:
        """The template of a chat without tools."""
        template = self._override or self._tokenizer.chat_template
        return template.get("default") if isinstance(template, dict) else template

    def source(self, chat: Chat) -> str:
        try:
            return self._tokenizer.get_chat_template(self._override, _definitions(chat))
        except ValueError:
            raise ApiError(
                "This model has no chat template. Start the server with --chat-template, "
                "or use /v1/completions.",
                "messages",
            ) from None

    def messages(self, chat: Chat, source: str) -> list[PlainMessage]:
        """Only the assistant's own turns keep their special tokens.

        With a channel format they do not: its parser returns none, so what looks like one is text.
        """
        format = self._format(source)
        plain = (plain_message(message, format) for message in chat.messages)
        verbatim = None if self._channel_format else "assistant"
        return [each if each["role"] == verbatim else self._escaped(each) for each in plain]

    def render(self, chat: Chat, messages: list[PlainMessage], source: str) -> str:
        """Refuses a chat of which the template would leave a part out."""
        template = functools.partial(
            self._apply,
            documents=self._escape(chat.documents),
            chat_template=source,
            add_generation_prompt=chat.add_generation_prompt,
            continue_final_message=chat.continue_final_message,
            **self._defaults | self._escape(self._variables(chat, source)),
        )
        knows_tools = _knows_tools(source)

        def apply(messages: list[PlainMessage], tools: Any) -> str:
            takes_parts = isinstance(messages[0]["content"], list)
            if self._call_format and not knows_tools:
                messages, tools = with_tools_as_text(messages, tools, self._call_format), None
            if self._channel_format is HARMONY:
                messages, tools = channels.harmony_messages(messages), channels.harmony_tools(tools)
            elif self._channel_format is GEMMA4 and self._joins_replies(source):
                messages = channels.with_preambles_apart(messages)
            elif self._channel_format is GEMMA4:
                messages = channels.with_preambles_as_reasoning(messages)
            if takes_parts and self._drops_result_images(source):
                messages = with_images_after_results(messages)
            if self._refuses_free_order(source, takes_parts):
                messages = with_alternating_roles(messages)
            return template(messages, tools)

        tools = self._escape(_definitions(chat))
        text = apply(messages, tools)
        # A call that is forced by name, or none at all, needs no description of the tools.
        chooses = chat.tool_choice is not None and chat.tool_choice.mode != "named"
        refuse_omissions(apply, messages, tools, chooses, knows_tools)
        return text

    def _escaped(self, message: PlainMessage) -> PlainMessage:
        content, role = message["content"], message["role"]
        if isinstance(content, str):
            content = self._escape(content)
        else:
            content = [self._escape(part) if part["type"] == "text" else part for part in content]
        return self._escape(message | {"content": ""}) | {"role": role, "content": content}

    def _apply(self, messages: list[PlainMessage], tools: Any, /, **options: Any) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=tools, tokenize=False, **options
            )
        except Exception as error:
            # A template is a program, and may fail in any way on an unexpected conversation.
            message = f"The chat template refuses these messages: {error!s:.300}"
            raise ApiError(message, "messages") from None

    def _variables(self, chat: Chat, source: str) -> dict[str, Any]:
        variables, names = chat.template_kwargs, _words(source).names
        self._check_variables(variables, names, "chat_template_kwargs")
        if chat.documents and "documents" not in names:
            raise ApiError("This model's chat template has no use for documents.", "documents")
        if self._channel_format is HARMONY:
            chat = channels.with_harmony_effort(chat)
        elif self._channel_format is GEMMA4:
            chat = channels.with_effort_as_switch(chat)
        hinted = _hinted_variables(chat.reasoning_hint, names)
        return hinted | _reasoning_variables(chat.reasoning_effort, source) | variables

    def _check_variables(
        self, variables: dict[str, Any], names: frozenset[str], param: str
    ) -> None:
        if taken := self._reserved.intersection(variables):
            raise ApiError(f"{param} may not set {', '.join(sorted(taken))}.", param)
        # Short names are those of loops and macros, which a client would only resemble by chance.
        options = {name for name in names if "_" in name} - self._reserved
        unused = {name: value for name, value in variables.items() if name not in names}
        refuse_misspelling(unused, options - variables.keys(), param)

    def _check_defaults(self) -> None:
        try:
            names = _words(self.default or "").names
            self._check_variables(self._defaults, names, "--default-chat-template-kwargs")
        except ApiError as error:
            raise StartError(str(error)) from None

    def _find_format(self, source: str) -> MessageFormat:
        """The first in which the template takes a tool call, and writes its arguments as JSON."""
        has_developer_role = "developer" in _words(source).strings
        for as_string, short_ids in itertools.product((False, True), repeat=2):
            format = MessageFormat(has_developer_role, as_string, short_ids)
            messages = [plain_message(message, format) for message in _SAMPLE_CALL]
            with contextlib.suppress(ApiError):
                text = self._apply(messages, [_SAMPLE_TOOL], chat_template=source)
                if repr(_SAMPLE_ARGUMENTS) not in text:
                    return replace(format, needs_mapping=not self._takes_text(format, source))
        return MessageFormat(has_developer_role)

    def _takes_text(self, format: MessageFormat, source: str) -> bool:
        """Whether the template takes a call whose arguments were cut off."""
        question, _, result = _SAMPLE_CALL
        call = Message("assistant", tool_calls=(ToolCall(_SAMPLE_ID, "f", '{"city": "Os'),))
        messages = [plain_message(message, format) for message in (question, call, result)]
        with contextlib.suppress(ApiError):
            return bool(self._apply(messages, [_SAMPLE_TOOL], chat_template=source))
        return False

    def _try_result_images(self, source: str) -> bool:
        """Whether the template leaves out the images of a tool's message."""
        text = [{"type": "text", "text": "a"}]
        with contextlib.suppress(ApiError):
            prompts = {
                self._apply([{"role": "tool", "content": parts}], None, chat_template=source)
                for parts in (text, [*text, {"type": "image"}])
            }
            return len(prompts) == 1
        return False

    def _try_free_order(self, source: str, takes_parts: bool) -> bool:
        """Whether the template refuses or drops messages that it shows once they alternate."""
        texts = [f"sample_{index}" for index in range(len(_AGENT_ROLES))]
        sample = [
            {"role": role, "content": [{"type": "text", "text": text}] if takes_parts else text}
            for role, text in zip(_AGENT_ROLES, texts, strict=True)
        ]

        def shows(messages: list[PlainMessage]) -> bool:
            with contextlib.suppress(ApiError):
                prompt = self._apply(messages, None, chat_template=source)
                return all(text in prompt for text in texts)
            return False

        return not shows(sample) and shows(with_alternating_roles(sample))

    def _try_two_replies(self, source: str) -> bool:
        """Whether the template makes one turn of the assistant's messages in a row."""
        replies = [{"role": "assistant", "content": text} for text in ("first_", "second")]
        with contextlib.suppress(ApiError):
            prompt = self._apply([_SAMPLE_TURNS[0], *replies], None, chat_template=source)
            return "first_second" in prompt
        return False

    def _control_tokens(self) -> set[str]:
        """The special tokens, and any other added ones with which the template marks turns."""
        turns = ""
        with contextlib.suppress(ApiError):
            turns = self._apply(_SAMPLE_TURNS, None, chat_template=self.default)
        added = self._tokenizer.added_tokens_decoder.values()
        tags = {token.content for token in added if token.content.startswith(("<", "["))}
        marks = {tag for tag in tags - {OPENER, CLOSER} if tag in turns}
        marks.update(self._channel_format.tags if self._channel_format else ())
        return marks.union(token.content for token in added if token.special)

    def _compile(self) -> None:
        """Finds a broken template at the start, and spares the first request the wait."""
        if self.default is None:
            return
        try:
            self._tokenizer.apply_chat_template(
                [{"role": "user", "content": ""}], chat_template=self.default, tokenize=False
            )
        except jinja2.TemplateSyntaxError as error:
            raise StartError(
                f"The chat template is broken in line {error.lineno}: {error.message} "
                "Give a valid one with --chat-template."
            ) from None
        except Exception:
            # It compiled, and only dislikes this conversation.
            return


def _definitions(chat: Chat) -> list[dict[str, Any]] | None:
    return [tool.definition for tool in chat.tools] or None


@functools.cache
def _words(source: str) -> _Words:
    try:
        tokens = [(kind, text) for _, kind, text in jinja2.Environment().lex(source)]
    except jinja2.TemplateSyntaxError as error:
        message = f"The chat template is broken in line {error.lineno}: {error.message}"
        raise ApiError(message, "messages") from None
    names = frozenset(text for kind, text in tokens if kind == "name")
    return _Words(names, frozenset(text[1:-1] for kind, text in tokens if kind == "string"))


def _knows_tools(source: str) -> bool:
    words = _words(source)
    return not {"tools", "tool_calls"}.isdisjoint(words.names | words.strings)


def _hinted_variables(hint: ReasoningHint, names: frozenset[str]) -> dict[str, Any]:
    given = {"enable_thinking": hint.enabled, "reasoning_effort": hint.effort}
    return {name: value for name, value in given.items() if name in names and value is not None}


def _reasoning_variables(effort: str | None, source: str) -> dict[str, Any]:
    names = _words(source).names
    if not effort:
        return {}
    if "reasoning_effort" in names:
        return {"reasoning_effort": effort}
    if effort == "none" and "enable_thinking" in names:
        return {"enable_thinking": False}
    if effort == "none" and OPENER not in source:
        return {}
    message = "This model's chat template has no use for reasoning_effort."
    raise ApiError(message, "reasoning_effort")
