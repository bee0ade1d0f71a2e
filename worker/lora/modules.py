"""Matches the tensors in an adapter's header with a model's projections, and checks them."""

import re
from dataclasses import dataclass

from ...protos.errors import StartError
from ..models.spec import ModelSpec
from ..weights.safetensors_file import FLOAT_DTYPES, SafetensorsFile
from .peft_config import CONFIG_FILE, PeftConfig
from .targets import Projection, layer_modules

_PEFT_PREFIX = "base_model.model."
_TENSOR = re.compile(r"(?P<module>.+)\.lora_[AB]\.weight")
# A decoder's layers, by itself, under a head, or in a multimodal model of any age.
_MODULE = re.compile(
    r"(?P<layers>(?:model\.|language_model\.|text_model\.)*layers)\.(?P<layer>\d{1,9})\.(?P<name>.+)"
)
_ENCODER = re.compile(r"vision|visual|audio|multi_modal_projector|connector")
# What a tensor that fits no projection is, by its name.
_UNSUPPORTED = {
    r"lora_magnitude_vector": "DoRA",
    _ENCODER.pattern: "LoRA on an image encoder",
    r"embed_tokens|lora_embedding_": "a changed embedding",
    r"lm_head|(^|\.)score\.": "a changed output head",
    r"\.experts\.": "LoRA on routed experts",
    r"\.(gate|router)\.": "LoRA on the router of experts",
    r"\.bias$": "trained biases",
}


@dataclass(frozen=True)
class LoraModule:
    """A linear module that the adapter changes, by `scaling * lora_B @ lora_A`."""

    layer: int
    # The names of the tensors [rank, inputs] and [outputs, rank] in the file.
    lora_a: str
    lora_b: str
    scaling: float
    projections: list[Projection]


def find_modules(
    file: SafetensorsFile, config: PeftConfig, spec: ModelSpec, max_rank: int
) -> list[LoraModule]:
    """Raises StartError unless the adapter is one of this model, and all of it can be served."""
    return _ModuleFinder(file, config, spec, max_rank).find_all()


class _ModuleFinder:
    def __init__(
        self, file: SafetensorsFile, config: PeftConfig, spec: ModelSpec, max_rank: int
    ) -> None:
        self._file, self._config, self._spec, self._max_rank = file, config, spec, max_rank
        self._layers = [layer_modules(spec.decoder, i) for i in range(spec.decoder.num_layers)]

    def find_all(self) -> list[LoraModule]:
        found: dict[str, re.Match[str]] = {}
        for tensor in sorted(self._file.entries):
            if not self._is_of_unused_encoder(tensor):
                place = self._place_of(tensor)
                found[tensor.rpartition(".lora_")[0]] = place
        if not found:
            raise StartError("It has no LoRA weights for the language model.")
        modules = [self._module(stem, place) for stem, place in found.items()]
        names = [each.name for module in modules for each in module.projections]
        if len(set(names)) < len(names):
            raise StartError("It has one projection under two names.")
        self._check_complete(list(found.values()))
        return modules

    def _is_of_unused_encoder(self, tensor: str) -> bool:
        spec = self._spec
        has_unused = spec.skipped_vision or spec.has_unsupported_encoders
        return bool(has_unused and _ENCODER.search(tensor))

    def _place_of(self, tensor: str) -> re.Match[str]:
        lora = _TENSOR.fullmatch(tensor.removeprefix(_PEFT_PREFIX))
        place = lora and _MODULE.fullmatch(lora["module"])
        layer = int(place["layer"]) if place else 0
        if place and layer < len(self._layers) and place["name"] in self._layers[layer]:
            return place
        for pattern, feature in _UNSUPPORTED.items():
            if re.search(pattern, tensor):
                raise StartError(f"It uses {feature} ({tensor:.200}), which is not supported.")
        raise StartError(
            f"It has {tensor:.200}, which is no LoRA weight of a projection in this "
            f"{self._spec.model_type} model of {len(self._layers)} layers. Check that it was "
            "trained on this model."
        )

    def _module(self, stem: str, place: re.Match[str]) -> LoraModule:
        config, module, layer = self._config, place[0], int(place["layer"])
        if not config.targets(module, layer):
            raise StartError(f"It has weights for {module}, which {CONFIG_FILE} does not target.")
        if (rank := config.rank(module)) > self._max_rank:
            raise StartError(
                f"{module} has the rank {rank}, which is more than --max-lora-rank "
                f"{self._max_rank}."
            )
        projections = self._layers[layer][place["name"]]
        lora_a, lora_b = f"{stem}.lora_A.weight", f"{stem}.lora_B.weight"
        self._check_tensor(lora_a, (rank, projections[0].weight.shape[1]), rank)
        self._check_tensor(lora_b, (projections[0].module_outputs, rank), rank)
        return LoraModule(layer, lora_a, lora_b, config.scaling(module), projections)

    def _check_tensor(self, name: str, shape: tuple[int, int], rank: int) -> None:
        entry = self._file.entries.get(name)
        if entry is None:
            raise StartError(f"It lacks {name}.")
        if entry.shape != shape:
            raise StartError(
                f"{name} has the shape {list(entry.shape)}, but this model and the rank {rank} in "
                f"{CONFIG_FILE} make it {list(shape)}. Check that it was trained on this model."
            )
        if entry.dtype not in FLOAT_DTYPES:
            raise StartError(f"{name} is stored as {entry.dtype:.80}. Save it in float32.")
        self._file.dtype(name)

    def _check_complete(self, places: list[re.Match[str]]) -> None:
        """An adapter of a model with fewer layers may have the right shapes."""
        present = {place[0] for place in places}
        for layers, name in dict.fromkeys((place["layers"], place["name"]) for place in places):
            for layer, modules in enumerate(self._layers):
                module = f"{layers}.{layer}.{name}"
                if (
                    name in modules
                    and module not in present
                    and self._config.targets(module, layer)
                ):
                    raise StartError(
                        f"It has no weights for {module}, which {CONFIG_FILE} targets. Check that "
                        "it was trained on this model."
                    )
