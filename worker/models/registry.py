"""The model types that podserve serves, and reading a config.json into a ModelSpec."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace

from ...protos.errors import StartError
from .config_values import HfConfig, check_finite, unsupported
from .families import (
    gemma3,
    gemma3_vision,
    gemma4,
    gpt_oss,
    granite_moe,
    idefics3,
    llama,
    llava,
    mistral,
    mixtral,
    qwen2,
    qwen2_moe,
    qwen3,
    qwen3_5,
    qwen3_moe,
    text_only,
)
from .hf_config import within_foreign_windows
from .quantization_config import read_fp8_checkpoint
from .spec import DecoderSpec, ModelSpec

_TEXT_FAMILIES: dict[str, Callable[[HfConfig], DecoderSpec]] = {
    "llama": llama.read_decoder,
    "mistral": mistral.read_decoder,
    "qwen2": qwen2.read_decoder,
    "qwen3": qwen3.read_decoder,
    "mixtral": mixtral.read_decoder,
    "qwen2_moe": qwen2_moe.read_decoder,
    "qwen3_moe": qwen3_moe.read_decoder,
    "granitemoe": granite_moe.read_decoder,
    "granitemoeshared": granite_moe.read_decoder,
    "gemma3_text": gemma3.read_decoder,
    "gemma4_text": gemma4.read_decoder,
    "gpt_oss": gpt_oss.read_decoder,
    "qwen3_5_text": qwen3_5.read_decoder,
    "qwen3_5_moe_text": qwen3_5.read_decoder,
}
# Each is also given the decoder that its text_config describes.
_VISION_FAMILIES: dict[str, Callable[[HfConfig, DecoderSpec], ModelSpec]] = {
    "llava": llava.read_model,
    "idefics3": idefics3.read_model,
    "smolvlm": idefics3.read_model,
    "gemma3": gemma3_vision.read_model,
    "gemma4": text_only.read_model,
    "qwen3_5": text_only.read_model,
    "qwen3_5_moe": text_only.read_model,
}
# Keys that transformers obeys in any family, each with the value that podserve implements.
_FIXED_KEYS = {
    "is_causal": True,
    "per_layer_config": None,
    "kv_sharing_modes": None,
    "configuration_files": None,
}


def read_spec(raw: HfConfig) -> ModelSpec:
    """The model that the contents of a config.json describe. Raises StartError."""
    model_type = raw.get("model_type")
    supported = [*_TEXT_FAMILIES, *_VISION_FAMILIES]
    if model_type not in supported:
        raise unsupported(f"the model type {model_type!r}", f"Supported: {', '.join(supported)}.")
    _check_fixed_keys(raw, _FIXED_KEYS)
    _check_fixed_keys(raw.get("text_config") or {}, _FIXED_KEYS)
    _check_fixed_keys(raw.get("vision_config") or {}, _FIXED_KEYS | {"is_causal": False})
    _check_architectures(raw)
    check_finite(raw)
    fp8 = read_fp8_checkpoint(raw) or read_fp8_checkpoint(raw.get("text_config") or {})
    config, has_vision = _with_defaults(raw), model_type in _VISION_FAMILIES
    decoder = _read_decoder(config["text_config"] if has_vision else config)
    decoder = replace(decoder, fp8_checkpoint=fp8)
    if has_vision:
        return _VISION_FAMILIES[model_type](config, decoder)
    return ModelSpec(model_type, decoder)


def _read_decoder(config: HfConfig) -> DecoderSpec:
    if config["model_type"] not in _TEXT_FAMILIES:
        raise unsupported(f"a language model of the type {config['model_type']!r}")
    return within_foreign_windows(_TEXT_FAMILIES[config["model_type"]](config), config)


def _check_fixed_keys(raw: HfConfig, fixed: HfConfig) -> None:
    for key, value in fixed.items():
        is_read = key == "per_layer_config" and raw.get("model_type") == "gemma4_text"
        if not is_read and raw.get(key) not in (value, None, {}, []):
            raise unsupported(
                f"{key}={raw[key]!r:.80} of config.json",
                "To serve the model without it, set the key to null with --hf-overrides.",
            )


def _check_architectures(raw: HfConfig) -> None:
    for architecture in raw.get("architectures") or ():
        # A base model generates text if its embedding is tied, or its checkpoint has a head.
        base = f"{raw['model_type']}model".replace("_", "")
        is_base = architecture.lower().replace("_", "") == base
        if not is_base and not architecture.endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise unsupported(f"the architecture {architecture}", "It does not generate text.")


def _with_defaults(raw: HfConfig) -> HfConfig:
    """A config.json omits the defaults of its family, and old ones spell RoPE otherwise."""
    from transformers import CONFIG_MAPPING  # Slow to import, and a worker seldom needs it.

    try:
        return CONFIG_MAPPING[raw["model_type"]].from_dict(deepcopy(dict(raw))).to_dict()
    except Exception as error:
        raise StartError(f"config.json is not valid: {' '.join(str(error).split())}") from error
