"""`podserve compile`: fills the compile cache with the programs that workers will ask for."""

import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from ...protos.errors import StartError
from ...protos.urls import without_secrets
from ...worker.backend.compilation.cache_stores import default_folder
from ...worker.weights.weight_files import WeightFiles
from ..config.compile_cache import make_compile_cache_config
from ..config.engine import EngineConfig, read_model
from ..config.parallel import ParallelConfig, make_parallel_config
from ..config.settings import Settings
from ..config.sizing.shapes import Sizer
from .compiler import HOW_TO_INSTALL, CompileJob, has_compiler, run_job
from .sizing import size_deployment, stage_configs


def fill_cache(settings: Settings, progress: Callable[[str], None]) -> str:
    """Gives a summary of what it did. Raises StartError."""
    started = time.perf_counter()
    cache, parallel_config = make_compile_cache_config(settings), make_parallel_config(settings)
    if cache is None:
        raise StartError("The compile cache is off, so nothing can be saved. Turn it on.")
    _check_target(parallel_config)
    deployments = possible_deployments(settings, parallel_config)
    for notice in dict.fromkeys(notice for each in deployments for notice in each.notices):
        progress(notice)
    configs = [
        replace(config, compile_cache=cache)
        for each in deployments
        for config in stage_configs(each)
    ]
    progress(f"compiling for {parallel_config}")
    compiled = skipped = 0
    with closing(run_job(CompileJob(configs, "save"))) as results:
        for result in results:
            if result.error_message:
                raise StartError(result.error_message)
            if result.skipped:
                skipped += 1
                continue
            compiled += 1
            stage = f" of stage {result.stage}" if parallel_config.num_stages > 1 else ""
            progress(f"compiled {result.label}{stage} in {result.seconds:.1f} s")
    return (
        f"{without_secrets(cache.location or default_folder())} has all {compiled + skipped} "
        f"programs of {settings.shown_model} on {parallel_config}: {compiled} compiled in "
        f"{time.perf_counter() - started:.0f} s, and {skipped} there already."
    )


def possible_deployments(settings: Settings, parallel_config: ParallelConfig) -> list[EngineConfig]:
    """Each that the server may make of these settings. It reads tensors' names, and no values.

    The server unties an output head that differs from the embedding, which only their values tell.
    """
    files, config, spec = read_model(settings)
    deployment = size_deployment(Sizer(settings, spec, parallel_config), files, config)
    if spec.pooling or not spec.decoder.tied_embeddings:
        return [deployment]
    weights = WeightFiles(files)
    if not (weights.names and weights.has_any(spec.decoder.head_names)):
        return [deployment]
    untied = replace(spec, decoder=replace(spec.decoder, tied_embeddings=False))
    notice = (
        "config.json ties the output head to the embedding, but the checkpoint has a head too. The "
        "server loads that if it differs, so the programs of both cases are compiled."
    )
    # If the model does not fit with a head of its own, no worker will ask for those programs.
    with suppress(StartError):
        other = size_deployment(Sizer(settings, untied, parallel_config), files, config)
        return [deployment, replace(other, notices=(notice,))]
    return [deployment]


def _check_target(parallel_config: ParallelConfig) -> None:
    if parallel_config.device == "tpu" and not has_compiler():
        raise StartError(f"Cannot compile for {parallel_config}. {HOW_TO_INSTALL}")
    if parallel_config.device == "cpu" and parallel_config.hosts_per_stage > 1:
        raise StartError(
            f"Cannot compile for the CPUs of {parallel_config.hosts_per_stage} hosts, which exist "
            "as devices only while those hosts run together. Start the server once instead: its "
            "workers save their programs."
        )
