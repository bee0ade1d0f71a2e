"""The language model of a multimodal checkpoint whose encoders are not implemented."""

from dataclasses import replace

from ..config_values import HfConfig
from ..spec import DecoderSpec, ModelSpec


def read_model(config: HfConfig, decoder: DecoderSpec) -> ModelSpec:
    decoder = replace(
        decoder,
        tied_embeddings=config["tie_word_embeddings"],
        prefixes=("model.language_model.", "language_model.model."),
        head_prefixes=("", "language_model."),
    )
    return ModelSpec(config["model_type"], decoder, has_unsupported_encoders=True)
