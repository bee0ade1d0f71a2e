"""Idefics3 and SmolVLM: a SigLIP tower and a pixel shuffle before any text decoder."""

from dataclasses import replace

from ..config_values import HfConfig, invalid
from ..hf_config import read_tower
from ..spec import DecoderSpec, ModelSpec


def read_model(config: HfConfig, decoder: DecoderSpec) -> ModelSpec:
    tower = read_tower("idefics3", config["vision_config"], config["image_token_id"], decoder)
    shuffle = config["scale_factor"]
    if shuffle < 1 or tower.patches_per_side % shuffle:
        raise invalid(
            f"scale_factor={shuffle} does not divide the {tower.patches_per_side} patches on a "
            "side of a tile"
        )
    tokens = tower.tokens_per_tile // shuffle**2
    vision = replace(tower, shuffle=shuffle, tokens_per_tile=tokens, is_tiled=True)
    decoder = replace(
        decoder, tied_embeddings=config["tie_word_embeddings"], prefixes=("model.text_model.",)
    )
    return ModelSpec(config["model_type"], decoder, vision)
