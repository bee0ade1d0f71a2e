"""Applies --hf-overrides to the contents of a config.json."""

from typing import Any

from .config_values import HfConfig

_SUB_CONFIGS = ("text_config", "vision_config")
_ROPE_KEYS = ("rope_scaling", "rope_parameters", "rope_theta")
# These have RoPE for each type of layer, and transformers merges their keys itself.
_ROPE_BY_LAYER_TYPE = ("gemma3_text", "gemma4_text")


def with_overrides(config: HfConfig, overrides: HfConfig) -> dict[str, Any]:
    """As in vLLM, a key replaces the file's, and one for a sub-config is applied inside that."""
    merged = {**config, **overrides}
    for key in _SUB_CONFIGS:
        if key in config and key in overrides:
            merged[key] = with_overrides(config[key], overrides[key])
    has_one_rope = config.get("model_type") not in _ROPE_BY_LAYER_TYPE
    if has_one_rope and any(key in overrides for key in _ROPE_KEYS):
        merged = {key: value for key, value in merged.items() if key not in _ROPE_KEYS}
        merged["rope_parameters"] = _merge_rope(config, overrides)
    return merged


def _merge_rope(config: HfConfig, overrides: HfConfig) -> dict[str, Any]:
    """RoPE has an old and a new spelling, and the file and the overrides may each use either.

    A scaling replaces the file's, and keeps the file's base unless it has one of its own.
    """

    def scaling(source: HfConfig) -> dict[str, Any]:
        return dict(source.get("rope_scaling") or source.get("rope_parameters") or {})

    def base(source: HfConfig) -> float | None:
        return scaling(source).get("rope_theta") or source.get("rope_theta")

    replaces_scaling = "rope_scaling" in overrides or "rope_parameters" in overrides
    theta = base(overrides) or base(config)
    return scaling(overrides if replaces_scaling else config) | (
        {"rope_theta": theta} if theta else {}
    )
