"""Which entries have a row, and what those rows add up to."""

from array import array
from collections import Counter

from .answers import ended_with_length, token_counts
from .rows import Row, is_server_error

_NO_ROW, _SUCCEEDED = range(2)


class RowCounts:
    def __init__(self, size: int) -> None:
        self.size = size
        self.rows = 0
        self.prompt_tokens = 0
        self.completion_tokens = 0
        # Rows with a choice that ended with `length`.
        self.cut_off = 0
        self.server_errors = 0
        # By error code: how many rows have it, and the message of one.
        self.errors: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        # For each entry one of the two states above, or else which kind of error it has.
        self._states = array("H", [_NO_ROW]) * (size + 1)
        # An error's code, and whether it is the server's.
        self._error_kinds: list[tuple[str, bool]] = []

    @property
    def is_complete(self) -> bool:
        return self.rows == self.size

    @property
    def succeeded(self) -> int:
        return self.rows - self.errors.total()

    def is_done(self, position: int) -> bool:
        return self._states[position] != _NO_ROW

    def has_succeeded(self, position: int) -> bool:
        return self._states[position] == _SUCCEEDED

    def record(self, position: int, row: Row) -> None:
        """An answer may follow an error, and takes its place."""
        self._forget_error(position)
        self.rows += 1
        if error := row.get("error"):
            kind = (error["code"], is_server_error(row))
            if kind not in self._error_kinds:
                self._error_kinds.append(kind)
            self._states[position] = _SUCCEEDED + 1 + self._error_kinds.index(kind)
            self.errors[error["code"]] += 1
            self.examples.setdefault(error["code"], error["message"])
            self.server_errors += is_server_error(row)
            return
        self._states[position] = _SUCCEEDED
        body = (row.get("response") or {}).get("body", {})
        self.cut_off += ended_with_length(body)
        prompt_tokens, completion_tokens = token_counts(body)
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += completion_tokens

    def _forget_error(self, position: int) -> None:
        if (state := self._states[position]) > _SUCCEEDED:
            code, is_servers = self._error_kinds[state - _SUCCEEDED - 1]
            self.rows -= 1
            self.errors -= Counter([code])
            self.server_errors -= is_servers
