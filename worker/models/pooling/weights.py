"""The weights after the last layer of a pooling model. Nothing here needs torch."""

from ..declarations.decoder import head_weights
from ..declarations.weight import Weight, Weights
from ..spec import DecoderSpec
from .spec import PoolingSpec


def pooler_weights(decoder: DecoderSpec, pooling: PoolingSpec) -> Weights:
    """A score head is a row or two, which every device holds whole and unquantized."""
    weights = {"final_norm": head_weights(decoder)["final_norm"]}
    if pooling.classifier_tokens:
        tied = decoder.embedding_names if decoder.tied_embeddings else ()
        shape = (decoder.vocab_size, decoder.hidden_size)
        weights["score"] = Weight(decoder.head_names + tied, shape, rows=pooling.classifier_tokens)
    elif pooling.task == "classify":
        weights["score"] = Weight(("score.weight",), (1, decoder.hidden_size))
    return weights
