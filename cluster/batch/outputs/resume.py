"""Decides which stored rows still answer the input, and refuses the output of another batch."""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import NamedTuple

from ..inputs.batch_input import BatchInput
from ..stores import BatchError
from .fingerprint import Fingerprint
from .row_counts import RowCounts
from .rows import (
    START_OVER,
    Row,
    RowId,
    RowIdV1,
    decode_row,
    encode_row,
    is_server_error,
    may_begin_a_row,
    not_an_output,
    read_id,
)

# A row of version 1 does not say which settings it met, and these are the errors that they cause.
_SETTINGS_ERRORS_V1 = ("model_not_found", "context_length_exceeded")


class KeptRow(NamedTuple):
    position: int
    row: Row
    # The row as JSON, with a line feed.
    line: bytes


class ResumeScan:
    """One pass over the files of an output. It counts the rows that stay."""

    def __init__(self, source: BatchInput, fingerprint: Fingerprint) -> None:
        self.counts = RowCounts(source.size)
        # Whether a row was left out or changed, so that the output must be written anew.
        self.needs_rewrite = False
        # The length of a last line that a kill left unfinished.
        self.torn_bytes = 0
        # Answers to requests that have been edited since, or taken out of the input.
        self.changed = 0
        self.removed = 0
        # Error rows that are to be tried again.
        self.retried = 0
        # Error rows that an answer follows.
        self.superseded = 0
        # Whether the rows are in the order of their requests.
        self.is_in_order = True
        self._last_position = 0
        self._source = source
        self._fingerprint = fingerprint
        self._differences = cache(fingerprint.differences)
        self._has_rows = False

    def scan(self, lines: Iterable[bytes], name: str, retry: bool = True) -> None:
        for _ in self.kept_rows(lines, name, retry):
            pass

    def kept_rows(
        self, lines: Iterable[bytes], name: str, retry: bool = True, final: RowCounts | None = None
    ) -> Iterator[KeptRow]:
        """With `retry`, errors that may not happen again are left out, so they run once more.

        `final` is from an earlier pass. With it, errors that an answer follows are left out too.
        """
        for number, line in enumerate(lines, 1):
            if (row := decode_row(line)) is None:
                self._check_is_blank_or_torn(line, number, name)
                continue
            self._has_rows = True
            position = self._place(row, name, retry)
            if position is None or self._is_surplus(row, position, final):
                self.needs_rewrite = True
                continue
            if self.counts.is_done(position):
                self.needs_rewrite = True
                self.superseded += 1
            self.is_in_order &= position > self._last_position
            self._last_position = position
            self.counts.record(position, row)
            # An id such as line-7 follows its request to another line.
            if self._source.implied_id(position) not in (None, row.get("custom_id")):
                self.needs_rewrite = True
                row["custom_id"] = self._source.implied_id(position)
                line = encode_row(row)
            yield KeptRow(position, row, line.rstrip() + b"\n")

    def check_is_same_input(self, name: str) -> None:
        """An edit leaves most requests in place. A mistaken -i or -o must cost no answers."""
        kept = self.counts.succeeded
        if self.changed + self.removed and not kept:
            cause = "none of its rows answers a request of"
        elif self.removed > kept + self.changed:
            cause = f"{self.removed:,} of its rows, which is most of them, have no request in"
        else:
            return
        raise BatchError(
            f"{name} holds the output of another input, or of other --request-defaults or columns: "
            f"{cause} {self._source.name}. {START_OVER}"
        )

    def _is_surplus(self, row: Row, position: int, final: RowCounts | None) -> bool:
        """Of a request's rows the first answer counts, or else the first error."""
        if not row.get("error"):
            return self.counts.has_succeeded(position)
        return self.counts.is_done(position) or bool(final and final.has_succeeded(position))

    def _place(self, row: Row, name: str, retry: bool) -> int | None:
        """The position of the entry that the row answers, or None if the row does not stay."""
        row_id = read_id(row, name)
        if isinstance(row_id, RowIdV1):
            position = self._place_v1(row_id, name)
        else:
            position = self._source.find(row_id.key, row_id.position)
        if row.get("error"):
            if position is None or not (retry and self._is_worth_a_retry(row, row_id, position)):
                return position
            self.retried += 1
            return None
        if position is None:
            is_edited = self._source.has_id(row.get("custom_id"))
            self.changed += is_edited
            self.removed += not is_edited
        elif isinstance(row_id, RowId) and (differences := self._differences(row_id.fingerprint)):
            raise BatchError(
                f"{name} holds the output of another model or other settings. What differs: "
                f"{'; '.join(differences)}. Run with what made those rows to resume. {START_OVER}"
            )
        return position

    def _place_v1(self, row_id: RowIdV1, name: str) -> int:
        if row_id.input != self._source.digest[:16]:
            raise BatchError(
                f"{name} holds the output of another input. Its rows are of format 1, which "
                f"allows no edit of the input. {START_OVER}"
            )
        if row_id.model != self._fingerprint.model_v1()[:12]:
            raise BatchError(
                f"{name} holds the output of another model, revision or quantization. {START_OVER}"
            )
        if row_id.position > self._source.size:
            raise not_an_output(name)
        return row_id.position

    def _is_worth_a_retry(self, row: Row, row_id: RowId | RowIdV1, position: int) -> bool:
        error = row["error"]
        if self._source.options.retry_errors or is_server_error(row) or error["code"] == "rejected":
            return True
        if "The image could not be fetched" in error["message"]:
            return True
        if isinstance(row_id, RowIdV1):
            return error["code"] in _SETTINGS_ERRORS_V1
        has_moved = not error["message"].startswith(f"{self._source.place(position)}: ")
        return has_moved or bool(self._differences(row_id.fingerprint))

    def _check_is_blank_or_torn(self, line: bytes, number: int, name: str) -> None:
        if line.isspace():
            return
        # After rows of a batch, any unfinished line is its own: a power cut can leave zeros.
        is_ours = self._has_rows or may_begin_a_row(line, self._source.digest)
        if is_ours and not line.endswith(b"\n"):
            self.torn_bytes = len(line)
        elif self._has_rows:
            raise BatchError(
                f"Line {number} of {name} is not a row. Delete that line and run again to keep "
                f"the other rows. {START_OVER}"
            )
        else:
            raise not_an_output(name)
