"""Sizes a deployment as the server does, from config.json alone."""

from typing import Any

from ...worker.config import WorkerConfig
from ...worker.files.model_files import ModelFiles
from ..config.engine import EngineConfig
from ..config.sizing.shapes import Sizer


def size_deployment(sizer: Sizer, files: ModelFiles, hf_config: dict[str, Any]) -> EngineConfig:
    """It has all that shapes a program, and no tokenizer or compile cache. Raises StartError."""
    shapes, notices = sizer.choose()
    return EngineConfig(
        settings=sizer.settings,
        files=files,
        tokenizer_files=files,
        hf_config=hf_config,
        generation_config={},
        eos_tokens=(),
        spec=sizer.spec,
        parallel_config=sizer.parallel_config,
        shapes=shapes,
        notices=(*notices, *sizer.parallel_config.notices),
    )


def stage_configs(engine_config: EngineConfig) -> list[WorkerConfig]:
    """One for each pipeline stage. All hosts of a stage run the same programs."""
    parallel = engine_config.parallel_config
    ranks = range(0, parallel.workers_per_replica, parallel.hosts_per_stage)
    return [engine_config.worker_config(rank) for rank in ranks]
