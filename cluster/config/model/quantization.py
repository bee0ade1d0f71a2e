"""What --quantization and --kv-cache-dtype come to for one model."""

from dataclasses import replace
from typing import Literal

from ....protos.errors import StartError
from ....worker.models.spec import ModelSpec
from ....worker.weights.formats import OnlineQuantization
from ....worker.weights.sizing import page_bytes
from ..parallel import ParallelConfig
from ..settings import Settings


def online_quantization(settings: Settings, spec: ModelSpec) -> OnlineQuantization | None:
    """What the weights are quantized to while they load. Raises StartError."""
    asked, own = settings.quantization, checkpoint_quantization(spec)
    if asked in (None, own):
        return None
    if asked == "mxfp4":
        raise StartError(
            "--quantization mxfp4 needs a checkpoint that is in MXFP4, as gpt-oss's is. "
            "Leave it out."
        )
    if own:
        raise StartError(
            f"--quantization {asked} would round an {own.upper()} checkpoint again, and make it "
            "no smaller. Leave it out."
        )
    return asked


def checkpoint_quantization(spec: ModelSpec) -> Literal["fp8", "mxfp4"] | None:
    """Of the weights. A checkpoint may also be quantized in its KV cache alone."""
    if any(moe.is_mxfp4 for moe in spec.decoder.moes):
        return "mxfp4"
    return "fp8" if spec.decoder.fp8_checkpoint and spec.decoder.fp8_checkpoint.targets else None


def kv_cache_dtype(settings: Settings, parallel: ParallelConfig) -> str:
    return parallel.dtype if settings.kv_cache_dtype == "auto" else settings.kv_cache_dtype


def with_kv_cache_dtype(settings: Settings, spec: ModelSpec) -> ModelSpec:
    if settings.kv_cache_dtype not in ("fp8", "bfloat16"):
        return spec
    return replace(spec, decoder=spec.decoder.with_cache_dtype(settings.kv_cache_dtype))


def kv_cache_notices(settings: Settings, spec: ModelSpec, parallel: ParallelConfig) -> list[str]:
    """A notice, if an FP8 cache is no smaller than the model's own."""
    if settings.kv_cache_dtype != "fp8":
        return []
    fp8, plain = (
        sum(
            page_bytes(x.mixer, parallel.device, parallel.dtype, parallel.shards, 1) for x in layers
        )
        for layers in (spec.decoder.layers, spec.decoder.with_cache_dtype(None).layers)
    )
    if fp8 < plain:
        return []
    return [
        "--kv-cache-dtype fp8 saves no memory here: each device has one KV head, which the TPU "
        "kernel pads to two. Without the flag the cache is as large, and more exact."
    ]
