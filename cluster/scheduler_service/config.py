"""The scheduler's configuration for a deployment."""

import gc
import secrets
from typing import Any

from ...scheduler.config import DraftModelConfig, EncoderConfig, NgramConfig, SchedulerConfig
from ...worker.models.costs import active_parameters, sublayer_products
from ...worker.models.spec import ModelSpec
from ..config.engine import EngineConfig
from ..config.settings import Settings

# What a step costs beyond its bucket, in tokens. On a CPU that is the fixed work of a step. A TPU
# reads its weights in the time that it needs for a few hundred tokens, so there a small step is
# hardly cheaper than a padded one.
_STEP_OVERHEAD = {"cpu": 12, "tpu": 128}
# The pixels that one worker may hold or await.
_PIXEL_BUDGET_BYTES = 64 << 20


def scheduler_config(engine_config: EngineConfig) -> SchedulerConfig:
    settings, parallel_config = engine_config.settings, engine_config.parallel_config
    vision = engine_config.spec.vision
    return SchedulerConfig(
        shapes=engine_config.shapes,
        num_stages=parallel_config.num_stages,
        hosts_per_stage=parallel_config.hosts_per_stage,
        async_scheduling=settings.async_scheduling,
        speculation=_speculation(settings.speculative_config, engine_config.spec),
        encoder=_encoder(engine_config.spec, parallel_config.shards),
        step_overhead=_STEP_OVERHEAD[parallel_config.device],
        pixel_budget_tiles=_PIXEL_BUDGET_BYTES // (3 * vision.tile_size**2) if vision else 0,
        first_ticket=1 + secrets.randbits(62),
        **scheduler_limits(settings),
    )


def scheduler_limits(settings: Settings) -> dict[str, Any]:
    return {
        "max_queued_requests": settings.max_queued_requests,
        "step_timeout": settings.step_timeout,
        "compile_timeout": max(settings.startup_timeout, settings.step_timeout),
        "recovery_timeout": settings.recovery_timeout,
        "leave_timeout": settings.shutdown_timeout,
    }


def _speculation(given: dict[str, Any], spec: ModelSpec) -> NgramConfig | DraftModelConfig | None:
    if spec.draft:
        cost = active_parameters(spec.draft.decoder) / active_parameters(spec.decoder)
        return DraftModelConfig(given["num_speculative_tokens"], cost)
    keys = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")
    return NgramConfig(*(given[key] for key in keys)) if given else None


def _encoder(spec: ModelSpec, shards: int) -> EncoderConfig:
    if spec.vision is None:
        return EncoderConfig()
    # Devices divide the decoder among them, and each runs the whole encoder.
    cost = shards * sublayer_products(spec.vision) / active_parameters(spec.decoder)
    return EncoderConfig(spec.vision.num_sublayers, cost)


def collect_garbage_rarely() -> None:
    """A full collection walks every sequence while all devices wait, and finds next to nothing.

    Only a failed replica leaves cycles behind. With these thresholds a steady load, which frees as
    many objects as it makes, causes no collection at all. Call it only in a process that the
    scheduler has to itself.
    """
    gc.set_threshold(100_000, 10, 10)
