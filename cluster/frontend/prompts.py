"""From a request's text, ids or messages to the token prompts that fit the context."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, cast

from . import limits
from .errors import ApiError
from .schemas import ChatRequest, CompletionRequest, Conversation, Generation
from .templates import ChatTemplate, as_text, template_messages
from .tools import check_tools
from .vocabulary import Vocabulary

if TYPE_CHECKING:
    from ..blueprint import Blueprint
    from ..images.inputs import ImageInputs, ImagePrompt

Result = TypeVar("Result")

# Below this many characters or tokens, handing work to a thread costs more than doing it.
_SMALL = 2048
_FEW_MESSAGES = 16
# The output parsers look at the end of a chat's text, to see whether thinking has begun.
_TAIL = 4096


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    # To echo a prompt that came as text: that text, and where each token starts in it.
    text: str | None = None
    offsets: list[int] | None = None
    # The end of a rendered chat.
    tail: str | None = None
    images: "ImagePrompt | None" = None


class PromptBuilder:
    def __init__(self, blueprint: "Blueprint", vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._model = blueprint.served_names[0]
        self._context = blueprint.shapes.max_model_len
        self._max_characters = max(self._context * limits.MAX_CHARACTERS_PER_TOKEN, _SMALL)
        self._threads = ThreadPoolExecutor(2, "tokenizer")
        self._images: ImageInputs | None = None
        override = blueprint.chat_template
        if blueprint.spec.vision:
            from ..images import inputs

            self._images = inputs.ImageInputs(blueprint)
            override = override or self._images.chat_template
        self.template = ChatTemplate(vocabulary.tokenizer, override)

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._images:
            await self._images.close()

    async def run(self, size: int, work: Callable[..., Result], *args: Any) -> Result:
        """Does work on `size` characters or tokens: off the event loop, unless they are few."""
        if size <= _SMALL:
            return work(*args)
        return await asyncio.get_running_loop().run_in_executor(self._threads, work, *args)

    async def completion(self, request: CompletionRequest) -> list[Prompt]:
        given = request.prompt
        is_single = isinstance(given, str) or not given or isinstance(given[0], int)
        items = cast(list[str | list[int]], [given] if is_single else given)
        if len(items) > limits.MAX_PROMPTS:
            message = f"prompt lists {len(items)} prompts; the limit is {limits.MAX_PROMPTS}."
            raise ApiError(message, "prompt")
        if len(items) * request.n > limits.MAX_SEQUENCES:
            raise ApiError(
                f"{len(items)} prompts with n = {request.n} pass the limit of "
                f"{limits.MAX_SEQUENCES} sequences in a request.",
                "n",
            )
        size = sum(map(len, items))
        return await self.run(size, lambda: [self._completion(request, item) for item in items])

    async def chat(self, request: ChatRequest) -> Prompt:
        """The caller must release the prompt's images."""
        limit = self._max_characters
        if request.truncate_prompt_tokens:
            limit = max(limit, limits.MAX_TOKENIZE_CHARACTERS)
        prompt = await self.conversation(request, limit)
        try:
            if prompt.images and len(prompt.tokens) > self._kept(request, len(prompt.tokens)):
                param = "truncate_prompt_tokens"
                raise ApiError(f"{param} cannot cut a prompt that holds images.", param)
            tokens = self._fit(request, prompt.tokens, "messages")
        except ApiError:
            if prompt.images:
                prompt.images.release()
            raise
        return Prompt(tokens, tail=prompt.tail, images=prompt.images)

    async def conversation(self, chat: Conversation, max_characters: int) -> Prompt:
        """A chat's tokens, whether or not they fit the context."""
        if chat.tools:
            check_tools(chat.tools)
        source = self.template.source(chat)
        messages = template_messages(chat, source)
        size = sum(_text_length(message["content"]) for message in messages)
        self._check_length(size, max_characters, "messages")
        if chat.tools or chat.documents or len(messages) > _FEW_MESSAGES:
            size += _SMALL
        if self._images:
            messages, sources = self._images.arrange(messages, source)
        else:
            messages, sources = as_text(messages, self._model), []
        text = await self.run(size, self.template.render, chat, messages, source)
        self._check_length(len(text), max_characters, "messages")
        special = self._adds_special_tokens(chat, text)
        tokens = await self.run(len(text), lambda: self._vocabulary.encode(text, special).ids)
        if not (self._images and sources):
            return Prompt(tokens, tail=text[-_TAIL:])
        images = await self._images.expand(tokens, sources)
        return Prompt(images.tokens, tail=text[-_TAIL:], images=images)

    def _adds_special_tokens(self, chat: Conversation, text: str) -> bool:
        if chat.add_special_tokens is not None:
            return chat.add_special_tokens
        # A text model's template writes its own BOS. A processor adds one if the template did not.
        bos = self._vocabulary.tokenizer.bos_token
        return self._images is not None and not (bos and text.startswith(bos))

    def _completion(self, request: CompletionRequest, item: str | list[int]) -> Prompt:
        if not item:
            raise ApiError("prompt is empty.", "prompt")
        if not isinstance(item, str):
            return Prompt(self._fit(request, item, "prompt"))
        if request.truncate_prompt_tokens:
            item = item[-self._max_characters :]
        self._check_length(len(item), self._max_characters, "prompt")
        encoding = self._vocabulary.encode(item, request.add_special_tokens)
        tokens = self._fit(request, encoding.ids, "prompt")
        if not request.echo or len(tokens) < len(encoding):
            return Prompt(tokens)
        # Offsets may skip a token's leading space, and are 0 for a token that the tokenizer added.
        offsets, end = [], 0
        for first, last in encoding.offsets:
            offsets.append(min(first, end) if last else end)
            end = max(end, last)
        return Prompt(tokens, item, offsets)

    def _kept(self, request: Generation, length: int) -> int:
        """How many of a prompt's last tokens stay."""
        keep = request.truncate_prompt_tokens
        if keep == -1:
            wanted = request.max_completion_tokens or request.max_tokens or 1
            keep = max(self._context - wanted, 1)
        return min(keep or length, length)

    def _fit(self, request: Generation, tokens: list[int], param: str) -> list[int]:
        if not tokens:
            raise ApiError(f"{param} gives no tokens.", param)
        tokens = tokens[-self._kept(request, len(tokens)) :]
        if len(tokens) > self._context:
            raise too_long(self._context, f"the prompt has {len(tokens)} tokens", param)
        self._vocabulary.check(tokens, param)
        return tokens

    def _check_length(self, characters: int, limit: int, param: str) -> None:
        if characters > limit:
            size = f"the prompt has {characters} characters, past the limit of {limit}"
            raise too_long(self._context, size, param)


def too_long(context: int, size: str, param: str) -> ApiError:
    # Client libraries know this error by its first words, and then shorten the conversation.
    return ApiError(
        f"This model's maximum context length is {context} tokens, but {size}. "
        "Send less, or raise --max-model-len.",
        param,
        code="context_length_exceeded",
    )


def _text_length(content: str | list[dict[str, Any]]) -> int:
    if isinstance(content, str):
        return len(content)
    return sum(len(part.get("text", "")) for part in content)
