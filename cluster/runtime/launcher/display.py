"""Shows the progress of a start: bars on a terminal, and plain lines in a log."""

import sys
import time
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn

from ....protos.cache_groups import kv_tokens
from ...config.engine import EngineConfig
from ...scheduler_service.replica_info import READY

if TYPE_CHECKING:
    from ..supervisor.actor import DeploymentStatus

_MAX_ROWS = 8
_LINE_SECONDS = 10.0


class StartupDisplay:
    """Writes to standard error. Text from elsewhere is never read as markup."""

    def __init__(self) -> None:
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bars = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TextColumn("{task.fields[count]}"),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._rows: dict[int, TaskID] = {}
        self._lines: dict[int, tuple[str, str, float]] = {}
        self._started = time.monotonic()

    def __enter__(self) -> Self:
        if self._bars.console.is_interactive:
            self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.finish()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._started

    def finish(self) -> None:
        """Takes the bars away. `print` goes on working."""
        if self._bars.live.is_started:
            self._bars.stop()

    def print(self, text: str) -> None:
        if self._bars.live.is_started:
            self._bars.console.print(text, soft_wrap=True)
        else:
            print(text + "\n", end="", file=sys.stderr, flush=True)

    def print_final(self, text: str) -> None:
        """For a process that exits without leaving the block."""
        self.finish()
        self.print(text)

    def print_summary(self, engine_config: EngineConfig) -> None:
        shapes = engine_config.shapes
        self.print(
            f"{engine_config.settings.shown_model} on {engine_config.parallel_config}: "
            f"a context of {shapes.max_model_len:,} tokens, a batch of up to "
            f"{shapes.max_num_seqs}, and KV for {kv_tokens(shapes):,} tokens."
        )
        for notice in (*engine_config.notices, *engine_config.parallel_config.notices):
            self.print(f"Note: {notice}")

    def show_stage(self, label: str) -> None:
        self._show({0: (label, 0, 0)})

    def show_status(self, status: "DeploymentStatus") -> None:
        rows: dict[int, tuple[str, int, int]] = {}
        for info in status.replicas:
            prefix = f"Replica {info.id}: " if len(status.replicas) > 1 else ""
            progress = status.progress[info.id]
            if info.detail:
                failed = "failed: " if info.state == "failed" else ""
                rows[info.id] = (f"Replica {info.id} {failed}{info.detail}", 0, 0)
            elif info.state != READY:
                rows[info.id] = (prefix + progress.label, progress.done, progress.total)
        if status.replicas:
            self._show(dict(list(rows.items())[:_MAX_ROWS]) or {0: ("Connecting the parts", 0, 0)})

    def _show(self, rows: dict[int, tuple[str, int, int]]) -> None:
        for key in self._rows.keys() - rows.keys():
            self._bars.remove_task(self._rows.pop(key))
        for key, (label, done, total) in rows.items():
            count = f"{done}/{total}" if total else ""
            if not self._bars.live.is_started:
                self._write_line(key, label, count)
                continue
            if key not in self._rows:
                self._rows[key] = self._bars.add_task(label, total=None, count="")
            # A bar that reaches its total would stop its clock for good.
            share = {"completed": min(done / total, 0.999), "total": 1} if total else {}
            self._bars.update(self._rows[key], description=label, count=count, **share)

    def _write_line(self, key: int, label: str, count: str) -> None:
        last_label, last_count, when = self._lines.get(key, ("", "", 0.0))
        if label != last_label or (count != last_count and self.seconds - when >= _LINE_SECONDS):
            self._lines[key] = (label, count, self.seconds)
            self.print(f"[{self.seconds:4.0f} s] {label} {count}".rstrip())
