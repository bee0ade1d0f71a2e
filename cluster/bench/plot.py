"""Draws latency against throughput, with a point for each load of a sweep."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .summary import Spread, Summary


def draw(path: Path, title: str, summaries: Sequence[Summary]) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    figure.suptitle(title, parse_math=False)
    first, later = figure.subplots(1, 2)
    _panel(first, "Time to first token", [(s, s.time_to_first_token_ms) for s in summaries])
    _panel(later, "Time per token", [(s, s.time_per_token_ms) for s in summaries])
    figure.savefig(path, dpi=150)


def _panel(axes: Axes, name: str, runs: list[tuple[Summary, Spread | None]]) -> None:
    points = [(summary, spread) for summary, spread in runs if spread]
    throughputs = [summary.output_tokens_per_second for summary, _ in points]
    axes.plot(throughputs, [spread.median for _, spread in points], "o-", label="median")
    axes.plot(throughputs, [spread.p99 for _, spread in points], "^--", label="P99")
    for summary, spread in points:
        lost = summary.failed + summary.cut_off
        axes.annotate(
            f"{summary.load}" + (f"\n{lost} not done" if lost else ""),
            (summary.output_tokens_per_second, spread.median),
            xytext=(7, -3),
            textcoords="offset points",
            verticalalignment="top",
            fontsize=8,
            bbox={"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1},
            color="firebrick" if lost else "dimgray",
        )
    # Room for the labels, to the right of the last point and below the lowest.
    top = max((spread.p99 for _, spread in points), default=0) or 1
    axes.set_xlim(0, 1.25 * (max(throughputs, default=0) or 1))
    axes.set_ylim(-0.08 * top, 1.08 * top)
    axes.set(xlabel="Output tokens a second", ylabel=f"{name} (ms)")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
