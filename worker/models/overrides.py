"""Applies --hf-overrides to the contents of a config.json."""

from typing import Any

from .hf_config import HfConfig

_SUB_CONFIGS = ("text_config", "vision_config")


def with_overrides(config: HfConfig, overrides: HfConfig) -> dict[str, Any]:
    """As in vLLM, a key replaces the file's, and one for a sub-config is applied inside that."""
    merged = {**config, **overrides}
    for key in _SUB_CONFIGS:
        if key in config and key in overrides:
            merged[key] = with_overrides(config[key], overrides[key])
    return merged
