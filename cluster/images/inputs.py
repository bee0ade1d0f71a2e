"""The frontend's way from a chat with images to a prompt of tokens."""

import asyncio
from collections.abc import Sequence
from typing import Any

from ...protos.errors import StartError
from ...worker.files.model_files import ModelFiles
from ...worker.files.tokenizer import load_tokenizer
from ..config.engine import EngineConfig
from ..frontend.errors import ContextLengthError
from . import limits, placeholders
from .errors import ImageError
from .loading import ImageLoader
from .placeholders import ImageSource, Message
from .stored import ImagePrompt, ImageTokens, StoredImage
from .tiling import Tiler


class ImageInputs:
    """`arrange` the messages, render and tokenize them, then `expand` the tokens."""

    def __init__(self, engine_config: EngineConfig) -> None:
        settings, vision = engine_config.settings, engine_config.spec.vision
        assert vision is not None, "a text model has no image inputs"
        self._vision, self._shapes = vision, engine_config.shapes
        self._limit = settings.limit_mm_per_prompt.get("image", limits.DEFAULT_IMAGES_PER_PROMPT)
        self._language_model_only = settings.language_model_only
        self._tokenizer = load_tokenizer(engine_config.tokenizer_files.small_files())
        self._placeholder = _placeholder(self._tokenizer, vision.image_token_id)
        folder = engine_config.files.small_files()
        self._tiler = Tiler(vision, folder, self._tokenizer, settings.mm_processor_kwargs)
        self._loader = ImageLoader(self._tiler, settings.allowed_media_domains)
        self._walks_parts: dict[str, bool] = {}
        self.chat_template = _processor_template(engine_config.files)

    def arrange(
        self, messages: Sequence[Message], template: str
    ) -> tuple[list[dict[str, Any]], list[ImageSource]]:
        """The messages in the form that `template` expects, and their images in order."""
        sources = placeholders.find_sources(messages)
        if sources and self._language_model_only:
            raise ImageError("This server takes no images: it runs with --language-model-only.")
        if len(sources) > self._limit:
            raise ImageError(
                f"The request has {len(sources)} image(s), and the limit is {self._limit}. "
                "The server's --limit-mm-per-prompt sets it."
            )
        if sources:
            placeholders.refuse_typed_placeholders(messages, self._placeholder)
        if template not in self._walks_parts:
            self._walks_parts[template] = self._writes_placeholders(template)
        if self._walks_parts[template]:
            return [placeholders.with_parts(message) for message in messages], sources
        return [placeholders.with_string(m, self._placeholder) for m in messages], sources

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

    def _writes_placeholders(self, template: str) -> bool:
        """Whether the template makes a placeholder of an image part. One that expects a string
        fails on a list of parts, or prints it."""
        content = [{"type": "image"}, {"type": "text", "text": "What is this?"}]
        try:
            text = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": content}], chat_template=template, tokenize=False
            )
        except Exception:
            return False
        return self._placeholder in text and repr(content[0]) not in text


def _placeholder(tokenizer: Any, token_id: int) -> str:
    text = tokenizer.convert_ids_to_tokens(token_id) if token_id < len(tokenizer) else None
    if not text or token_id not in tokenizer.encode(text, add_special_tokens=False):
        raise StartError(
            f"config.json names {token_id} as the image token, but the tokenizer has no such "
            "special token. Use the tokenizer that came with the model."
        )
    return text


def _processor_template(files: ModelFiles) -> str | None:
    """A vision model's template is its processor's, which may differ from its tokenizer's."""
    if template := files.read_text("chat_template.jinja"):
        return template
    for name in ("chat_template.json", "processor_config.json"):
        if template := (files.read_json(name) or {}).get("chat_template"):
            return template
    return None
