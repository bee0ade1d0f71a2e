"""Reads a checkpoint's quantization_config, and refuses every format but FP8 and MXFP4."""

import re
from typing import Any

from .config_values import HfConfig, invalid, unsupported
from .spec import Fp8Checkpoint

_SUPPORTED = (
    "Supported: FP8 (e4m3) weights, as quant_method fp8 or compressed-tensors, and mxfp4 for "
    "gpt-oss. Or serve the unquantized model, with --quantization int8 or fp8 if it is too large."
)
_STRATEGY_BLOCKS = {"tensor": (None, None), "channel": (1, None)}


def has_mxfp4_experts(config: HfConfig) -> bool:
    """Other families lay out MXFP4 in other ways."""
    method = (config.get("quantization_config") or {}).get("quant_method")
    return method == "mxfp4" and config.get("model_type") == "gpt_oss"


def read_fp8_checkpoint(config: HfConfig) -> Fp8Checkpoint | None:
    """None for a checkpoint that is not quantized, or is in MXFP4. Raises StartError."""
    quantization = config.get("quantization_config") or config.get("compression_config")
    if not quantization or has_mxfp4_experts(config):
        return None
    _require(quantization, "quant_method", "fp8", "compressed-tensors")
    read = _read_fp8 if quantization["quant_method"] == "fp8" else _read_compressed_tensors
    checkpoint = read(quantization)
    for pattern in (*checkpoint.targets, *checkpoint.ignored):
        try:
            re.compile(pattern)
        except re.error as error:
            raise invalid(f"a module's pattern in quantization_config: {error}") from None
    return checkpoint


def _read_fp8(config: HfConfig) -> Fp8Checkpoint:
    _require(config, "fmt", "e4m3", None)
    _require(config, "expert_dtype", "fp8", None)
    _require(config, "scale_fmt", "float", "ue8m0", None)
    block = config.get("weight_block_size")
    ignored = (*(config.get("modules_to_not_convert") or ()), *(config.get("ignored_layers") or ()))
    return Fp8Checkpoint(
        block=_read_block(block) if block else _STRATEGY_BLOCKS["tensor"],
        targets=(".*",),
        # transformers takes each as a pattern for the start of a name, or as the end of one.
        ignored=tuple(rf"(?:{name})(?:\.|$)|.*{re.escape(name)}$" for name in ignored),
        has_kv_scales=bool(config.get("kv_cache_scheme")),
    )


def _read_compressed_tensors(config: HfConfig) -> Fp8Checkpoint:
    _require(config, "transform_config", None, {})
    _require(config, "moe_sparsity_config", None, {})
    _require(config.get("sparsity_config") or {}, "format", "dense", None)
    groups = [each for each in (config.get("config_groups") or {}).values() if each.get("weights")]
    if groups:
        _require(config, "format", "float-quantized", "naive-quantized")
    blocks = {_read_strategy(group["weights"]) for group in groups} or {(None, None)}
    if len(blocks) > 1:
        raise unsupported("config_groups of several strategies in quantization_config", _SUPPORTED)
    return Fp8Checkpoint(
        block=blocks.pop(),
        targets=tuple(_module_pattern(name) for group in groups for name in group["targets"]),
        ignored=tuple(map(_module_pattern, config.get("ignore") or ())),
        has_kv_scales=(config.get("kv_cache_scheme") or {}).get("type") == "float",
    )


def _read_strategy(weights: HfConfig) -> tuple[int | None, int | None]:
    _require(weights, "type", "float")
    _require(weights, "num_bits", 8)
    _require(weights, "symmetric", True, None)
    _require(weights, "strategy", "block", *_STRATEGY_BLOCKS)
    return _STRATEGY_BLOCKS.get(weights["strategy"]) or _read_block(weights["block_structure"])


def _read_block(block: Any) -> tuple[int, int]:
    if not isinstance(block, list) or [type(n) is int and n > 0 for n in block] != [True, True]:
        raise invalid(f"the block of quantization_config is {block!r:.80}, not two sizes")
    return block[0], block[1]


def _module_pattern(name: str) -> str:
    """compressed-tensors names a module by its class, by a pattern, or in full."""
    if name == "Linear":
        return ".*"
    return name.removeprefix("re:") if name.startswith("re:") else f"{re.escape(name)}$"


def _require(config: HfConfig, key: str, *allowed: Any) -> None:
    if config.get(key) not in allowed:
        raise unsupported(f"{key}={config.get(key)!r:.80} of quantization_config", _SUPPORTED)
