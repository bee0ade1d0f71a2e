"""Reads a config.json into a ModelSpec, and refuses by name what is not implemented."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from typing import Any

from ..errors import StartError
from .spec import DecoderSpec, Llama3Scaling, ModelSpec
from .vision_families import VISION_FAMILIES

Config = Mapping[str, Any]


def _llama(base: DecoderSpec, config: Config) -> DecoderSpec:
    bias = config["attention_bias"]
    return replace(base, qkv_bias=bias, out_bias=bias, mlp_bias=config["mlp_bias"])


def _mistral(base: DecoderSpec, config: Config) -> DecoderSpec:
    return replace(base, sliding_window=config["sliding_window"])


def _qwen2(base: DecoderSpec, config: Config) -> DecoderSpec:
    return replace(base, qkv_bias=True, sliding_window=_qwen_window(config))


def _qwen3(base: DecoderSpec, config: Config) -> DecoderSpec:
    bias = config["attention_bias"]
    window = _qwen_window(config)
    return replace(base, qkv_bias=bias, out_bias=bias, qk_norm=True, sliding_window=window)


def _qwen_window(config: Config) -> int | None:
    return config["sliding_window"] if "sliding_attention" in config["layer_types"] else None


_DECODERS: dict[str, Callable[[DecoderSpec, Config], DecoderSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
}


def read_spec(raw: Config) -> ModelSpec:
    """The model that the contents of a config.json describe."""
    model_type = raw.get("model_type")
    supported = [*_DECODERS, *VISION_FAMILIES]
    if model_type not in supported:
        raise _unsupported(f"the model type {model_type!r}", f"Supported: {', '.join(supported)}.")
    if raw.get("quantization_config"):
        raise _unsupported(
            "a checkpoint with a quantization_config",
            "Serve the unquantized model, with --quantization int8 if it is too large.",
        )
    for architecture in raw.get("architectures") or ():
        if not architecture.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise _unsupported(f"the architecture {architecture}", "It does not generate text.")
    config = _with_defaults(raw)
    if model_type in VISION_FAMILIES:
        return VISION_FAMILIES[model_type](config, read_decoder(config["text_config"]))
    return ModelSpec(model_type, read_decoder(config))


def read_decoder(config: Config) -> DecoderSpec:
    """The decoder of a config that has all of its family's defaults filled in."""
    family = _DECODERS.get(config["model_type"])
    if family is None:
        raise _unsupported(f"a language model of the type {config['model_type']!r}")
    if config["hidden_act"] != "silu":
        raise _unsupported(f"hidden_act={config['hidden_act']!r}")
    heads, rope = config["num_attention_heads"], config["rope_parameters"]
    base = DecoderSpec(
        num_layers=config["num_hidden_layers"],
        hidden_size=config["hidden_size"],
        mlp_size=config["intermediate_size"],
        num_heads=heads,
        num_kv_heads=config["num_key_value_heads"] or heads,
        head_dim=config.get("head_dim") or config["hidden_size"] // heads,
        vocab_size=config["vocab_size"],
        max_context=config["max_position_embeddings"],
        norm_eps=config["rms_norm_eps"],
        rope_theta=rope["rope_theta"],
        rope_scaling=_rope_scaling(rope),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
    )
    return family(base, config)


def _rope_scaling(rope: Config) -> Llama3Scaling | None:
    if rope.get("partial_rotary_factor", 1.0) != 1.0:
        raise _unsupported(f"partial_rotary_factor={rope['partial_rotary_factor']}")
    kind = rope.get("rope_type", "default")
    if kind == "default":
        return None
    if kind != "llama3":
        raise _unsupported(f"the RoPE scaling {kind!r}", "Supported: none, and llama3.")
    return Llama3Scaling(
        rope["factor"],
        rope["low_freq_factor"],
        rope["high_freq_factor"],
        rope["original_max_position_embeddings"],
    )


def _with_defaults(raw: Config) -> Config:
    """A config.json omits the defaults of its family, and old ones spell RoPE otherwise."""
    from transformers import CONFIG_MAPPING  # Slow to import, and a worker never needs it.

    try:
        return CONFIG_MAPPING[raw["model_type"]].from_dict(deepcopy(dict(raw))).to_dict()
    except Exception as error:
        raise StartError(f"config.json is not valid: {' '.join(str(error).split())}") from error


def _unsupported(what: str, advice: str = "") -> StartError:
    return StartError(f"podserve does not implement {what}. {advice}".strip())
