"""Gemma 3 with images: a SigLIP tower and average pooling before its text decoder."""

from dataclasses import replace
from math import isqrt

from ..config_values import HfConfig, invalid, read_size, unsupported
from ..hf_config import read_tower
from ..spec import DecoderSpec, ModelSpec
from . import text_only


def read_model(config: HfConfig, decoder: DecoderSpec) -> ModelSpec:
    tower_type = config["vision_config"]["model_type"]
    if tower_type != "siglip_vision_model":
        supported = "Supported: siglip_vision_model."
        raise unsupported(f"Gemma 3 with the tower {tower_type!r}", supported)
    # Gemma scales the embeddings of text alone.
    unscaled = replace(decoder, embedding_scale=1.0)
    tower = read_tower("gemma3", config["vision_config"], config["image_token_index"], unscaled)
    tokens = read_size("mm_tokens_per_image", config["mm_tokens_per_image"])
    side = isqrt(tokens)
    if side**2 != tokens or tower.patches_per_side % side:
        raise invalid(
            f"mm_tokens_per_image={tokens} is not a square whose side divides the "
            f"{tower.patches_per_side} patches on a side of an image"
        )
    vision = replace(
        tower,
        tokens_per_tile=tokens,
        shuffle=tower.patches_per_side // side,
        is_bidirectional=True,
        boundary_token_ids=(config["boi_token_index"], config["eoi_token_index"]),
    )
    # Unlike the text model's class, Gemma3ForConditionalGeneration does not cap its logits.
    decoder = replace(text_only.read_model(config, decoder).decoder, logit_softcap=None)
    return ModelSpec(config["model_type"], decoder, vision)
