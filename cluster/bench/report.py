"""Shows summaries to a person, and saves them for a program."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import orjson
from rich import box
from rich.console import Console
from rich.table import Table

from .client import Target
from .summary import Summary
from .workload import Workload

_SHOWN_ERRORS = 5


def show(summary: Summary, target: Target, console: Console) -> None:
    console.print(f"\n{summary.load}", style="bold")
    console.print(
        f"{summary.done} done, {summary.failed} failed, {summary.cut_off} cut off, "
        f"in {summary.seconds:.1f} s\n"
        f"{summary.input_tokens:,} tokens in ({summary.cached_tokens:,} cached), "
        f"{summary.output_tokens:,} out\n"
        f"{summary.requests_per_second:,.2f} requests/s, "
        f"{summary.output_tokens_per_second:,.1f} output tokens/s, "
        f"{summary.total_tokens_per_second:,.1f} tokens/s in all"
    )
    if summary.done:
        console.print(_latencies(summary))
    for warning in _warnings(summary, target):
        console.print(warning, style="yellow")


def save(path: Path, target: Target, workload: Workload, summaries: Sequence[Summary]) -> None:
    settings = {key: value for key, value in asdict(target).items() if key != "api_key"}
    report = {"target": settings, "workload": workload, "runs": list(summaries)}
    path.write_bytes(orjson.dumps(report, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


def _latencies(summary: Summary) -> Table:
    table = Table("milliseconds", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in ("mean", "median", "P99"):
        table.add_column(heading, justify="right")
    for name, spread in [
        ("time to first token", summary.time_to_first_token_ms),
        ("time per token", summary.time_per_token_ms),
        ("gap between tokens", summary.gap_between_tokens_ms),
        ("whole request", summary.request_latency_ms),
    ]:
        if spread:
            table.add_row(name, *(f"{ms:,.1f}" for ms in (spread.mean, spread.median, spread.p99)))
    return table


def _warnings(summary: Summary, target: Target) -> list[str]:
    warnings = [f"{count} × {error}" for error, count in summary.errors.items()]
    if len(warnings) > _SHOWN_ERRORS:
        warnings[_SHOWN_ERRORS:] = [f"and {len(warnings) - _SHOWN_ERRORS} other errors"]
    if summary.short and target.ignore_eos:
        warnings.append(f"{summary.short} replies ended early: the server disregards ignore_eos.")
    if summary.uncounted:
        warnings.append(f"{summary.uncounted} replies had no usage: each chunk counts as a token.")
    return warnings
