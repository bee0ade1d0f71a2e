"""A vision model's chats as its processor renders them, with a placeholder for each image."""

from collections.abc import Sequence
from typing import Any

from ...protos.errors import StartError
from ...worker.files.model_files import ModelFiles
from ..config.engine import EngineConfig
from . import limits, placeholders
from .errors import ImageError
from .placeholders import ImageSource, Message


class ImageChats:
    """`arrange` the messages, render them, and `mark` the text. It needs no image processor."""

    def __init__(self, engine_config: EngineConfig, tokenizer: Any) -> None:
        settings, spec = engine_config.settings, engine_config.spec
        vision = spec.vision or spec.skipped_vision
        assert vision is not None, "a text model has no processor"
        self._limit = settings.limit_mm_per_prompt.get("image", limits.DEFAULT_IMAGES_PER_PROMPT)
        self._language_model_only = settings.language_model_only
        self._tokenizer = tokenizer
        # What a template writes for an image, and the text that is tokenized in its place.
        self._placeholder = self._marked = _placeholder(tokenizer, vision.image_token_id)
        if vision.boundary_token_ids:
            start, end = (_placeholder(tokenizer, each) for each in vision.boundary_token_ids)
            self._placeholder, self._marked = start, f"\n\n{start}{self._marked}{end}\n\n"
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

    def mark(self, text: str) -> str:
        """With one image token for each image, and what the processor puts around it.

        That comes before tokenizing, since its line feeds merge with those beside them.
        """
        return text.replace(self._placeholder, self._marked)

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
            f"config.json names {token_id} as a token for images, but the tokenizer has no such "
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
