"""Reads one call in Qwen3-Coder's format while the model is still writing it.

<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
"""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import orjson

from ..request import ToolChoice
from .xml_values import VALUE_END, ValueType, as_mapping, parameter_schema

FUNCTION_OPENER, FUNCTION_CLOSER = "<function=", "</function>"
PARAMETER_OPENER, PARAMETER_CLOSER = "<parameter=", "</parameter>"
CALL_CLOSER = "</tool_call>"
NAME = r"[^<>\n]{1,256}"

_NAME_AND_END = re.compile(rf"({NAME})?(>?)")
_AFTER_VALUE = (PARAMETER_OPENER, FUNCTION_CLOSER, CALL_CLOSER)


class XmlCallScanner:
    """Finds the name, and turns the parameters into the text of a JSON object.

    A string is passed on as it comes. A value of another type waits for its end.
    """

    has_other_keys = False

    def __init__(self, choice: ToolChoice) -> None:
        self.name: str | None = None
        # The function has closed, or the text has stopped being one.
        self.ended = False
        self._choice = choice
        self._schema: dict[str, Any] = {}
        # Whether a grammar holds the call to its schema.
        self._is_enforced = False
        self._arguments: list[str] = []
        self._keys: set[str] = set()
        # Each state consumes what it can of `_text`, and returns whether another should go on.
        self._state: Callable[[], bool] = self._before_parameter
        self._text = ""
        self._type = ValueType(True, {})
        # The value so far, unless it is being passed on as a string.
        self._value: str | None = ""

    def feed(self, text: str) -> str:
        """Returns what follows the call, once that has ended."""
        while self.name is None and text:
            if not self._read_name(text[0]):
                self.ended = True
                return text
            text = text[1:]
        if self.name is None:
            return ""
        self._text += text
        while not self.ended and self._state():
            pass
        return self._text if self.ended else ""

    def finish(self) -> None:
        """The model has stopped. If it left out only closing tags, the call is whole."""
        closers = (PARAMETER_CLOSER, FUNCTION_CLOSER)
        if self._text.strip() in ([""] if self._state == self._before_parameter else closers):
            self.feed(f"\n{CALL_CLOSER}")

    def take_arguments(self) -> str:
        text = "".join(self._arguments)
        self._arguments.clear()
        return text

    def _read_name(self, char: str) -> bool:
        """False if `char` is no part of the call."""
        self._text = (self._text + char).lstrip()
        tag = _read_tag(self._text, FUNCTION_OPENER)
        if isinstance(tag, tuple):
            self.name, self._text = tag
            for tool in self._choice.tools:
                if tool.name == self.name:
                    self._schema = tool.parameters or {}
                    self._is_enforced = self._choice.is_forced or tool.strict
        return tag is not False

    def _before_parameter(self) -> bool:
        text = self._text.lstrip()
        tag = _read_tag(text, PARAMETER_OPENER)
        if isinstance(tag, tuple):
            key, self._text = tag
            self._arguments.append(f"{', ' if self._keys else '{'}{orjson.dumps(key).decode()}: ")
            self._keys.add(key)
            self._type = ValueType(parameter_schema(self._schema, key), self._schema)
            self._value, self._state = "", self._before_value
            return True
        if tag is not None and _starts_with(text, [FUNCTION_CLOSER]) is not None:
            self._arguments.append("}" if self._keys else "{}")
            self._text, self.ended = text.removeprefix(FUNCTION_CLOSER), True
        return False

    def _before_value(self) -> bool:
        if self._text:
            self._text, self._state = self._text.removeprefix("\n"), self._in_value
        return bool(self._text)

    def _in_value(self) -> bool:
        end, has_ended = self._find_end()
        # The line feed before the end belongs to the tag.
        part = self._text[:end].removesuffix("\n")
        self._add_to_value(part)
        if not has_ended:
            self._text = self._text[len(part) :]
            return False
        self._arguments.append('"' if self._value is None else self._as_json(self._value))
        self._text = self._text[end:].removeprefix(PARAMETER_CLOSER)
        self._state = self._before_parameter
        return True

    def _find_end(self) -> tuple[int, bool]:
        """Where the value ends or may yet turn out to end, and whether that is certain."""
        for match in re.finditer("<", self._text):
            if (ends := self._ends_at(match.start())) is not False:
                return match.start(), bool(ends)
        return len(self._text), False

    def _ends_at(self, start: int) -> bool | None:
        """A value may quote the tags, and a free model may forget to close it."""
        if self._is_enforced:
            return start > 0 and _starts_with(self._text[start - 1 :], [VALUE_END])
        text = self._text[start:]
        if text.startswith(PARAMETER_CLOSER):
            return _starts_with(text.removeprefix(PARAMETER_CLOSER).lstrip(), _AFTER_VALUE)
        tag = _read_tag(text, PARAMETER_OPENER)
        if isinstance(tag, tuple):
            listed = self._schema.get("properties")
            return isinstance(listed, dict) and tag[0] in listed.keys() - self._keys
        if tag is None:
            return None
        return _starts_with(text, [PARAMETER_CLOSER, f"{FUNCTION_CLOSER}\n{CALL_CLOSER}"])

    def _add_to_value(self, text: str) -> None:
        if self._value is None:
            self._arguments.append(orjson.dumps(text).decode()[1:-1])
            return
        self._value += text
        if not self._is_json and self._type.is_string(self._value):
            self._arguments.append(orjson.dumps(self._value).decode()[:-1])
            self._value = None

    @property
    def _is_json(self) -> bool:
        return self._is_enforced and not self._type.is_plain

    def _as_json(self, text: str) -> str:
        if self._is_json:
            with suppress(orjson.JSONDecodeError):
                orjson.loads(text)
                return text
        return self._type.as_json(text)


def write_function(name: str, arguments: Any) -> str:
    """The text of a call. Strings stand as they are, and other values as JSON."""
    lines = [f"{FUNCTION_OPENER}{name}>"]
    for key, value in as_mapping(arguments).items():
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        lines += [f"{PARAMETER_OPENER}{key}>", text, PARAMETER_CLOSER]
    return "\n".join([*lines, FUNCTION_CLOSER])


def _starts_with(text: str, tags: Iterable[str]) -> bool | None:
    """None if more text must decide."""
    if text.startswith(tags := tuple(tags)):
        return True
    return None if any(tag.startswith(text) for tag in tags) else False


def _read_tag(text: str, opener: str) -> tuple[str, str] | bool | None:
    """The name in a tag such as <function=NAME>, and the text after it.

    False if the text begins with no such tag, and None if more text must decide.
    """
    if not (starts := _starts_with(text, [opener])):
        return starts
    match = _NAME_AND_END.match(text, len(opener))
    assert match is not None
    if match[1] and match[2]:
        return match[1], text[match.end() :]
    return None if match.end() == len(text) and not match[2] else False
