"""The frontend's way from a tokenized chat and its images to a prompt."""

import asyncio
from collections.abc import Sequence
from typing import Any

from ..config.engine import EngineConfig
from ..frontend.errors import ContextLengthError
from . import placeholders
from .loading import ImageLoader
from .placeholders import ImageSource
from .stored import ImagePrompt, ImageTokens, StoredImage
from .tiling import Tiler


class ImageInputs:
    def __init__(self, engine_config: EngineConfig, tokenizer: Any) -> None:
        settings, vision = engine_config.settings, engine_config.spec.vision
        assert vision is not None, "a text model has no image inputs"
        self._vision, self._shapes = vision, engine_config.shapes
        folder = engine_config.files.small_files()
        self._tiler = Tiler(vision, folder, tokenizer, settings.mm_processor_kwargs)
        self._loader = ImageLoader(self._tiler, settings.allowed_media_domains)

    async def expand(self, tokens: Sequence[int], sources: Sequence[ImageSource]) -> ImagePrompt:
        """Loads the images, and puts the tokens of each in place of its placeholder."""
        places = placeholders.find_places(tokens, self._vision.image_token_id, len(sources))
        # Every image has a tile at least, so this may spare the loading.
        text = len(tokens) - len(sources)
        self._check_length(text, len(sources) * self._vision.tokens_per_tile, "at least ")
        stored = [self._loader.new_image() for _ in sources]
        kept: dict[bytes, StoredImage] = {}
        try:
            all_image_tokens = await self._load(sources, stored)
            self._check_length(
                text, sum(len(image_tokens.tokens) for image_tokens in all_image_tokens)
            )
            prompt, images = placeholders.splice(tokens, places, all_image_tokens)
            kept = {o.digest: image for o, image in zip(all_image_tokens, stored, strict=True)}
            return ImagePrompt(prompt, images, self._tiler.normalization, kept)
        finally:
            for image in set(stored) - set(kept.values()):
                image.release()

    async def close(self) -> None:
        await self._loader.close()

    async def _load(
        self, sources: Sequence[ImageSource], stored: list[StoredImage]
    ) -> list[ImageTokens]:
        """All at once. The first failure ends the others."""
        try:
            async with asyncio.TaskGroup() as group:
                loads = map(self._loader.load, sources, stored)
                tasks = [group.create_task(load) for load in loads]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    def _check_length(self, text: int, images: int, bound: str = "") -> None:
        if text + images >= self._shapes.max_model_len:
            size = f"the prompt has {bound}{text + images} tokens, {images} of them for images"
            raise ContextLengthError(self._shapes.max_model_len, size, "messages", text + images)
