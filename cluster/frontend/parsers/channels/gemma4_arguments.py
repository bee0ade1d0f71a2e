"""Turns the arguments of a Gemma 4 call into JSON while the model is still writing them."""

import re
from enum import Enum, auto

import orjson

_SPACE = " \t\r\n"
_CLOSERS = {"{": "}", "[": "]"}
_JSON_SCALAR = re.compile(r"true|false|null|-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
# Some chat templates print these as Python does, and models follow them.
_WORDS = {"True": "true", "False": "false", "None": "null", "": "null"}


class _Expecting(Enum):
    KEY = auto()
    COLON = auto()
    VALUE = auto()


class _Quoting(Enum):
    NONE = auto()
    # Between two <|"|>, where nothing is escaped.
    TOKEN = auto()
    JSON = auto()
    JSON_ESCAPE = auto()


class ArgumentScanner:
    """The syntax is JSON's, with bare keys, and with a special token around strings.

    JSON's own strings are read too. A string is passed on as it comes, and any other value once it
    is whole. Each method returns more of the JSON text.
    """

    def __init__(self) -> None:
        self._json: list[str] = []
        # Of the objects and arrays that are open.
        self._closers: list[str] = []
        self._has_ended = False
        self._expecting = _Expecting.VALUE
        self._needs_comma = False
        self._quoting = _Quoting.NONE
        # A bare key or value so far.
        self._word = ""

    def feed(self, text: str) -> str:
        """The first text starts with the opening brace. What follows its match is ignored."""
        if self._quoting is _Quoting.TOKEN:
            return _escaped(text)
        for char in text:
            if self._quoting is not _Quoting.NONE:
                self._read_json_string(char)
            elif not self._has_ended:
                self._read(char)
        return self._take()

    def feed_quote(self) -> str:
        if self._quoting in (_Quoting.TOKEN, _Quoting.JSON):
            self._end_string()
        elif self._quoting is _Quoting.NONE and not self._has_ended:
            self._begin_string(_Quoting.TOKEN)
        return self._take()

    def finish(self) -> str:
        """The call has ended. If the model left out only closing brackets, it is whole."""
        while self._closers and self._quoting is _Quoting.NONE:
            self._close()
        return self._take()

    def _read(self, char: str) -> None:
        if char in "}]":
            self._close()
        elif char == ",":
            self._end_member()
        elif char == ":" and self._expecting is not _Expecting.VALUE:
            if self._expecting is _Expecting.KEY:
                self._end_word()
            self._expecting = _Expecting.VALUE
        elif self._word:
            self._word += char
        elif char == '"':
            self._begin_string(_Quoting.JSON)
        elif char in _CLOSERS and self._expecting is not _Expecting.KEY:
            self._begin_item(char)
            self._closers.append(_CLOSERS[char])
            self._expect_member()
        elif char not in _SPACE:
            self._word = char

    def _read_json_string(self, char: str) -> None:
        is_escaped = self._quoting is _Quoting.JSON_ESCAPE
        if char == '"' and not is_escaped:
            self._end_string()
        else:
            self._json.append(_escaped(char) if char < " " else char)
            begins_escape = char == "\\" and not is_escaped
            self._quoting = _Quoting.JSON_ESCAPE if begins_escape else _Quoting.JSON

    def _begin_string(self, quoting: _Quoting) -> None:
        if self._word:
            self._end_word()
        self._begin_item('"')
        self._quoting = quoting

    def _end_string(self) -> None:
        self._quoting = _Quoting.NONE
        self._end_item('"')

    def _end_word(self) -> None:
        word, self._word = self._word.rstrip(_SPACE), ""
        text = _WORDS.get(word, word)
        if self._expecting is _Expecting.KEY or not _JSON_SCALAR.fullmatch(text):
            text = orjson.dumps(word).decode()
        self._begin_item(text)
        self._end_item("")

    def _end_member(self) -> None:
        """A key with no value has null."""
        if self._word:
            self._end_word()
        if self._closers[-1] == "}" and self._expecting is not _Expecting.KEY:
            self._end_word()

    def _close(self) -> None:
        self._end_member()
        closer = self._closers.pop()
        self._has_ended, self._expecting = not self._closers, _Expecting.VALUE
        self._end_item(closer)

    def _begin_item(self, text: str) -> None:
        """An item is a key or a value."""
        self._json.append(", " * self._needs_comma + text)
        self._needs_comma = False

    def _end_item(self, text: str) -> None:
        if self._expecting is _Expecting.KEY:
            self._json.append(f"{text}: ")
            self._expecting = _Expecting.COLON
        else:
            self._json.append(text)
            self._needs_comma = True
            self._expect_member()

    def _expect_member(self) -> None:
        self._expecting = _Expecting.KEY if self._closers[-1:] == ["}"] else _Expecting.VALUE

    def _take(self) -> str:
        text = "".join(self._json)
        self._json.clear()
        return text


def _escaped(text: str) -> str:
    return orjson.dumps(text).decode()[1:-1]
