"""Cuts a JSON file into its entries, without holding more than one of them.

An entry is a line, an item of a JSON array, or an object spread over several lines.
"""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple, TextIO

from ..stores import BatchError, Location
from .text import open_text

MAX_ENTRY_CHARS = 64 * 2**20

_CHUNK_CHARS = 2**20
# Joined files carry a byte order mark in mid-file, and DOS tools end a file with Ctrl-Z.
_BLANKS = " \t\n\r\f\v\xa0\u200b\ufeff\x1a"
_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_TO_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]++|{_STRING})*+')
_SCALAR = re.compile(rf'(?:[^"\[\]{{}},\n]++|{_STRING})*+')
_GAP = re.compile(f"[{_BLANKS},]*+")


class InputEntry(NamedTuple):
    # The line on which it starts, from 1. In Parquet, its row.
    line: int
    # None if it is longer than MAX_ENTRY_CHARS.
    text: str | None
    # Its number in an array or a table, from 1, or None outside of one.
    item: int | None = None
    # Why a row of a table is no request. Its text then holds its id alone.
    fault: str | None = None


def read_entries(source: Location) -> Iterator[InputEntry]:
    with open_text(source) as file:
        by_line = _has_an_entry_a_line(file.read(_CHUNK_CHARS))
    with open_text(source) as file:
        yield from _split_lines(file) if by_line else _Splitter(file, source.name)


def _has_an_entry_a_line(start: str) -> bool:
    """Looks past the first lines, so that bad ones are not taken for the file's layout."""
    lines = [text for line in start.split("\n") if (text := line.strip(_BLANKS))]
    lines = list(itertools.dropwhile(lambda line: not line.startswith(("[", "{")), lines))
    # A whole object with no comma or bracket after it is in no array, and in no other object.
    # The last line counts only if it is the file's last, and not just where the read ended.
    end = [""] if len(start) < _CHUNK_CHARS else []
    for line, following in itertools.pairwise(lines + end):
        if line[0] + line[-1] == "{}" and not following.startswith(("]", "}", ",")):
            return True
    first, second = [*lines, "", ""][:2]
    return not (first.startswith("[") or (first.startswith("{") and second.startswith('"')))


def _split_lines(file: TextIO) -> Iterator[InputEntry]:
    number = 0
    while line := file.readline(MAX_ENTRY_CHARS + 1):
        number += 1
        if len(line) > MAX_ENTRY_CHARS and not line.endswith("\n"):
            while line and not line.endswith("\n"):
                line = file.readline(_CHUNK_CHARS)
            yield InputEntry(number, None)
        elif text := line.strip(_BLANKS):
            # Lines cut out of an array keep their commas.
            yield InputEntry(number, text[:-1] if text.endswith("},") else text)


class _Splitter:
    """Finds entries by their brackets alone, so that one with a fault inside is still one entry."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file = file
        self._name = name
        self._buffer = ""
        self._start = 0
        self._line = 1

    def __iter__(self) -> Iterator[InputEntry]:
        in_array, items = False, 0
        while first := self._skip_gap():
            if first == ("]" if in_array else "["):
                in_array = not in_array
                self._take(self._start + 1)
                continue
            items += 1
            line = self._line
            yield InputEntry(line, self._take_value().strip(_BLANKS), items if in_array else None)
        if in_array:
            raise self._broken("the file ends before its array does")

    def _skip_gap(self) -> str:
        """Returns the next character that means something, or nothing at the end of the file."""
        while True:
            self._take(self._match(_GAP, self._start))
            if self._start < len(self._buffer) or not self._read_more():
                return self._buffer[self._start : self._start + 1]

    def _take_value(self) -> str:
        while (end := self._find_end()) is None:
            if len(self._buffer) - self._start > MAX_ENTRY_CHARS:
                raise self._broken(f"an entry does not end within {MAX_ENTRY_CHARS:,} characters")
            if not self._read_more():
                raise self._broken("the entry that starts here lacks a closing bracket or quote")
        return self._take(end)

    def _find_end(self) -> int | None:
        """Where the value at the start ends, or None if the buffer does not hold all of it."""
        buffer, at = self._buffer, self._start
        if buffer[at] in "]}":
            raise self._broken(f"{buffer[at]!r} closes nothing")
        if buffer[at] not in "[{":
            at = self._match(_SCALAR, at)
            return None if buffer[at : at + 1] in ("", '"') else at
        closers = []
        while (mark := buffer[at : at + 1]) not in ("", '"'):
            if mark in "[{":
                closers.append("]" if mark == "[" else "}")
            elif mark != closers.pop():
                raise self._broken("the brackets of the entry that starts here do not pair up")
            elif not closers:
                return at + 1
            at = self._match(_TO_BRACKET, at + 1)
        if mark and buffer.find("\n", at) >= 0:
            raise self._broken("the entry that starts here has a quote that is never closed")
        return None

    def _match(self, pattern: re.Pattern[str], at: int) -> int:
        match = pattern.match(self._buffer, at)
        return match.end() if match else at

    def _take(self, end: int) -> str:
        text = self._buffer[self._start : end]
        self._start = end
        self._line += text.count("\n")
        return text

    def _read_more(self) -> bool:
        rest = self._buffer[self._start :]
        # Doubling keeps the repeated scans of one long entry linear in all.
        more = self._file.read(max(_CHUNK_CHARS, len(rest)))
        self._buffer, self._start = rest + more, 0
        return bool(more)

    def _broken(self, cause: str) -> BatchError:
        return BatchError(
            f"{self._name}, line {self._line}: {cause}, so the requests after it cannot be told "
            "apart. Mend it, or save the file with one request a line."
        )
