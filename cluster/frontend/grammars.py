"""Plans a reply: the grammar that holds the model to its form, and the parser that reads it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from . import reasoning
from .errors import ApiError
from .formats import encode, read_format
from .grammar_checks import GrammarChecks
from .grammar_draft import GrammarDraft
from .message_parser import MessageParser
from .reasoning import ReasoningParser, Thinking, thinking_after
from .tool_parsers import CALL_FORMS, HERMES, LLAMA3, CallForm, ToolParser
from .tools import ToolUse, check_tools, choose_tools


@dataclass(frozen=True)
class OutputPlan:
    # For `Sampling.grammar`. Empty if the model is free.
    grammar: str
    # Tokens that the parser must see, so the detokenizer keeps them even if they are special.
    markers: frozenset[int]
    thinking: Thinking
    form: CallForm
    tool_use: ToolUse | None
    calls_in_prose: bool

    def new_parser(self) -> MessageParser:
        return MessageParser(
            None if self.thinking is Thinking.OVER else ReasoningParser(self.thinking),
            self.tool_use and ToolParser(self.form, self.tool_use, self.calls_in_prose),
        )


class OutputPlanner:
    def __init__(
        self,
        tool_call_parser: str | None,
        auto_tool_choice: bool,
        reasoning_parser: str | None,
        added_tokens: Mapping[str, int],
        vocab_size: int,
    ) -> None:
        self._token_ids = {text: id for text, id in added_tokens.items() if id < vocab_size}
        # A forced call needs no --tool-call-parser, since the grammar dictates its form.
        likeliest = HERMES if HERMES.opener in self._token_ids else LLAMA3
        self._form = CALL_FORMS[tool_call_parser] if tool_call_parser else likeliest
        self._auto_tool_choice = auto_tool_choice
        self._parses_reasoning = reasoning_parser is not None
        self._checks = GrammarChecks()

    async def plan(
        self,
        *,
        response_format: dict[str, Any] | None = None,
        structured_outputs: dict[str, Any] | None = None,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        chat_prompt: str | None = None,
    ) -> OutputPlan:
        """Takes the request's fields as plain JSON, and a chat's rendered prompt or its end."""
        answer = read_format(response_format, structured_outputs)
        use = choose_tools(check_tools(tools), tool_choice, parallel_tool_calls is not False)
        if use and not use.forced and not self._auto_tool_choice:
            raise ApiError(
                'tool_choice "auto", the default with tools, needs a server started with '
                f"--enable-auto-tool-choice and --tool-call-parser ({' or '.join(CALL_FORMS)}). "
                'Without them it may be "required", "none" or a named tool.',
                "tool_choice",
            )
        thinking = Thinking.OVER
        if self._parses_reasoning and chat_prompt is not None:
            thinking = thinking_after(chat_prompt)

        grammar = ""
        if answer or (use and (use.forced or any(tool.strict for tool in use.tools))):
            draft = GrammarDraft(self._token_ids, self._form).write(thinking, use, answer)
            param = "tools" if not answer or (use and use.forced) else answer.param
            grammar = await self._checks.check(encode(draft, param), param)
        markers = self._markers(thinking, use)
        return OutputPlan(grammar, markers, thinking, self._form, use, calls_in_prose=not answer)

    def _markers(self, thinking: Thinking, use: ToolUse | None) -> frozenset[int]:
        texts = [self._form.opener, self._form.closer] if use else []
        if thinking is not Thinking.OVER:
            texts += [reasoning.OPENER, reasoning.CLOSER]
        return frozenset(self._token_ids[text] for text in texts if text in self._token_ids)
