"""LLaVA 1.5: a CLIP tower and a two-layer projector before any text decoder."""

from dataclasses import replace

from ..config_values import HfConfig, unsupported
from ..hf_config import read_tower, read_vision_activation
from ..spec import DecoderSpec, ModelSpec


def read_model(config: HfConfig, decoder: DecoderSpec) -> ModelSpec:
    tower_type = config["vision_config"]["model_type"]
    if tower_type != "clip_vision_model":
        raise unsupported(f"LLaVA with the tower {tower_type!r}", "Supported: clip_vision_model.")
    tower = read_tower("llava", config["vision_config"], config["image_token_index"], decoder)
    # Hidden state n is the output of n layers, and a negative index counts from the last.
    state, layers = config["vision_feature_layer"], tower.num_layers
    if not isinstance(state, int) or not -layers - 1 <= state <= layers:
        supported = f"Supported: one of the {layers} layers."
        raise unsupported(f"vision_feature_layer={state}", supported)
    keeps_class_token = config["vision_feature_select_strategy"] == "full"
    vision = replace(
        tower,
        num_layers=state % (layers + 1),
        tokens_per_tile=tower.tokens_per_tile + keeps_class_token,
        projector_activation=read_vision_activation(config, "projector_hidden_act"),
        projector_bias=config["multimodal_projector_bias"],
    )
    decoder = replace(
        decoder,
        tied_embeddings=config["tie_word_embeddings"],
        prefixes=("language_model.model.", "model.language_model.", "language_model."),
        head_prefixes=("language_model.", ""),
    )
    return ModelSpec(config["model_type"], decoder, vision)
