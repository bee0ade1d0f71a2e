"""Which layers and weights each pipeline stage holds. Nothing here needs torch."""

from .declarations.decoder import embedding_weights, head_weights, layer_weights
from .declarations.weight import Weights
from .pooling.weights import pooler_weights
from .spec import ModelSpec
from .vision.weights import encoder_weights


def stage_layers(num_layers: int, num_stages: int, stage: int) -> range:
    """The layers of one pipeline stage. Earlier stages take the odd ones left over."""
    share, extra = divmod(num_layers, num_stages)
    start = stage * share + min(stage, extra)
    return range(start, start + share + (stage < extra))


def stage_weights(spec: ModelSpec, layers: range) -> Weights:
    """The weights of the stage that holds `layers`, as the checkpoint has them."""
    weights: Weights = {}
    if layers.start == 0:
        weights |= embedding_weights(spec.decoder)
        weights |= encoder_weights(spec.vision) if spec.vision else {}
    for index in layers:
        weights |= layer_weights(spec.decoder, index)
    if layers.stop == spec.decoder.num_layers:
        weights |= output_weights(spec)
    return weights


def output_weights(spec: ModelSpec) -> Weights:
    """Those that come after the last layer."""
    if spec.pooling:
        return pooler_weights(spec.decoder, spec.pooling)
    return head_weights(spec.decoder)
