"""What PEFT's adapter_config.json says of an adapter, and the features that are refused."""

import math
import re
from typing import Annotated, Any

from pydantic import BaseModel, Field, FiniteFloat, ValidationError

from ...protos.errors import StartError

CONFIG_FILE = "adapter_config.json"

# Each must be null, false or empty.
_UNSUPPORTED = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that were trained whole",
    "lora_bias": "a bias of lora_B",
    "trainable_token_indices": "trainable tokens",
    "target_parameters": "LoRA on experts or other bare parameters",
    "alora_invocation_tokens": "Activated LoRA (aLoRA)",
    "layer_replication": "replicated layers",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
}
# They describe the adapter or its training, or count only beside a feature that is refused.
_IGNORED = {
    *("auto_mapping", "base_model_name_or_path", "peft_type", "peft_version", "revision"),
    *("task_type", "inference_mode", "runtime_config", "lora_dropout", "velora_config"),
    *("fan_in_fan_out", "megatron_config", "megatron_core", "ensure_weight_tying"),
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config"),
    "qalora_group_size",
}
# The others, such as PiSSA and LoftQ, also change the base model's weights.
_PLAIN_INITS = ("true", "false", "gaussian", "eva", "orthogonal", "nora", "mica")

_Rank = Annotated[int, Field(gt=0)]


class PeftConfig(BaseModel):
    """The defaults are PEFT's. A module is named as in the model that was trained."""

    r: _Rank = 8
    lora_alpha: FiniteFloat = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], _Rank] = {}
    alpha_pattern: dict[re.Pattern[str], FiniteFloat] = {}
    target_modules: list[str] | re.Pattern[str] | None = None
    exclude_modules: list[str] | re.Pattern[str] = []
    layers_to_transform: list[int] | int = []
    bias: str = "none"
    init_lora_weights: bool | str = True
    # A decoder has one list of layers, so its name tells nothing.
    layers_pattern: list[str] | str = []

    def rank(self, module: str) -> int:
        return _for_module(self.rank_pattern, module, self.r)

    def scaling(self, module: str) -> float:
        """What the product of lora_B and lora_A is multiplied by."""
        rank, alpha = self.rank(module), _for_module(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str, layer: int) -> bool:
        wanted, layers = self.target_modules, self.layers_to_transform
        if _matches(self.exclude_modules, module):
            return False
        if isinstance(wanted, re.Pattern):
            return wanted.pattern.lower() == "all-linear" or _matches(wanted, module)
        if wanted and module in wanted:
            return True
        layers = [layers] if isinstance(layers, int) else layers
        return (not wanted or _matches(wanted, module)) and (not layers or layer in layers)


def read_peft_config(raw: dict[str, Any]) -> PeftConfig:
    """From the contents of adapter_config.json. Raises StartError."""
    if (kind := raw.get("peft_type", "LORA")) != "LORA":
        raise StartError(f"Its peft_type is {kind!r:.80}, and only LORA is supported.")
    _check_features(raw)
    try:
        config = PeftConfig.model_validate({k: v for k, v in raw.items() if v is not None})
    except ValidationError as error:
        # Of a union, the last member is the pattern.
        problem = error.errors()[-1]
        raise StartError(
            f"{problem['loc'][0]} in {CONFIG_FILE} has {problem['input']!r:.80}: {problem['msg']}."
        ) from None
    if config.bias != "none":
        raise _unsupported("trained biases", "bias", config.bias)
    if str(config.init_lora_weights).lower() not in _PLAIN_INITS:
        raise StartError(
            f"Its init_lora_weights={config.init_lora_weights!r:.80} changes the base model's "
            "weights, which is not supported. Save it as a plain adapter, with PEFT's "
            "path_initial_model_for_weight_conversion."
        )
    return config


def _check_features(raw: dict[str, Any]) -> None:
    for key, value in raw.items():
        if not value or key in _IGNORED or key in PeftConfig.model_fields:
            continue
        if key in _UNSUPPORTED:
            raise _unsupported(_UNSUPPORTED[key], key, value)
        raise StartError(
            f"{CONFIG_FILE} sets {key:.80}={value!r:.80}, which podserve does not know. If that "
            "changes no result, remove it."
        )


def _unsupported(feature: str, key: str, value: object) -> StartError:
    return StartError(
        f"It uses {feature} ({key}={value!r:.80} in {CONFIG_FILE}), which is not supported."
    )


def _for_module[Value](patterns: dict[re.Pattern[str], Value], module: str, other: Value) -> Value:
    """The value of the first pattern that matches the name's end, from its start or from a dot."""
    starts = [0, *(dot.end() for dot in re.finditer(r"\.", module))]
    for pattern, value in patterns.items():
        if any(pattern.fullmatch(module, start) for start in starts):
            return value
    return other


def _matches(wanted: list[str] | re.Pattern[str], module: str) -> bool:
    if isinstance(wanted, re.Pattern):
        return bool(wanted.fullmatch(module))
    return any(f".{module}".endswith(f".{name}") for name in wanted)
