"""What `podserve plan` finds out: the server's own sizing, checked against the graphs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from math import floor
from typing import Any

from ...protos.cache_groups import (
    kv_tokens,
    max_concurrency,
    max_entries,
    min_chunk,
    pool_of,
    pool_sizes,
)
from ...protos.errors import StartError
from ...protos.shapes_pb2 import CacheGroup, Shapes
from ...worker.backend.layers.cache_layout import layer_caches
from ...worker.models.spec import DecoderSpec
from ..config.engine import EngineConfig, read_model
from ..config.model.quantization import checkpoint_quantization, kv_cache_dtype
from ..config.parallel import make_parallel_config
from ..config.settings import Settings
from ..config.sizing.division import check_division
from ..config.sizing.memory import DeviceMemory
from ..config.sizing.shapes import Sizer, gib
from ..config.tpus import Slice
from .advice import Remedy, remedies, try_change
from .bounds import StepBound, step_bounds
from .compiler import HOW_TO_INSTALL, CompileJob, GraphResult, has_compiler, run_job
from .sizing import size_deployment, stage_configs


@dataclass(frozen=True)
class GraphTime:
    name: str
    stage: int
    export_seconds: float
    # None unless it was compiled.
    compile_seconds: float | None
    scratch_bytes: int | None


@dataclass(frozen=True)
class GroupMemory:
    """One cache group. Groups that share a pool have the same `pool`, `pages` and `bytes`."""

    kind: str
    layers: int
    window: int | None
    # The tokens of a page, or between two snapshots of a state.
    block_size: int
    pool: int
    pages: int
    bytes: int
    # Of a request of the longest length.
    pages_per_request: int


@dataclass(frozen=True)
class PlanReport:
    """Its fields are the keys of --json. Bytes are of one device of the fullest stage."""

    fits: bool
    # False if no compiler has seen the graphs.
    compiled: bool
    reason: str | None
    model: str
    tpu: str
    dtype: str
    quantization: str | None
    kv_cache_dtype: str
    tensor_parallel_size: int
    expert_parallel: bool
    pipeline_parallel_size: int
    replicas_per_slice: int
    slices: int | None

    hbm_bytes: int
    usable_bytes: int
    weight_bytes: int
    lora_bytes: int
    table_bytes: int
    # From the compiler, or else the allowances.
    program_bytes: int
    scratch_bytes: int
    program_allowance_bytes: int
    scratch_allowance_bytes: int
    kv_bytes: int

    # Of one replica.
    kv_tokens: int
    full_length_requests: int
    max_model_len: int
    max_num_seqs: int
    block_size: int
    cache_groups: tuple[GroupMemory, ...]

    graphs: tuple[GraphTime, ...] = ()
    skipped_graphs: int = 0
    # Of the graphs above; and of exporting and compiling all graphs of the slowest stage.
    compile_seconds: float = 0.0
    startup_seconds: float = 0.0
    step_bounds: tuple[StepBound, ...] = ()
    notices: tuple[str, ...] = ()
    remedies: tuple[Remedy, ...] = ()

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


def make_plan(settings: Settings, quick: bool, progress: Callable[[str], None]) -> PlanReport:
    """Sizes, exports, compiles and reports.

    It compiles nothing without libtpu, and exports nothing if the sizes rule the deployment out.
    """
    parallel_config = make_parallel_config(settings)
    if parallel_config.device != "tpu":
        raise StartError("plan is for TPUs. Name a slice, as in --tpu v6e-8, and no --device cpu.")
    files, config, spec = read_model(settings)
    sizer = Sizer(settings, spec, parallel_config)
    check_division(spec, parallel_config)
    context = sizer.wanted_context()
    reason = sizer.fit_error(context)
    if reason and (settings.max_model_len or not sizer.longest_context()):
        estimate = _estimate(sizer, sizer.shapes(context))
        return replace(estimate, fits=False, reason=f"{reason}.", remedies=tuple(remedies(sizer)))
    engine_config = size_deployment(sizer, files, config)
    if not has_compiler():
        engine_config = replace(engine_config, notices=(*engine_config.notices, HOW_TO_INSTALL))
    # A stage in the middle has a part of the first one's graphs, and no more layers.
    ends = [c for c in stage_configs(engine_config) if c.is_first_stage or c.is_last_stage]
    progress(f"exporting for {_slice(sizer).name}")
    results = []
    for result in run_job(CompileJob(ends, "compile" if has_compiler() else "export", quick)):
        results.append(result)
        if not (result.skipped or result.error_message):
            done = "compiled" if result.program else "exported"
            progress(f"{done} {result.label} in {result.seconds:.1f} s")
    return assess(engine_config, results)


def assess(engine_config: EngineConfig, results: Sequence[GraphResult]) -> PlanReport:
    """The report on a deployment that fits by the server's arithmetic, given its graphs."""
    shapes = engine_config.shapes
    sizer = Sizer(engine_config.settings, engine_config.spec, engine_config.parallel_config)
    allowed, chip = sizer.memories(shapes), _slice(sizer).chip
    times = [_time(each) for each in results if not (each.skipped or each.error_message)]
    report = replace(
        _estimate(sizer, shapes),
        compiled=any(each.program for each in results),
        graphs=tuple(times),
        skipped_graphs=sum(each.skipped for each in results),
        compile_seconds=sum((time.compile_seconds or 0 for time in times), 0.0),
        notices=engine_config.notices,
    )
    if failed := [each for each in results if each.error_message]:
        others = ", ".join(dict.fromkeys(each.label for each in failed[1:]))
        reason = f"{failed[0].error_message}{f' (also failed: {others})' if others else ''}"
        return replace(report, fits=False, reason=reason)
    bounds = [step_bounds(config, chip) for config in stage_configs(engine_config)]
    slowest = (max(steps, key=lambda step: step.seconds) for steps in zip(*bounds, strict=True))
    report = replace(report, step_bounds=tuple(slowest))
    if not report.compiled:
        return report
    stages = {stage: _all_sizes(results, stage) for stage in {each.stage for each in results}}
    measured = [_measured(allowed[stage], graphs) for stage, graphs in stages.items()]
    fullest = max(measured, key=lambda memory: memory.total(shapes))
    report = replace(
        report,
        program_bytes=fullest.programs,
        scratch_bytes=fullest.scratch,
        startup_seconds=max(sum(each.seconds for each in graphs) for graphs in stages.values()),
    )
    return _verify_allowance(report, sizer, fullest.total(shapes))


def _estimate(sizer: Sizer, shapes: Shapes) -> PlanReport:
    """All that arithmetic alone can tell."""
    settings, parallel_config, tpu = sizer.settings, sizer.parallel_config, _slice(sizer)
    memory = max(sizer.memories(shapes), key=lambda each: each.total(shapes))
    per_slice = parallel_config.replicas_per_slice
    return PlanReport(
        fits=True,
        compiled=False,
        reason=None,
        model=settings.shown_model,
        tpu=tpu.name,
        dtype=parallel_config.dtype,
        quantization=checkpoint_quantization(sizer.spec) or settings.quantization,
        kv_cache_dtype=kv_cache_dtype(settings, parallel_config),
        tensor_parallel_size=parallel_config.tensor_parallel_size,
        expert_parallel=parallel_config.expert_parallel,
        pipeline_parallel_size=parallel_config.num_stages,
        replicas_per_slice=per_slice,
        slices=None if settings.replicas == "auto" else -(-settings.replica_range[1] // per_slice),
        hbm_bytes=tpu.chip.device_hbm_bytes,
        usable_bytes=sizer.budget(),
        weight_bytes=memory.weights,
        lora_bytes=memory.loras,
        table_bytes=memory.tables,
        program_bytes=memory.programs,
        scratch_bytes=memory.scratch,
        program_allowance_bytes=memory.programs,
        scratch_allowance_bytes=memory.scratch,
        kv_bytes=sum(memory.pools(shapes).values()) if shapes.num_pages > 1 else 0,
        kv_tokens=kv_tokens(shapes),
        full_length_requests=floor(max_concurrency(shapes)),
        max_model_len=shapes.max_model_len,
        max_num_seqs=shapes.max_num_seqs,
        block_size=shapes.page_size,
        cache_groups=tuple(_group_memories(sizer.spec.decoder, shapes, memory)),
        notices=(*sizer.notices(), *parallel_config.notices),
    )


def _group_memories(
    decoder: DecoderSpec, shapes: Shapes, memory: DeviceMemory
) -> Iterator[GroupMemory]:
    caches = layer_caches(decoder, shapes, range(decoder.num_layers)).values()
    for index, group in enumerate(shapes.cache_groups):
        pool = pool_of(shapes, index)
        yield GroupMemory(
            kind=CacheGroup.Kind.Name(group.kind).lower(),
            layers=sum(cache.group == index for cache in caches),
            window=group.window or None,
            block_size=group.page_size,
            pool=pool,
            pages=pool_sizes(shapes)[pool] - 1,
            bytes=memory.pools(shapes)[pool],
            pages_per_request=group.num_tables
            * max_entries(group, shapes.max_model_len, min_chunk(shapes)),
        )


def _time(result: GraphResult) -> GraphTime:
    program = result.program
    compiled = (program.compile_seconds, program.scratch_bytes) if program else (None, None)
    return GraphTime(result.label, result.stage, result.export_seconds, *compiled)


def _all_sizes(results: Sequence[GraphResult], stage: int) -> list[GraphResult]:
    """A stage's graphs. For a size that --quick skipped, the compiled size stands in."""
    graphs = [each for each in results if each.stage == stage]
    compiled = {each.name: each for each in graphs if each.program}
    return [compiled.get(each.name, each) if each.skipped else each for each in graphs]


def _measured(allowed: DeviceMemory, graphs: Sequence[GraphResult]) -> DeviceMemory:
    """One graph runs at a time, while the results of the one before it are still held."""
    programs = [each.program for each in graphs if each.program and not each.is_startup]
    results = [each.output_bytes - each.aliased_bytes for each in programs]
    running = (each.scratch_bytes + size for each, size in zip(programs, results, strict=True))
    code = sum(each.program_bytes for each in programs)
    return replace(allowed, programs=code, scratch=max(running) + max(results))


def _verify_allowance(report: PlanReport, sizer: Sizer, needed: int) -> PlanReport:
    """The server sizes its pool by the allowances. Memory beyond its share may cover an excess."""
    if needed <= report.usable_bytes:
        return report
    finding = (
        f"Programs and scratch take {gib(needed - report.usable_bytes)} more than the server "
        "allows for them"
    )
    if needed <= report.hbm_bytes:
        notice = f"{finding}, which the memory beyond --gpu-memory-utilization covers."
        return replace(report, notices=(*report.notices, notice))
    excess = (needed - report.hbm_bytes) / report.hbm_bytes
    share = floor((sizer.settings.gpu_memory_utilization - excess) * 100) / 100
    lower = try_change(sizer, {"gpu_memory_utilization": share}) if share > 0 else None
    reason = f"{finding}, and the chip would run out."
    return replace(report, fits=False, reason=reason, remedies=(lower,) if lower else ())


def _slice(sizer: Sizer) -> Slice:
    assert sizer.parallel_config.tpu is not None
    return sizer.parallel_config.tpu
