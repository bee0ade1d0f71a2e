"""Reads the rope_parameters of a config.json."""

import json

from .config_values import HfConfig, invalid, read_size, unsupported
from .spec import RopeScaling, RopeSpec

_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# They divide the frequencies among time, height and width, which for text are one position.
_MULTIMODAL_KEYS = ("mrope_section", "mrope_interleaved")


def read_rope(config: HfConfig, head_dim: int, may_be_partial: bool) -> RopeSpec:
    rope = {k: v for k, v in config["rope_parameters"].items() if k not in _MULTIMODAL_KEYS}
    kind = rope.get("rope_type", "default")
    if kind not in _ROPE_TYPES:
        raise unsupported(f"the RoPE type {kind!r:.80}", f"Supported: {', '.join(_ROPE_TYPES)}.")
    # Proportional RoPE spans the whole head, with frequencies of 0 for the rest.
    share = 1.0 if kind == "proportional" else rope.pop("partial_rotary_factor", 1.0)
    if share != 1.0 and not may_be_partial:
        raise unsupported(f"partial_rotary_factor={share} in this family")
    rotary_dim, theta = int(head_dim * share), float(rope["rope_theta"])
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise invalid(f"RoPE cannot rotate {rotary_dim} values of a head of {head_dim}")
    if kind == "default":
        return RopeSpec(rotary_dim, theta)
    if original := config.get(_ORIGINAL_CONTEXT):
        rope[_ORIGINAL_CONTEXT] = original
    scaling = RopeScaling(json.dumps(rope, sort_keys=True), config["max_position_embeddings"])
    return RopeSpec(rotary_dim, theta, scaling)


def read_max_context(config: HfConfig) -> int:
    """As in vLLM, YaRN extends the context without a change of max_position_embeddings."""
    rope, context = config["rope_parameters"], config["max_position_embeddings"]
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        original = config.get(_ORIGINAL_CONTEXT) or rope[_ORIGINAL_CONTEXT]
        context = max(context, int(rope["factor"] * original))
    return read_size("max_context", context)
