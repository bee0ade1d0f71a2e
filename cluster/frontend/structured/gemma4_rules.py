"""The Lark rules of a reply of Gemma 4."""

import json
import re
from typing import Any

from ..errors import ApiError
from ..parsers.channels import gemma4
from ..parsers.reasoning import ReasoningState
from ..request import OutputFormat, Tool, ToolChoice
from .formats import arguments_schema
from .json_schemas import ANNOTATIONS, Schema, resolved
from .lark import LarkGrammar

_WORD = r'[^\x00-\x20:,{}\[\]"]+'
_BARE_KEY = f"{_WORD}( {_WORD})*"
_INTEGER = "-?(0|[1-9][0-9]*)"
_SCALARS = {
    "null": '"null"',
    "boolean": '("true" | "false")',
    "integer": f"/{_INTEGER}/",
    "number": rf"/{_INTEGER}(\.[0-9]+)?([eE][+-]?[0-9]+)?/",
}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
# The keywords that constrain the values of one type alone.
_KEYWORDS = {
    "null": set(),
    "boolean": set(),
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "minItems", "maxItems"},
    "object": {"properties", "required", "additionalProperties"},
}
_TYPED_KEYWORDS = set[str]().union(*_KEYWORDS.values())
_TYPE_NAMES = {str: {"string"}, bool: {"boolean"}, type(None): {"null"}, int: {"integer", "number"}}
_ANY_VALUE: Schema = {"type": ["null", "boolean", "number", "string", "array", "object"]}


def gemma4_reply(
    grammar: LarkGrammar,
    state: ReasoningState,
    choice: ToolChoice | None,
    answer: OutputFormat | None,
) -> str:
    """The rule of a whole reply."""
    tag, text = grammar.tag, grammar.any_text()
    reasoning = "" if state is ReasoningState.OVER else f"{text} {tag(gemma4.CHANNEL_CLOSER)}"
    if state is ReasoningState.POSSIBLE:
        reasoning = f"({tag(gemma4.CHANNEL_OPENER)} {reasoning})?"
    if choice is None:
        return f"{reasoning} {grammar.part('answer', answer) if answer else text}"
    grammar.rules.append(f"any_value: {_ValueRules(grammar, _ANY_VALUE).rule()}")
    each = " | ".join(
        f"{json.dumps(gemma4.CALL_PREFIX + tool.name)} "
        + _ValueRules(grammar, _object_schema(tool, choice)).rule()
        for tool in choice.tools
    )
    call = grammar.named("call{}", f"{tag(gemma4.CALL_OPENER)} ({each}) {tag(gemma4.CALL_CLOSER)}")
    calls = f"{call}+" if choice.parallel else call
    if choice.is_forced:
        return f"{reasoning} {calls}"
    if answer:
        return f"{reasoning} ({calls} | {grammar.part('answer', answer)})"
    return f"{reasoning} {text} ({calls})?"


def _object_schema(tool: Tool, choice: ToolChoice) -> Schema:
    schema = arguments_schema(tool, choice)
    if schema["type"] != "object":
        problem = 'its parameters must have the type "object".'
        raise ApiError(f"The tool {tool.name} cannot be enforced with gemma4: {problem}", "tools")
    return schema


class _ValueRules:
    """The values of one tool's schema, as the model was trained to write them.

    What these rules cannot express is left to llguidance, and so written as JSON. The methods that
    may return None do so for such a schema.
    """

    def __init__(self, grammar: LarkGrammar, root: Schema) -> None:
        self._grammar = grammar
        self._root = root
        self._quote = grammar.tag(gemma4.QUOTE)
        # The rules of schemas that may hold themselves, by the identity of each schema.
        self._recursive: dict[int, str] = {}
        self._undefined: list[Any] = []

    def rule(self) -> str:
        root = self._root
        if root.keys() - ANNOTATIONS == {"$ref", "type"}:
            target = resolved(root, root)
            root = target if isinstance(target, dict) and target.get("type") == "object" else root
        rule = self._value(root)
        while self._undefined:
            schema = self._undefined.pop()
            self._grammar.rules.append(f"{self._recursive[id(schema)]}: {self._value(schema)}")
        return rule

    def _value(self, schema: Any) -> str:
        native = self._native({} if schema is True else schema)
        return native or self._grammar.json_value(schema, self._root)

    def _native(self, schema: Any) -> str | None:
        if not isinstance(schema, dict):
            return None
        keywords, declared = schema.keys() - ANNOTATIONS, schema.get("type", list(_KEYWORDS))
        types = declared if isinstance(declared, list) else [declared]
        if not keywords:
            return "any_value"
        if keywords == {"$ref"}:
            target = resolved(schema, self._root)
            # A reference to a reference may lead nowhere, which llguidance finds out.
            is_direct = isinstance(target, dict) and "$ref" not in target
            return self._reference(target) if is_direct else None
        if keywords == {"anyOf"} and isinstance(schema["anyOf"], list):
            return self._either([self._value(each) for each in schema["anyOf"]])
        if not all(isinstance(name, str) and name in _KEYWORDS for name in types):
            return None
        if keywords - {"type"} in ({"enum"}, {"const"}):
            return self._constants(schema.get("enum", [schema.get("const")]), types)
        if not keywords <= _TYPED_KEYWORDS | {"type"}:
            return None
        types = [name for name in types if name != "integer" or "number" not in types]
        return self._either([self._typed(name, schema) for name in types])

    def _reference(self, target: Schema) -> str:
        if id(target) not in self._recursive:
            self._recursive[id(target)] = self._grammar.reserve("defined{}")
            self._undefined.append(target)
        return self._recursive[id(target)]

    def _either(self, rules: list[str]) -> str | None:
        return self._grammar.named("either{}", " | ".join(rules)) if rules else None

    def _constants(self, values: Any, types: list[str]) -> str | None:
        if not isinstance(values, list) or any(type(each) not in _TYPE_NAMES for each in values):
            return None
        values = [each for each in values if not _TYPE_NAMES[type(each)].isdisjoint(types)]
        strings = [each for each in values if isinstance(each, str)]
        words = [json.dumps(each) for each in values if not isinstance(each, str)]
        rules = [self._one_of(words)] if words else []
        if strings:
            rules.append(f"{self._quote} {self._one_of(strings)} {self._quote}")
        return self._either(rules)

    def _one_of(self, texts: list[str]) -> str:
        """As one terminal, the texts cost the parser one item however many they are."""
        return self._grammar.named("CHOICE{}", " | ".join(map(json.dumps, texts)))

    def _typed(self, name: str, schema: Schema) -> str:
        schema = {key: value for key, value in schema.items() if key in _KEYWORDS[name]}
        write = {"string": self._string, "array": self._array, "object": self._object}.get(name)
        rule = write(schema) if write else None if schema else _SCALARS[name]
        return rule or self._grammar.json_value(schema | {"type": name}, self._root)

    def _string(self, schema: Schema) -> str | None:
        if "pattern" in schema or "format" in schema or not (sizes := _sizes(schema, "Length")):
            return None
        least, most = sizes
        text = self._grammar.named("TEXT{}", f"/(?s:.{{{least},{'' if most is None else most}}})/")
        return f"{self._quote} {text} {self._quote}"

    def _array(self, schema: Schema) -> str | None:
        items = schema.get("items", True)
        if not (sizes := _sizes(schema, "Items")) or not (items is True or isinstance(items, dict)):
            return None
        least, most = sizes
        if most == 0:
            return '"[" "]"'
        item = self._grammar.named("item{}", self._value(items))
        count = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
        more = "" if most == 1 else f'("," {item}){count}'
        return f'"[" ({item} {more}){"" if least else "?"} "]"'

    def _object(self, schema: Schema) -> str | None:
        """The chat template sorts keys whatever their case, and the model follows it."""
        listed, required = schema.get("properties", {}), schema.get("required", [])
        others = schema.get("additionalProperties", True)
        if not (isinstance(listed, dict) and isinstance(required, list)):
            return None
        if not all(
            isinstance(key, str) and listed.get(key, others) is not False for key in required
        ):
            return None
        keys, needed = sorted({**listed, **dict.fromkeys(required)}, key=str.lower), set(required)
        named = self._grammar.named
        # The members from some key on: if one of them is the object's first, and if none is.
        first, later = None, ""
        if others is not False:
            taken = f" & ~({' | '.join(json.dumps(f'{key}:') for key in keys)})" if keys else ""
            member = f"{named('KEY{}', f'/{_BARE_KEY}:/{taken}')} {self._value(others)}"
            later = f'("," {member})*'
            first = f"{member} {later}"
        for key in reversed(keys):
            if (value := listed.get(key, others)) is False:
                continue
            member = named("member{}", f"{self._key(key)} {self._value(value)}")
            is_needed = key in needed
            skipped = f" | {first}" if first and not is_needed else ""
            first = named("first{}", f"{member} {later}{skipped}")
            later = named("later{}", f'("," {member}){"" if is_needed else "?"} {later}')
        return f'"{{" ({first}){"" if needed else "?"} "}}"' if first else '"{" "}"'

    def _key(self, key: str) -> str:
        if re.fullmatch(_BARE_KEY, key):
            return json.dumps(f"{key}:")
        return f'{self._quote} {json.dumps(key) if key else ""} {self._quote} ":"'


def _sizes(schema: Schema, suffix: str) -> tuple[int, int | None] | None:
    """The least and the most characters or items, if the schema states them properly."""
    least, most = schema.get(f"min{suffix}", 0), schema.get(f"max{suffix}")
    if (
        type(least) is int
        and least >= 0
        and (most is None or (type(most) is int and most >= least))
    ):
        return least, most
    return None
