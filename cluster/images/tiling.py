"""Cuts an image into the encoder's tiles, with the model's own processor."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from transformers import AutoImageProcessor, Idefics3Processor

from ...protos.errors import StartError
from ...worker.models.spec import VisionSpec
from .errors import ImageError
from .stored import ImageTokens, Normalization

# Tiles stay in 8 bits, a quarter of the size, and the encoder's graph scales them.
_RAW = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}
# These say how data is passed, which is not the user's to choose.
_RESERVED = {"return_tensors", "return_row_col_info", "data_format", "input_data_format", "device"}


@dataclass(frozen=True)
class TiledImage:
    image_tokens: ImageTokens
    # uint8 RGB as [tiles, height, width, 3].
    tiles: bytes


class Tiler:
    """Safe to call from several threads. `options` are those of --mm-processor-kwargs."""

    def __init__(
        self, vision: VisionSpec, folder: Path, tokenizer: Any, options: Mapping[str, Any]
    ) -> None:
        self._vision = vision
        self._tokenizer = tokenizer
        self._processor = _load_processor(folder)
        options = _known_options(self._processor, options)
        self._options = options | _RAW
        self._text_processor = None
        if vision.family == "idefics3":
            # It puts marks of rows and columns around the tiles. Its padding is for batches.
            self._options |= {"do_pad": False, "return_row_col_info": True}
            self._text_processor = Idefics3Processor(
                self._processor, tokenizer, vision.tokens_per_tile
            )
        elif vision.family == "gemma3":
            if options.get("do_pan_and_scan"):
                raise StartError(
                    "--mm-processor-kwargs has do_pan_and_scan, which is not implemented. Without "
                    "it, each image is resized to one tile."
                )
            self._options |= {"do_pan_and_scan": False}
        try:
            self.normalization = _normalization(self._processor.to_dict() | options)
            for size in ((64, 24), (24, 64)):
                self.tile(Image.new("RGB", size))
        except Exception as error:
            origin = "--mm-processor-kwargs" if options else "The model's image processor"
            raise StartError(f"{origin} cannot work: {' '.join(str(error).split())}") from error

    def tile(self, picture: Image.Image) -> TiledImage:
        output = self._processor([picture], **self._options)
        pixels = output["pixel_values"]
        side, (height, width) = self._vision.tile_size, pixels.shape[-2:]
        if (height, width) != (side, side):
            raise ImageError(
                f"The image processor made tiles of {width}x{height} pixels, and the model's "
                f"encoder takes {side}x{side}."
            )
        planes = pixels.reshape(-1, 3, side, side).byte()
        tiles = planes.permute(0, 2, 3, 1).contiguous().numpy().tobytes()
        tokens = self._tokens(output)
        places = [i for i, token in enumerate(tokens) if token == self._vision.image_token_id]
        if len(places) != len(planes) * self._vision.tokens_per_tile:
            raise ImageError("The tokenizer and config.json disagree on the image token.")
        offsets = places[:: self._vision.tokens_per_tile]
        return TiledImage(
            ImageTokens(hashlib.sha256(tiles).digest(), tuple(tokens), tuple(offsets)), tiles
        )

    def _tokens(self, output: Any) -> list[int]:
        if self._text_processor is None:
            return [self._vision.image_token_id] * self._vision.tokens_per_tile
        text = self._text_processor.replace_image_token(output, 0)
        return self._tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _load_processor(folder: Path) -> Any:
    try:
        return AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise StartError(
            "The model takes images, but its image processor cannot be read from "
            f"preprocessor_config.json or processor_config.json: {' '.join(str(error).split())}"
        ) from error


def _known_options(processor: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    known = set(processor.valid_kwargs.__annotations__) - _RESERVED
    if unknown := sorted(set(options) - known):
        raise StartError(
            f"--mm-processor-kwargs has {', '.join(unknown)}, which {type(processor).__name__} "
            f"does not take. It takes {', '.join(sorted(known))}."
        )
    return dict(options)


def _normalization(config: Mapping[str, Any]) -> Normalization:
    scale = np.full(3, config["rescale_factor"] if config.get("do_rescale") else 1.0)
    shift = np.zeros(3)
    if config.get("do_normalize"):
        mean, deviation = np.asarray(config["image_mean"]), np.asarray(config["image_std"])
        if not deviation.all():
            raise ValueError("image_std must not be 0.")
        scale, shift = scale / deviation, (shift - mean) / deviation
    return Normalization(tuple(scale.tolist()), tuple(shift.tolist()))
