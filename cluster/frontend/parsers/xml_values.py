"""The values of a call in Qwen3-Coder's format: plain text, which the tool's schema gives a type.

The parser and the grammar both ask this module, so they agree on how a value is written.
"""

import ast
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import orjson

from ..structured.json_schemas import ANNOTATIONS, Schema, resolved

VALUE_END = "\n</parameter>"

# Chat templates write these as Python does, and models do so too.
_WORDS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    type(None): "null",
    int: "number",
    float: "number",
    list: "array",
    dict: "object",
}
_TEXT_TYPES = {"string", "boolean", "null"}
# A grammar allows no line feed among the characters that a plain string must have.
_MAX_MIN_LENGTH = 8


class ValueType:
    """What the schema of one parameter says about its text."""

    def __init__(self, schema: Any, root: Schema) -> None:
        self._names: set[str] = set()
        # The texts that stand for one value each.
        self.words: dict[str, str | bool | None] = {}
        # The least and most characters of each kind of string that it may be beside those.
        self.lengths: list[tuple[int, int | None]] = []
        # Whether those two say all that the schema does. If not, a grammar has it written as JSON.
        self.is_plain = True
        for branch in _branches(schema, root):
            self._add(branch)
        self.is_plain &= bool(self.words or self.lengths)

    def is_string(self, start: str) -> bool:
        """Whether every text that begins with `start` is a string."""
        is_text = not self._names or ("string" in self._names and self._names <= _TEXT_TYPES)
        return is_text and not any(
            word.startswith(start) for word, value in self.words.items() if value != word
        )

    def as_json(self, text: str) -> str:
        """Text that fits none of the types stays a string, for the client to judge."""
        value: Any = self.words.get(text, text)
        if text not in self.words and self._names - {"string"}:
            with suppress(orjson.JSONDecodeError):
                if self._fits(orjson.loads(text)):
                    # As it was written, so that a long number loses no digit.
                    return text.strip()
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                if self._fits(literal := ast.literal_eval(text.strip())):
                    return orjson.dumps(literal).decode()
        return orjson.dumps(value).decode()

    def _fits(self, value: Any) -> bool:
        name = _TYPE_NAMES.get(type(value))
        if "string" in self._names and name in _TEXT_TYPES:
            return False
        return name == "null" or name in self._names

    def _add(self, branch: Any) -> None:
        if not isinstance(branch, dict):
            self.is_plain = False
            return
        keywords, declared = branch.keys() - ANNOTATIONS, _declared_types(branch)
        constants = [branch["const"]] if "const" in branch else branch.get("enum")
        if isinstance(constants, list):
            constants = [c for c in constants if not declared or _TYPE_NAMES[type(c)] in declared]
            names = {_TYPE_NAMES[type(each)] for each in constants}
            self.is_plain &= len(keywords - {"type"}) == 1
            self.is_plain &= not any(VALUE_END in c for c in constants if isinstance(c, str))
        else:
            names = declared
            constants = [each for each in _WORDS.values() if _TYPE_NAMES[type(each)] in names]
            least, most = branch.get("minLength", 0), branch.get("maxLength")
            is_sized = type(least) is int and 0 <= least <= _MAX_MIN_LENGTH
            is_sized = is_sized and (most is None or (type(most) is int and most >= least))
            is_leaf = bool(names) and keywords <= {"type", "minLength", "maxLength"} and is_sized
            self.is_plain &= is_leaf or keywords in ({"$ref"}, {"anyOf"})
            if "string" in names:
                self.lengths.append((least, most))
        self._names |= names
        self.is_plain &= names <= _TEXT_TYPES
        spelled = {word: v for word, v in _WORDS.items() if any(v is c for c in constants)}
        self.words = spelled | self.words | {c: c for c in constants if isinstance(c, str)}


def parameter_schema(parameters: Schema, name: str) -> Any:
    """The schema of one of a tool's parameters, or else that of those which it does not list."""
    branches = [each for each in _branches(parameters, parameters) if isinstance(each, dict)]
    for branch in branches:
        if isinstance(listed := branch.get("properties"), dict) and name in listed:
            return listed[name]
    others = (each["additionalProperties"] for each in branches if "additionalProperties" in each)
    return next(others, True)


def as_mapping(arguments: Any) -> dict[str, Any]:
    """The arguments of an earlier call, which may have been cut off, as named values."""
    return arguments if isinstance(arguments, dict) else {"INVALID_JSON": arguments}


def _branches(schema: Any, root: Schema) -> Iterator[Any]:
    """The schema, and all that it refers to or combines."""
    pending, seen = [schema], set()
    while pending:
        if id(branch := pending.pop()) in seen:
            continue
        seen.add(id(branch))
        yield branch
        if isinstance(branch, dict):
            if "$ref" in branch:
                pending.append(resolved(branch, root))
            for key in ("anyOf", "oneOf", "allOf"):
                pending += branch[key] if isinstance(branch.get(key), list) else ()


def _declared_types(schema: Schema) -> set[str]:
    declared = schema.get("type")
    names = [
        *(declared if isinstance(declared, list) else [declared]),
        schema.get("nullable") is True and "null",
        "type" not in schema and "properties" in schema and "object",
        "type" not in schema and "items" in schema and "array",
    ]
    return {"number" if name == "integer" else name for name in names if isinstance(name, str)}
