"""Reads CSV and TSV files, as programs and spreadsheets save them.

The parser is Python's own, since pyarrow's has no strict mode: after a quote that is never closed,
it takes the rest of the file for one cell and reports nothing.
"""

import csv
import io
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ...options import BatchOptions
from ...stores import BatchError, Location
from ..entries import MAX_ENTRY_CHARS, InputEntry
from ..text import open_text
from .cells import invalid_row, row_entry
from .columns import choose_columns, normalized, prompt_names

_DELIMITERS = ",;\t|"
# A table of one column has no delimiter, and may leave any of those unquoted.
_NO_DELIMITER = "\x1f"
# The header is looked for within these.
_SAMPLE_CHARS = 2**20
_SAMPLE_ROWS = 50


class _Header(NamedTuple):
    """A row that may be the header."""

    names: list[str]
    # The line on which it ends.
    line: int
    delimiter: str
    # Whether a space follows each delimiter. In any other table, spaces belong to the prompt.
    is_spaced: bool
    # Whether the rows above it look like a title, and not like rows of the table.
    is_at_top: bool
    # Whether most rows below it have as many cells as it has.
    fits: bool

    @property
    def rank(self) -> tuple[bool, bool, int]:
        return self.is_at_top, self.fits, _filled(self.names)


def read_delimited(source: Location, options: BatchOptions) -> Iterator[InputEntry]:
    # The limit is the process's, and 131,072 unless it is raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ENTRY_CHARS))
    with open_text(source) as file:
        header = _find_header(file.read(_SAMPLE_CHARS), options, source.name)
    if header is None:
        return
    names = [name.strip() for name in header.names]
    columns = choose_columns(names, options, source.name)
    for number, (line, cells) in enumerate(_rows_below(header, source), 1):
        id_cell = cells[columns.id] if columns.id is not None and columns.id < len(cells) else None
        if len(cells) == len(names):
            yield row_entry(line, number, id_cell, cells[columns.prompt], columns.is_chat)
        else:
            cause = (
                f"The header has {len(names)} cells, and this row has {len(cells)}. Text with "
                f"{header.delimiter!r} or a line break in it needs double quotes around it."
            )
            yield invalid_row(line, number, id_cell, cause)


def _rows_below(header: _Header, source: Location) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it starts."""
    names, line = [*map(normalized, header.names)], header.line + 1
    with open_text(source) as file:
        lines = itertools.islice(file, header.line, None)
        reader = csv.reader(
            lines, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
        )
        try:
            for cells in reader:
                # Files that were joined have a header each.
                is_header = len(cells) == len(names) > 1 and all(
                    normalized(cell) == name for cell, name in zip(cells, names, strict=True)
                )
                if _filled(cells) and not is_header:
                    yield line, cells
                line = header.line + reader.line_num + 1
        except csv.Error as error:
            raise BatchError(
                f"{source.name}, line {line}: the quotes of the row that starts here do not pair "
                f"up ({error}). A cell that starts with a quote must end with one, and each quote "
                'inside it is written twice: "Say ""hi"" to me".'
            ) from None


def _find_header(sample: str, options: BatchOptions, file: str) -> _Header | None:
    """The row that names the prompt column. Failing that, the one that looks most like a header."""
    rows = [row for delimiter in _DELIMITERS for row in _possible_headers(sample, delimiter)]
    wanted = prompt_names(options)
    named = [row for row in rows if any(normalized(name) in wanted for name in row.names)]
    # Cut at another delimiter, the lines of a quoted prompt may look like a table too.
    if wide := [row for row in named if _filled(row.names) > 1]:
        first = min(wide, key=lambda row: row.line)
        named = [row for row in named if row.delimiter == first.delimiter]
    best = max(named or rows, key=lambda row: (row.rank, -row.line), default=None)
    if best is None:
        return None
    rivals = [row for row in named if row.rank == best.rank and row.names != best.names]
    if named and (not best.is_at_top or (rivals and _filled(best.names) > 1)):
        line = (rivals[0] if best.is_at_top else best).line
        raise BatchError(
            f"{file}: line {line} has the name of the prompt column, but a row above it looks like "
            "the header too. Delete what is above the header, or name the column with "
            "--prompt-column."
        )
    return best._replace(delimiter=_NO_DELIMITER) if len(best.names) == 1 else best


def _possible_headers(sample: str, delimiter: str) -> Iterator[_Header]:
    lines = sample.split("\n")
    reader = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    numbered = [(row, reader.line_num) for row in itertools.islice(reader, _SAMPLE_ROWS)]
    rows = [row for row, _ in numbered]
    widths = [_filled(row) for row in rows]
    for index, (row, line) in enumerate(numbered):
        if not widths[index]:
            continue
        is_at_top = max(widths[:index], default=0) < widths[index] or not widths[index - 1]
        below = [len(each) for each in rows[index + 1 :] if _filled(each)]
        fits = len(row) == 1 or 2 * below.count(len(row)) > len(below)
        is_spaced = len(row) > 1 and lines[line - 1].count(f"{delimiter} ") >= len(row) - 1
        yield _Header(row, line, delimiter, is_spaced, is_at_top, fits)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)
