"""Prints a plan's report as tables."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from ..config.sizing.shapes import gib
from .report import PlanReport


def show(report: PlanReport, console: Console) -> None:
    console.print(_heading(report), style="bold")
    console.print(_memory(report))
    console.print(
        f"KV holds {report.kv_tokens:,} tokens in pages of {report.block_size}: "
        f"{_count(report.full_length_requests, 'request')} of {report.max_model_len:,} tokens."
    )
    if [group.kind for group in report.cache_groups] != ["full"]:
        console.print(_cache_groups(report))
    if report.graphs:
        console.print(_graphs(report))
    console.print(_startup(report) if report.compiled else _not_compiled(report))
    if report.step_bounds:
        console.print(_bounds(report))
        console.print("These are bounds at a device's published peaks, not measurements.")
    console.print()
    for notice in report.notices:
        console.print(notice, style="yellow")
    if report.fits:
        summary = "It fits." if report.compiled else "It fits, by arithmetic (not compiled)."
        console.print(summary, style="bold green")
        return
    console.print(f"It does not fit. {report.reason}", style="bold red")
    if report.remedies:
        rows = [(r.flags, f"{r.max_model_len:,}", f"{r.kv_tokens:,}") for r in report.remedies]
        console.print(_table(("Each of these would fit", "Context", "KV tokens"), rows))


def _heading(report: PlanReport) -> str:
    parts = [f"{report.model} on {report.tpu}", report.dtype]
    if report.quantization:
        is_w8a8 = report.quantization == "w8a8"
        parts.append(
            "int8 weights and activations" if is_w8a8 else f"{report.quantization} weights"
        )
    if report.kv_cache_dtype != report.dtype:
        parts.append(f"{report.kv_cache_dtype} KV")
    parts.append(f"tensor parallel size {report.tensor_parallel_size}")
    if report.expert_parallel:
        parts.append("expert parallel")
    if report.pipeline_parallel_size > 1:
        parts.append(f"{report.pipeline_parallel_size} pipeline stages")
    if report.replicas_per_slice > 1:
        parts.append(f"room for {report.replicas_per_slice} replicas on a slice")
    if report.slices not in (None, 1):
        parts.append(f"{report.slices} slices")
    return ", ".join(parts)


def _memory(report: PlanReport) -> Table:
    def checked(size: int, allowance: int) -> tuple[str, str]:
        return gib(allowance), gib(size) if report.compiled else ""

    rows = [
        ("Weights", gib(report.weight_bytes)),
        *([("LoRA slots", gib(report.lora_bytes))] if report.lora_bytes else []),
        ("Penalty and image tables", gib(report.table_bytes)),
        ("Programs", *checked(report.program_bytes, report.program_allowance_bytes)),
        ("Scratch", *checked(report.scratch_bytes, report.scratch_allowance_bytes)),
        ("KV cache", gib(report.kv_bytes)),
        (f"Usable, of {gib(report.hbm_bytes)}", gib(report.usable_bytes)),
    ]
    return _table(("Memory of a device", "Reserved", "Compiled" if report.compiled else ""), rows)


def _cache_groups(report: PlanReport) -> Table:
    names = {
        "full": "Whole context",
        "window": "Window of {0.window:,}",
        "recurrent": "Recurrent states",
    }
    rows = [
        (
            names[group.kind].format(group),
            str(group.layers),
            f"{group.pages_per_request:,}",
            *((f"{group.pages:,}", gib(group.bytes)) if group.pool == index else ("shared", "")),
        )
        for index, group in enumerate(report.cache_groups)
    ]
    return _table(("Cache group", "Layers", "Pages of a request", "Pages", "Reserved"), rows)


def _graphs(report: PlanReport) -> Table:
    """One row for each graph, whose sizes run along the row."""
    sizes: dict[str, list[tuple[str, float]]] = {}
    for graph in report.graphs:
        name, _, size = graph.name.removesuffix("]").partition("[")
        stage = f" (stage {graph.stage})" if report.pipeline_parallel_size > 1 else ""
        sizes.setdefault(name + stage, []).append((size, graph.compile_seconds or 0))
    if not report.compiled:
        listed = [(name, "  ".join(size for size, _ in timed)) for name, timed in sizes.items()]
        return _table(("Exported graph", "Sizes"), listed, left=2)
    rows = [
        (
            name,
            "  ".join(f"{size}:{seconds:.1f}s" for size, seconds in timed),
            f"{sum(seconds for _, seconds in timed):.1f} s",
        )
        for name, timed in sizes.items()
    ]
    return _table(("Graph", "Each size and its compile time", "Total"), rows, left=2)


def _not_compiled(report: PlanReport) -> str:
    exported = f"Exported {_count(len(report.graphs), 'graph')} for {report.tpu}"
    if report.skipped_graphs:
        exported += f", and left out {report.skipped_graphs} smaller ones"
    checked = exported if report.graphs else "No graph was checked"
    return f"{checked}. Not compiled: programs and scratch are estimates."


def _startup(report: PlanReport) -> str:
    graphs = _count(len(report.graphs), "graph")
    compiled = f"Compiled {graphs} in {report.compile_seconds:.0f} s."
    startup = f"a start with an empty compile cache has {report.startup_seconds:.0f} s of that work"
    if report.skipped_graphs:
        return (
            f"{compiled} If each of the other {report.skipped_graphs} takes as long as the largest "
            f"of its kind, {startup}, with exporting."
        )
    return f"{compiled} With exporting, {startup}."


def _bounds(report: PlanReport) -> Table:
    rows = [
        (bound.step, f"{bound.tokens:,}", f"{bound.seconds * 1000:.2f} ms", bound.limited_by)
        for bound in report.step_bounds
    ]
    step = "Step of the slowest stage" if report.pipeline_parallel_size > 1 else "Step"
    return _table((step, "Tokens", "At least", "Limited by"), rows)


def _table(headers: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> Table:
    """The columns after the first `left` hold numbers."""
    table = Table(*headers, box=box.SIMPLE_HEAD)
    for column in table.columns[left:]:
        column.justify = "right"
    for row in rows:
        table.add_row(*row)
    return table


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
