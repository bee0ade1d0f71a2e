"""What a batch tells its user: a bar on a terminal, plain lines in a log, and a summary."""

import sys
import time
from collections import deque
from datetime import timedelta
from typing import NamedTuple, Self

import rich.progress
from rich.console import Console

from .outputs.row_counts import RowCounts

_LINE_SECONDS = 10.0
_RATE_SECONDS = 60.0
_CAUSES_SHOWN = 8


class _Sample(NamedTuple):
    time: float
    rows: int
    tokens: int


class BatchProgress:
    def __init__(self, counts: RowCounts, console: Console | None = None) -> None:
        self._counts = counts
        self._console = console or Console(stderr=True)
        self._first = self._sample()
        self._recent = deque([self._first])
        self._printed_at = self._first.time
        self._bar = rich.progress.Progress(
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=counts.size, completed=counts.rows)

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def update(self, delay: str | None) -> None:
        now = self._sample()
        self._recent.append(now)
        while len(self._recent) > 2 and now.time - self._recent[0].time > _RATE_SECONDS:
            self._recent.popleft()
        if self._console.is_terminal:
            self._bar.update(self._task, completed=now.rows, description=self._describe(delay))
        elif now.time - self._printed_at >= _LINE_SECONDS:
            self._printed_at = now.time
            self._console.out(self._describe(delay), highlight=False)

    def pace(self) -> str:
        """Of this run alone."""
        now = self._sample()
        took = _clock(now.time - self._first.time)
        return f"{now.rows - self._first.rows:,} rows in {took}: {_rates(self._first, now)}"

    def _describe(self, delay: str | None) -> str:
        counts, then, now = self._counts, self._recent[0], self._recent[-1]
        parts = [f"{now.rows:,}/{counts.size:,} rows", _rates(then, now)]
        if now.rows > then.rows:
            seconds = (counts.size - now.rows) * (now.time - then.time) / (now.rows - then.rows)
            parts.append(f"{_clock(seconds)} left")
        if failed := counts.errors.total():
            parts.append(f"{failed:,} failed")
        if delay:
            parts.append(f"waiting: {_one_line(delay)}")
        return ", ".join(parts)

    def _sample(self) -> _Sample:
        return _Sample(time.monotonic(), self._counts.rows, self._counts.completion_tokens)


def print_status(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def summarize(counts: RowCounts, output: str, pace: str | None, has_failed: bool) -> str:
    """Of the whole output, earlier runs included."""
    failed = counts.errors.total()
    rows = f"{counts.rows:,} rows in"
    if not counts.is_complete:
        rows = f"{counts.rows:,} of {counts.size:,} rows are stored for"
    lines = [
        f"Batch {'failed' if has_failed else 'complete'}: {rows} {output}",
        f"  succeeded  {counts.succeeded:,}",
        f"  failed     {failed:,}",
    ]
    for code, count in counts.errors.most_common(_CAUSES_SHOWN):
        lines.append(f"    {count:,} {code}, such as {_one_line(counts.examples[code])}")
    if counts.cut_off:
        lines.append(f"  cut off    {counts.cut_off:,} of the answers ended with length")
    tokens = f"{counts.prompt_tokens:,} prompt, {counts.completion_tokens:,} completion"
    lines.append(f"  tokens     {tokens}")
    idle = "found nothing left to do" if counts.is_complete else "sent nothing"
    lines.append(f"  this run   {pace or idle}")
    return "\n".join(lines)


def failure(counts: RowCounts) -> str | None:
    """Why a batch that has every row is still no success."""
    if counts.server_errors:
        return (
            f"The server failed on {counts.server_errors:,} of the requests. Run the batch again, "
            "without --overwrite, to retry those."
        )
    if not counts.succeeded:
        return "No request succeeded. Mend the input or the flags, and run the batch again."
    return None


def _rates(then: _Sample, now: _Sample) -> str:
    seconds = max(now.time - then.time, 1e-9)
    rows, tokens = (now.rows - then.rows) / seconds, (now.tokens - then.tokens) / seconds
    return f"{rows:,.1f} rows/s, {tokens:,.0f} tokens/s"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _one_line(message: str) -> str:
    """A message can quote the input, which must not steer a terminal or forge a log line."""
    return "".join(char if char.isprintable() else " " for char in message[:200])
