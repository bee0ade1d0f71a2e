"""The projections that an adapter may change. Nothing here needs torch."""

from dataclasses import dataclass

from ..models.declarations.decoder import layer_weights
from ..models.declarations.weight import Weight, Weights
from ..models.spec import DecoderSpec


@dataclass(frozen=True)
class Projection:
    """A projection of the forward pass, as a part of a linear module of transformers."""

    name: str
    weight: Weight
    # The module's outputs, and the first of them that is this projection's.
    module_outputs: int
    first_output: int = 0


def lora_targets(spec: DecoderSpec, layer: int) -> Weights:
    """The matrices of one layer, by the name that `linear` is given."""
    return {
        name.removesuffix(".weight"): weight
        for name, weight in layer_weights(spec, layer).items()
        if name.endswith(".weight") and not name.endswith(".router.weight")
    }


def layer_modules(spec: DecoderSpec, layer: int) -> dict[str, list[Projection]]:
    """By each name that a module may have within its layer, such as `self_attn.q_proj`."""
    modules: dict[str, list[Projection]] = {}
    prefix = f"{spec.prefixes[0]}layers.{layer}."
    for name, weight in lora_targets(spec, layer).items():
        alone = Projection(name, weight, weight.shape[0])
        fused = Projection(name, weight, weight.fused_rows, weight.fused_start)
        for sources, projection in ((weight.sources, alone), (weight.fused_sources, fused)):
            for source in (each for each in sources if each.startswith(prefix)):
                module = source.removeprefix(prefix).removesuffix(".weight")
                modules.setdefault(module, []).append(projection)
    return modules
