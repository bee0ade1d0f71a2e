"""Pieces of llguidance's Lark syntax, and a grammar that is put together from them."""

import json
import re
from collections.abc import Mapping
from typing import Any

import orjson
from llguidance import regex_to_lark

from ..request import OutputFormat
from .formats import with_options
from .json_schemas import ANNOTATIONS, Schema, extracted, leniency

ANYTHING = "(?s:.*)"


def text_without(*tags: str) -> str:
    """The definition of a terminal for any text that holds none of the tags."""
    return f"/{ANYTHING}/ & ~/{ANYTHING}({'|'.join(map(literal, tags))}){ANYTHING}/"


def literal(text: str) -> str:
    """A regex that matches this text."""
    return regex_to_lark(re.escape(text).replace("\\\n", r"\n"))


class LarkGrammar:
    """The top grammar is in Lark. Schemas and users' grammars are parts that it calls by name.

    A method that adds to it returns how a rule refers to what was added.
    """

    def __init__(self, token_ids: Mapping[str, int]) -> None:
        self.token_ids = token_ids
        self.rules: list[str] = []
        self.parts: list[dict[str, Any]] = []
        # Equal definitions share a rule, a terminal or a part.
        self._names: dict[str | bytes, str] = {}

    def whole(self, start: str) -> dict[str, Any]:
        """In llguidance's JSON form."""
        top = {"name": "reply", "lark_grammar": "\n".join([f"start: {start}", *self.rules])}
        return {"grammars": [top, *self.parts]}

    def tag(self, text: str) -> str:
        """To llguidance an added token is no text, and only its id matches it."""
        return f"<[{self.token_ids[text]}]>" if text in self.token_ids else json.dumps(text)

    def named(self, head: str, definition: str) -> str:
        """A rule or a terminal. `head` has a place for a number."""
        if definition not in self._names:
            head = head.format(len(self._names))
            self._names[definition] = head.partition("[")[0]
            self.rules.append(f"{head}: {definition}")
        return self._names[definition]

    def reserve(self, head: str) -> str:
        """The name of a rule that is defined later, since it may refer to itself."""
        name = head.format(len(self._names))
        self._names[name] = name
        return name

    def any_text(self) -> str:
        return self.named("TEXT{}", f"/{ANYTHING}/")

    def part(self, name: str, format: OutputFormat) -> str:
        if format.schema is None:
            self.parts.append({"name": name, "lark_grammar": format.grammar})
        else:
            self.parts.append({"name": name, "json_schema": format.schema})
        return f"@{name}"

    def json(self, schema: Schema) -> str:
        """A part for a schema that has its options."""
        if (key := orjson.dumps(schema)) not in self._names:
            self._names[key] = self.part(f"value{len(self._names)}", OutputFormat("tools", schema))
        return self._names[key]

    def json_value(self, schema: Any, root: Schema) -> str:
        """A part for a schema within `root`. It is on one line, as chat templates write JSON."""
        if isinstance(schema, dict) and b'"$ref"' in orjson.dumps(schema):
            schema = extracted(schema, root)
        elif isinstance(schema, dict):
            schema = {key: value for key, value in schema.items() if key not in ANNOTATIONS}
        else:
            schema = {"allOf": [schema]}
        return self.json(with_options(schema | {"x-guidance": leniency(root)}, whitespace=None))
