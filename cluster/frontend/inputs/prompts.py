"""From a request's text, ids or messages to the token prompts that fit the context."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from ....worker.files.tokenizer import load_tokenizer
from ...images.chats import ImageChats
from .. import limits
from ..errors import ApiError, ContextLengthError
from ..offload import SMALL, ThreadPools, json_size
from ..parsers.channels.formats import ChannelFormat
from ..parsers.reasoning import ReasoningState, reasoning_state_after
from ..parsers.tool_calls import CALL_FORMATS
from ..request import Chat, GenerationRequest, RawPrompts
from ..tokenizer.control_tokens import SEPARATOR
from ..tokenizer.detokenizer import Detokenizer
from ..tokenizer.vocabulary import Vocabulary
from .chat_template import ChatTemplate
from .lengths import OutputLengths
from .template_messages import as_text

if TYPE_CHECKING:
    from ...config.engine import EngineConfig
    from ...images.inputs import ImageInputs, ImagePrompt
    from ...images.placeholders import ImageSource


# Rendering a message or a tool call costs about as much as tokenizing this many characters.
_MESSAGE_SIZE = 128


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    # For `echo`: its text, and where each token starts in that.
    text: str = ""
    text_offsets: list[int] = field(default_factory=list)
    # An echoed prompt of ids may end inside a character, which the output then completes.
    unfinished_character: bytes = b""
    # Where a chat leaves a model that reasons.
    reasoning: ReasoningState = ReasoningState.OVER
    images: "ImagePrompt | None" = None


class PromptBuilder:
    def __init__(
        self,
        engine_config: "EngineConfig",
        vocabulary: Vocabulary,
        pools: ThreadPools,
        channel_format: ChannelFormat | None = None,
    ) -> None:
        self._channel_format = channel_format
        self._vocabulary = vocabulary
        self._run = pools.run
        self._why_no_images = f"{engine_config.served_names[0]} is a text model"
        if engine_config.spec.has_unsupported_encoders:
            model_type = engine_config.spec.model_type
            self._why_no_images = f"the image encoder of {model_type} is not implemented"
        self._context = engine_config.shapes.max_model_len
        self._lengths = OutputLengths(engine_config)
        self._max_characters = max(self._context * limits.MAX_CHARACTERS_PER_TOKEN, SMALL)
        self._chats: ImageChats | None = None
        self._images: ImageInputs | None = None
        override = engine_config.chat_template
        if engine_config.spec.has_processor:
            tokenizer = load_tokenizer(engine_config.tokenizer_files.small_files())
            self._chats = ImageChats(engine_config, tokenizer)
            override = override or self._chats.chat_template
            if engine_config.spec.vision:
                from ...images import inputs

                self._images = inputs.ImageInputs(engine_config, tokenizer)
        call_format = CALL_FORMATS.get(engine_config.settings.tool_call_parser or "")
        defaults = engine_config.settings.default_chat_template_kwargs
        self.template = ChatTemplate(
            vocabulary.tokenizer, override, call_format, channel_format, defaults
        )

    async def close(self) -> None:
        if self._images:
            await self._images.close()

    async def build(self, request: GenerationRequest) -> list[Prompt]:
        """A chat has one prompt, whose images the caller must release."""
        if isinstance(given := request.input, Chat):
            build = self._latest_turns if request.drops_old_turns else self._chat_prompt
            return [await build(request, given)]
        _check_count(len(given.prompts), request.sampling.n)
        # Each prompt is work of its own, so that a client that leaves wastes one at most.
        size = sum(map(len, given.prompts))
        return [await self._run(size, self._raw_prompt, request, given, p) for p in given.prompts]

    async def tokenize_chat(self, chat: Chat, max_characters: int) -> Prompt:
        """Its tokens, whether or not they fit the context."""
        text, sources = await self._run(_render_size(chat), self._render, chat, max_characters)
        special = self._adds_special_tokens(chat, text)
        tokens = await self._run(len(text), self._vocabulary.encode_chat, text, special)
        if self._channel_format:
            reasoning = self._channel_format.state_after(text)
        else:
            continued = chat.messages[-1].text if chat.continue_final_message else ""
            reasoning = reasoning_state_after(text, continued)
        if not (self._images and sources):
            return Prompt(tokens, reasoning=reasoning)
        images = await self._images.expand(tokens, sources)
        return Prompt(images.tokens, reasoning=reasoning, images=images)

    async def count_tokens(self, chat: Chat) -> int:
        prompt = await self.tokenize_chat(chat, limits.MAX_TOKENIZE_CHARACTERS)
        if prompt.images:
            prompt.images.release()
        return len(prompt.tokens)

    async def _latest_turns(self, request: GenerationRequest, chat: Chat) -> Prompt:
        """The system messages, and as many of the last turns as leave room for the reply.

        A result stays with its call, and the assistant's turns with the question before them.
        """
        messages, room = chat.messages, self._context - self._lengths.reserved(request)
        starts = [0, *[i for i, m in enumerate(messages) if m.role in ("user", "assistant")][1:]]

        def since(start: int) -> Chat:
            kept = [each for each in messages[:start] if each.role in ("system", "developer")]
            if messages[start].role == "assistant":
                kept += [each for each in messages[:start] if each.role == "user"][-1:]
            return replace(chat, messages=kept + messages[start:])

        # A bisection that tries the whole chat first.
        low, middle, high = 0, 0, len(starts) - 1
        while low < high:
            try:
                fits = await self.count_tokens(since(starts[middle])) <= room
            except ContextLengthError:
                fits = False
            low, high = (low, middle) if fits else (middle + 1, high)
            middle = (low + high) // 2
        return await self._chat_prompt(request, since(starts[low]))

    async def _chat_prompt(self, request: GenerationRequest, chat: Chat) -> Prompt:
        limit = self._max_characters
        if request.truncate_prompt_tokens:
            limit = max(limit, limits.MAX_TOKENIZE_CHARACTERS)
        prompt = await self.tokenize_chat(chat, limit)
        try:
            if prompt.images and len(prompt.tokens) > self._kept(request, len(prompt.tokens)):
                param = "truncate_prompt_tokens"
                raise ApiError(f"{param} cannot cut a prompt that holds images.", param)
            return replace(prompt, tokens=self._fit(request, prompt.tokens))
        except ApiError:
            if prompt.images:
                prompt.images.release()
            raise

    def _render(self, chat: Chat, max_characters: int) -> tuple[str, "list[ImageSource]"]:
        size = sum(len(str(value)) for value in _template_values(chat) if value)
        for message in chat.messages:
            size += len(message.text) + len(message.name or "") + len(message.tool_call_id or "")
            size += sum(len(call.name) + len(str(call.arguments)) for call in message.tool_calls)
        self._check_length(size, max_characters, "messages")
        source = self.template.source(chat)
        messages = self.template.messages(chat, source)
        if self._chats:
            messages, sources = self._chats.arrange(messages, source)
        else:
            messages, sources = as_text(messages, self._why_no_images), []
        text = self.template.render(chat, messages, source)
        if self._chats and sources:
            text = self._chats.mark(text)
        size = len(text) - text.count(SEPARATOR) * len(SEPARATOR)
        self._check_length(size, max_characters, "messages")
        return text, sources

    def _adds_special_tokens(self, chat: Chat, text: str) -> bool:
        if chat.add_special_tokens is not None:
            return chat.add_special_tokens
        # A text model's template writes its own BOS. A processor adds one if the template did not.
        bos = self._vocabulary.tokenizer.bos_token
        return self._chats is not None and not (bos and text.startswith(bos))

    def _raw_prompt(
        self, request: GenerationRequest, raw: RawPrompts, given: str | list[int]
    ) -> Prompt:
        if not isinstance(given, str):
            return self._from_tokens(self._fit(request, given), raw.echo)
        if request.truncate_prompt_tokens:
            given = _truncated(given, self._max_characters, request)
        self._check_length(len(given), self._max_characters, request.input_param)
        encoding = self._vocabulary.encode(given, raw.add_special_tokens)
        tokens = self._fit(request, encoding.ids)
        if not raw.echo or len(tokens) < len(encoding):
            return self._from_tokens(tokens, raw.echo)
        # Offsets may skip a token's leading space, and are 0 for a token that the tokenizer added.
        offsets, end = [], 0
        for first, last in encoding.offsets:
            offsets.append(min(first, end) if last else end)
            end = max(end, last)
        return Prompt(tokens, given, offsets)

    def _from_tokens(self, tokens: list[int], echo: bool) -> Prompt:
        if not echo:
            return Prompt(tokens)
        detokenizer = Detokenizer(self._vocabulary.bytes_of, frozenset())
        text, offsets = detokenizer.lay_out(tokens, 0)
        return Prompt(tokens, text, offsets, detokenizer.pending)

    def _kept(self, request: GenerationRequest, length: int) -> int:
        """How many of a prompt's tokens stay."""
        keep = request.truncate_prompt_tokens
        if keep == -1:
            keep = max(self._context - self._lengths.reserved(request), 1)
        return min(keep or length, length)

    def _fit(self, request: GenerationRequest, tokens: list[int]) -> list[int]:
        param = request.input_param
        if not tokens:
            raise ApiError(f"{param} is empty, and gives the model no token to go on from.", param)
        tokens = _truncated(tokens, self._kept(request, len(tokens)), request)
        if len(tokens) > self._context:
            size = f"the prompt has {len(tokens)} tokens"
            raise ContextLengthError(self._context, size, param, len(tokens))
        self._vocabulary.check(tokens, param)
        return tokens

    def _check_length(self, characters: int, limit: int, param: str) -> None:
        if characters > limit:
            size = f"the prompt has {characters} characters, past the limit of {limit}"
            raise ContextLengthError(self._context, size, param)


def _check_count(prompts: int, n: int) -> None:
    if prompts > limits.MAX_PROMPTS:
        message = f"prompt lists {prompts} prompts; the limit is {limits.MAX_PROMPTS}."
        raise ApiError(message, "prompt")
    if prompts * n > limits.MAX_SEQUENCES:
        raise ApiError(
            f"{prompts} prompts with n = {n} pass the limit of {limits.MAX_SEQUENCES} sequences "
            "in a request.",
            "n",
        )


def _template_values(chat: Chat) -> list[object]:
    """What the template is given beside the messages."""
    return [[tool.definition for tool in chat.tools], chat.documents, chat.template_kwargs]


def _render_size(chat: Chat) -> int:
    size = 8 * json_size(_template_values(chat))
    if arguments := [call.arguments for message in chat.messages for call in message.tool_calls]:
        size += 32 * json_size(arguments)
    for message in chat.messages:
        size += _MESSAGE_SIZE * (1 + len(message.tool_calls)) + len(message.name or "")
        size += len(message.tool_call_id or "") + len(message.reasoning or "")
        size += len(message.content) * (1 if isinstance(message.content, str) else SMALL)
    return size


def _truncated[Items: (str, list[int])](
    items: Items, length: int, request: GenerationRequest
) -> Items:
    return items[:length] if request.truncation_side == "right" else items[-length:]
