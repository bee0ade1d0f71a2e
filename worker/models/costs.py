"""How much arithmetic the parts of a model take, in multiplications. Nothing here needs torch."""

from math import prod

from .declarations.decoder import head_weights, layer_weights
from .spec import DecoderSpec, MoeSpec, VisionSpec


def active_parameters(decoder: DecoderSpec) -> float:
    """Those that one token is multiplied by, in the layers and the output head."""
    total = float(sum(prod(weight.shape) for weight in head_weights(decoder).values()))
    for index, layer in enumerate(decoder.layers):
        mlp = layer.mlp
        chosen = mlp.top_k / mlp.num_experts if isinstance(mlp, MoeSpec) else 1
        for weight in layer_weights(decoder, index).values():
            total += prod(weight.shape) * (chosen if weight.is_stacked else 1)
    return total


def sublayer_products(vision: VisionSpec) -> float:
    """For one tile, in the mean of the image encoder's attention and MLP."""
    patches, hidden = vision.patches_per_side**2, vision.hidden_size
    return patches * hidden * (2 * hidden + patches + vision.mlp_size)
