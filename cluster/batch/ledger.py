"""Which entries have a row, and what those rows add up to."""

from collections import Counter
from collections.abc import Iterable, Iterator

from .rows import START_OVER, Row, Stamp, decode_row, not_an_output
from .stores import BatchError


class Ledger:
    def __init__(self, stamp: Stamp, size: int) -> None:
        self.stamp = stamp
        self.size = size
        self.rows = 0
        self.prompt_tokens = 0
        self.completion_tokens = 0
        # By error code: how many rows have it, and the message of one.
        self.errors: Counter[str] = Counter()
        self.examples: dict[str, str] = {}
        self._done = bytearray(size + 1)

    @property
    def is_complete(self) -> bool:
        return self.rows == self.size

    def is_done(self, position: int) -> bool:
        return bool(self._done[position])

    def record(self, position: int, row: Row) -> None:
        self._done[position] = 1
        self.rows += 1
        if error := row.get("error"):
            self.errors[error["code"]] += 1
            self.examples.setdefault(error["code"], error["message"])
        elif usage := (row.get("response") or {}).get("body", {}).get("usage"):
            self.prompt_tokens += usage["prompt_tokens"]
            self.completion_tokens += usage["completion_tokens"]

    def recover(self, lines: Iterable[bytes], name: str) -> Iterator[tuple[bytes, bool]]:
        """Records stored rows. Gives each line but a torn last one, and whether it is a new row."""
        for number, line in enumerate(lines, 1):
            if (row := decode_row(line)) is not None:
                position = self.stamp.position_of(row, name)
                if position > self.size:
                    raise not_an_output(name)
                if is_new := not self._done[position]:
                    self.record(position, row)
                yield line, is_new
            elif line.isspace():
                yield line, False
            elif not self._is_torn(line):
                if not self.rows:
                    raise not_an_output(name)
                raise BatchError(
                    f"Line {number} of {name} is not a row. Delete that line and run again to "
                    f"keep the other rows. {START_OVER}"
                )

    def _is_torn(self, line: bytes) -> bool:
        if line.endswith(b"\n"):
            return False
        # After rows of this batch, any unfinished line is its own: a power cut can leave zeros.
        return self.rows > 0 or self.stamp.may_begin_a_row(line)
