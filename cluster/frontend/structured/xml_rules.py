"""The Lark rules of calls in Qwen3-Coder's format."""

import json
import re

from ..errors import ApiError
from ..parsers.xml_scanner import FUNCTION_CLOSER, FUNCTION_OPENER, NAME, PARAMETER_OPENER
from ..parsers.xml_values import VALUE_END, ValueType, parameter_schema
from ..request import Tool, ToolChoice
from .formats import read_schema
from .json_schemas import ANNOTATIONS, LENIENT_ADVICE, Schema, leniency, resolved
from .lark import LarkGrammar, literal

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_END = json.dumps(f"{VALUE_END}\n")
_ANY_TEXT = ValueType({"type": "string"}, {})


class XmlCallRules:
    """Parameters come in the order of `properties`, as the keys of enforced JSON do."""

    def __init__(self, grammar: LarkGrammar) -> None:
        self._grammar = grammar

    def call(self, choice: ToolChoice) -> str:
        """A rule for one call of any of the tools."""
        calls = []
        for tool in choice.tools:
            if choice.is_forced or tool.strict:
                parameters = self._parameters(tool)
            else:
                parameters = f"({self._other_opener([])} {self._plain(_ANY_TEXT)})*"
            calls.append(f"{json.dumps(f'{FUNCTION_OPENER}{tool.name}>\n')} {parameters}")
        self._grammar.rules.append(f"call: ({' | '.join(calls)}) {json.dumps(FUNCTION_CLOSER)}")
        return "call"

    def _parameters(self, tool: Tool) -> str:
        given = tool.parameters or {"properties": {}}
        root = read_schema(given, "tools")
        schema = _object_schema(root, tool.name)
        listed, required = schema.get("properties", {}), schema.get("required", [])
        names = list(dict.fromkeys([*listed, *required]))

        def value(name: str) -> str:
            # The parser knows only the schema as it was given.
            kind = ValueType(parameter_schema(given, name), given)
            rule = self._plain(kind) if kind.is_plain else None
            return rule or f"{self._grammar.json_value(parameter_schema(root, name), root)} {_END}"

        rules = [
            f"({json.dumps(f'{PARAMETER_OPENER}{name}>\n')} {value(name)})"
            + "?" * (name not in required)
            for name in names
            if name in required or listed[name] is not False
        ]
        # A function has no use for invented arguments, unless its schema asks for them.
        if schema.get("additionalProperties", "properties" not in schema) is not False:
            rules.append(f"({self._other_opener(names)} {value('>')})*")
        return " ".join(rules)

    def _plain(self, kind: ValueType) -> str:
        """A lazy lexeme with the value's end, so that it stops at the first such end."""
        texts = list(map(literal, kind.words))
        for least, most in kind.lengths:
            # With no line feed in them, the first characters cannot begin an end that is too early.
            texts.append(rf"[^\n]{{{least}}}(?s:.{{0,{'' if most is None else most - least}}})")
        definition = f"/({'|'.join(texts)}){literal(VALUE_END)}/"
        return f'{self._grammar.named("text{}[lazy]", definition)} "\\n"'

    def _other_opener(self, taken: list[str]) -> str:
        name = f"/{NAME}/" + (f" & ~({' | '.join(map(json.dumps, taken))})" if taken else "")
        return self._grammar.named("TAG{}", f'{json.dumps(PARAMETER_OPENER)} ({name}) ">\\n"')


def _object_schema(root: Schema, tool: str) -> Schema:
    """The schema that lists the parameters. Raises ApiError for one that tags cannot follow."""
    schema = resolved(root, root) if root.keys() - ANNOTATIONS == {"$ref"} else root
    problem = "its parameters must be an object, with properties and a list of required names."
    match (
        isinstance(schema, dict) and {"type": "object", "properties": {}, "required": []} | schema
    ):
        case {"type": "object", "properties": dict(listed), "required": list(required)}:
            others = sorted(schema.keys() - ANNOTATIONS - _OBJECT_KEYWORDS)
            names = [*listed, *required]
            if others and "lenient" not in leniency(root):
                problem = f"its parameters have {others[0]:.80} at their root. {LENIENT_ADVICE}"
            elif not all(isinstance(name, str) and re.fullmatch(NAME, name) for name in names):
                problem = "a parameter's name must be 1 to 256 characters, with no <, > or newline."
            else:
                return schema
    raise ApiError(f"The tool {tool} cannot be enforced with qwen3_coder: {problem}", "tools")
