"""Writes the llguidance grammar of a whole reply: reasoning, then an answer or tool calls."""

import json
from collections.abc import Mapping
from typing import Any

from ..parsers import reasoning
from ..parsers.reasoning import ReasoningState
from ..parsers.tool_calls import CallFormat
from ..request import OutputFormat, ToolChoice
from .formats import arguments_schema, with_options
from .json_schemas import embedded, leniency
from .lark import ANYTHING, LarkGrammar, literal, text_without
from .xml_rules import XmlCallRules


class GrammarBuilder:
    """For the formats whose tags are text to a parser."""

    def __init__(self, token_ids: Mapping[str, int], call_format: CallFormat) -> None:
        self._grammar = LarkGrammar(token_ids)
        self._call_format = call_format
        # The schemas that share one part, and so its options.
        self._joined: list[dict[str, Any]] = []

    def build(
        self, state: ReasoningState, choice: ToolChoice | None, answer: OutputFormat | None
    ) -> dict[str, Any]:
        if choice is None:
            assert answer is not None
            body = self._grammar.part("answer", answer)
        elif self._call_format.closer:
            body = self._tagged_calls(choice, answer)
        else:
            body = self._bare_calls(choice, answer)
        if choice is None and state is ReasoningState.OVER:
            return {"grammars": self._grammar.parts}
        return self._grammar.whole(f"{self._reasoning_rule(state)} ({body})")

    def without_leniency(self) -> list[dict[str, Any]]:
        """Grammars of the schemas that share a part with a more lenient one, each kind by itself.

        What compiles with a schema's own options is enforced alike with more lenient ones.
        """
        kinds: dict[tuple[str, ...], list[dict[str, Any]]] = {}
        for index, schema in enumerate(self._joined):
            kinds.setdefault(tuple(leniency(schema)), []).append(embedded(schema, str(index)))
        return [
            {
                "grammars": [
                    {"json_schema": {"anyOf": each, "x-guidance": dict.fromkeys(kind, True)}}
                ]
            }
            for kind, each in kinds.items()
            if len(kinds) > 1
        ]

    def _reasoning_rule(self, state: ReasoningState) -> str:
        if state is ReasoningState.OVER:
            return ""
        rest = f"{self._text_through('reasoning', reasoning.CLOSER)} {json.dumps(reasoning.GAP)}"
        return (
            rest
            if state is ReasoningState.OPEN
            else f"({self._grammar.tag(reasoning.OPENER)} {rest})?"
        )

    def _tagged_calls(self, choice: ToolChoice, answer: OutputFormat | None) -> str:
        opener, closer = (
            self._grammar.tag(self._call_format.opener),
            self._grammar.tag(self._call_format.closer),
        )
        if self._call_format.is_xml:
            call = XmlCallRules(self._grammar).call(choice)
        else:
            call = self._grammar.part("call", self._calls_schema(choice))
        more = f'("\\n" {opener} opened_call)*' if choice.parallel else ""
        self._grammar.rules.append(f'opened_call: "\\n" {call} "\\n" {closer}')
        calls = f"opened_call {more}"
        if choice.is_forced:
            return f"{opener} {calls}"
        if answer:
            return f"{opener} {calls} | {self._grammar.part('answer', answer)}"
        openers = self._call_format.openers
        self._grammar.rules.append(f"PROSE: {text_without(*openers)}")
        return f"{self._text_through('preface', *openers)} {calls} | PROSE"

    def _bare_calls(self, choice: ToolChoice, answer: OutputFormat | None) -> str:
        tag = (
            f"{self._grammar.tag(self._call_format.opener)}?"
            if self._call_format.opener in self._grammar.token_ids
            else ""
        )
        calls_schema = self._calls_schema(choice)
        if not choice.is_forced and answer and answer.schema and calls_schema.schema:
            # Both open with a brace, and llguidance cannot be in two parts at once.
            self._joined.append(answer.schema)
            either = [embedded(answer.schema, "answer"), *calls_schema.schema["anyOf"]]
            options = calls_schema.schema["x-guidance"] | answer.schema["x-guidance"]
            schema = {"anyOf": either, "x-guidance": options}
            return f"{tag} {self._grammar.part('answer', OutputFormat(answer.param, schema))}"
        call = self._grammar.part("call", calls_schema)
        calls = f'{tag} {call} ("; " {call})*' if choice.parallel else f"{tag} {call}"
        if choice.is_forced:
            return calls
        if answer:
            return f"{calls} | {self._grammar.part('answer', answer)}"
        # What the parser would take for a call, or for reasoning that a call could follow.
        not_prose = rf"/(\s|\{{|{literal(reasoning.OPENER)}){ANYTHING}/"
        self._grammar.rules.append(
            f"PROSE: {text_without(self._call_format.opener)} & ~{not_prose}"
        )
        return f"{calls} | PROSE"

    def _calls_schema(self, choice: ToolChoice) -> OutputFormat:
        key = self._call_format.arguments_key
        calls, options = [], {}
        for index, tool in enumerate(choice.tools):
            arguments = arguments_schema(tool, choice)
            if choice.is_forced or tool.strict:
                self._joined.append(arguments)
            options |= leniency(arguments)
            properties = {"name": {"const": tool.name}, key: embedded(arguments, f"tool{index}")}
            calls.append(
                {
                    "type": "object",
                    "properties": properties,
                    "required": ["name", key],
                    "additionalProperties": False,
                }
            )
        return OutputFormat("tools", with_options({"anyOf": calls, "x-guidance": options}))

    def _text_through(self, name: str, tag: str, *banned: str) -> str:
        """A rule for any text up to the first `tag`, and the tag. The text has none of `banned`."""
        if tag in self._grammar.token_ids:
            # The parser reads text, so it would take the tag spelled in other tokens for the tag.
            self._grammar.rules.append(f"{name.upper()}: {text_without(tag, *banned)}")
            return f"{name.upper()} {self._grammar.tag(tag)}"
        others = f" & {text_without(*banned)}" if banned else ""
        self._grammar.rules.append(f"{name}[lazy]: /{ANYTHING}{literal(tag)}/{others}")
        return name
