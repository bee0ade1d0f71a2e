"""From the texts, ids or pairs of a pooling request to token prompts that fit the context."""

import functools
from typing import TYPE_CHECKING, Any

from ....protos.errors import StartError
from .. import limits
from ..errors import ApiError, ContextLengthError
from ..offload import SMALL, ThreadPools
from ..request import PoolingInput, PoolingRequest, TextPair
from ..tokenizer.control_tokens import SpecialTokenEscaper
from ..tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from ...config.engine import EngineConfig

# Inputs are tokenized this many at a time, so that a client that leaves wastes little.
_INPUTS_PER_CALL = 32
# Rendering or tokenizing an input costs about as much as this many characters more.
_INPUT_SIZE = 64


class PoolingPromptBuilder:
    def __init__(
        self, engine_config: "EngineConfig", vocabulary: Vocabulary, pools: ThreadPools
    ) -> None:
        """Raises StartError if a reranker's template would leave out the query or the document."""
        spec, config = engine_config.spec.pooling, engine_config.hf_config
        assert spec is not None
        self._spec, self._vocabulary, self._run = spec, vocabulary, pools.run
        self._context = engine_config.shapes.max_model_len
        self._max_characters = max(self._context * limits.MAX_CHARACTERS_PER_TOKEN, SMALL)
        self._escape = SpecialTokenEscaper(vocabulary.special_texts.values()).escape
        self._template_variables = engine_config.settings.default_chat_template_kwargs

        # Most models have kept the chat template of their base model, so it is used only if named.
        is_reranker = spec.task == "classify"
        self._template = engine_config.chat_template
        self._uses_template = bool(spec.message_format or (is_reranker and self._template))
        separates = config.get("use_sep_token", config.get("use_pad_token", True))
        self._joins_pairs = bool(config.get("classifier_from_token")) or not separates
        # transformers scores the last token that is not padding.
        has_own_head = is_reranker and not spec.classifier_tokens
        self._pad_token = config.get("pad_token_id") if has_own_head else None
        if self._uses_template:
            self._check_template(TextPair("query_0", "document_0") if is_reranker else "text_0")

    async def build(self, request: PoolingRequest) -> list[list[int]]:
        """A prompt for each input."""
        count = len(request.inputs)
        characters = sum(map(_length, request.inputs)) + count * len(request.instruction or "")
        if characters > limits.MAX_POOLING_CHARACTERS:
            raise _too_large(request, f"{limits.MAX_POOLING_CHARACTERS} characters")
        self._check_options(request)
        prompts: list[list[int]] = []
        size = characters + count * _INPUT_SIZE
        for start in range(0, count, _INPUTS_PER_CALL):
            indices = range(start, min(start + _INPUTS_PER_CALL, count))
            prompts += await self._run(size, self._prompts, request, indices)
            if sum(map(len, prompts)) > limits.MAX_PROMPT_TOKENS:
                raise _too_large(request, f"{limits.MAX_PROMPT_TOKENS} tokens")
        return prompts

    def _check_options(self, request: PoolingRequest) -> None:
        param = "truncate_prompt_tokens"
        if (request.truncate_prompt_tokens or 0) > self._context:
            raise ApiError(f"{param} exceeds the context of {self._context} tokens.", param)
        if request.instruction is None:
            return
        self._check_characters(len(request.instruction), "instruction")
        sample = TextPair("a", "a")
        if not (
            self._uses_template
            and self._spec.task == "classify"
            and self._render(sample, "instruction_0") != self._render(sample, None)
        ):
            message = "instruction needs a reranker whose --chat-template has a place for it."
            raise ApiError(message, "instruction")

    def _prompts(self, request: PoolingRequest, indices: range) -> list[list[int]]:
        frame = functools.cache(lambda: self._frame(request))
        keep = request.truncate_prompt_tokens
        keep = self._context if keep == -1 else keep
        prompts = []
        for index in indices:
            given, param = request.inputs[index], request.params[index]
            if isinstance(given, list):
                self._vocabulary.check(given, param)
                tokens = given
            else:
                tokens = self._encode(self._shortened(given, request, param), request)
            if keep and len(tokens) > keep:
                kept_ends = (0, 0) if isinstance(given, list) else frame()
                tokens = _truncated(tokens, keep, kept_ends, request)
            while len(tokens) > 1 and tokens[-1] == self._pad_token:
                tokens.pop()
            if not tokens:
                raise ApiError(f"{param} is empty, and gives the model no token.", param)
            if len(tokens) > self._context:
                size = f"{param} has {len(tokens)} tokens"
                raise ContextLengthError(self._context, size, param, len(tokens))
            prompts.append(tokens)
        return prompts

    def _shortened(
        self, given: str | TextPair, request: PoolingRequest, param: str
    ) -> str | TextPair:
        """Spares the tokenizer text that could never fit."""
        if not request.truncate_prompt_tokens:
            self._check_characters(_length(given), param)
            return given
        limit = self._max_characters
        part = slice(limit) if request.truncation_side == "right" else slice(-limit, None)
        if isinstance(given, str):
            return given[part]
        return TextPair(given.query[part], given.document[part])

    def _check_characters(self, count: int, param: str) -> None:
        if count > self._max_characters:
            size = f"{param} has {count} characters, past the limit of {self._max_characters}"
            raise ContextLengthError(self._context, size, param)

    def _encode(self, given: str | TextPair, request: PoolingRequest) -> list[int]:
        if self._uses_template:
            return self._vocabulary.encode_chat(self._render(given, request.instruction), False)
        encode, prompt = self._vocabulary.encode, self._spec.default_prompt
        if isinstance(given, str):
            return encode(prompt + given, request.add_special_tokens).ids
        query, document = prompt + given.query, given.document
        text = query + document if self._joins_pairs else (query, document)
        return encode(text, request.add_special_tokens).ids

    def _frame(self, request: PoolingRequest) -> tuple[int, int]:
        """How many tokens the tokenizer or the template puts before a text, and after it."""
        is_pair = self._spec.task == "classify"
        one, other = (self._encode(TextPair(x, x) if is_pair else x, request) for x in "a0")
        return _shared_length(one, other), _shared_length(one[::-1], other[::-1])

    def _render(self, given: str | TextPair, instruction: str | None) -> str:
        system = self._escape(instruction) or self._spec.default_prompt
        turns = {"system": system} if system else {}
        if isinstance(given, str):
            turns["user"] = self._escape(given)
        else:
            turns |= {"query": self._escape(given.query), "document": self._escape(given.document)}
        is_flat = self._spec.message_format != "structured"
        messages: list[dict[str, Any]] = [
            {"role": role, "content": text if is_flat else [{"type": "text", "text": text}]}
            for role, text in turns.items()
        ]
        variables = self._template_variables | ({"instruction": system} if system else {})
        try:
            return self._vocabulary.tokenizer.apply_chat_template(
                messages, chat_template=self._template, tokenize=False, **variables
            )
        except Exception as error:
            # A template is a program, and may fail in any way.
            raise ApiError(f"The chat template refuses this input: {error!s:.300}") from None

    def _check_template(self, sample: str | TextPair) -> None:
        try:
            text = self._render(sample, None)
        except ApiError as error:
            raise StartError(error.message) from None
        parts = [sample] if isinstance(sample, str) else sample
        if missing := [part.removesuffix("_0") for part in parts if part not in text]:
            raise StartError(
                f"The chat template leaves out the {' and the '.join(missing)}. A reranker's is "
                "given messages with the roles query and document, and an embedder's the role user."
            )


def _length(given: PoolingInput) -> int:
    return len(given.query) + len(given.document) if isinstance(given, TextPair) else len(given)


def _too_large(request: PoolingRequest, limit: str) -> ApiError:
    message = f"The inputs together pass the limit of {limit}. Split the request."
    return ApiError(message, request.params[-1].partition("[")[0])


def _shared_length(one: list[int], other: list[int]) -> int:
    pairs = zip(one, other, strict=False)
    return next((index for index, (a, b) in enumerate(pairs) if a != b), 0)


def _truncated(
    tokens: list[int], keep: int, frame: tuple[int, int], request: PoolingRequest
) -> list[int]:
    """Only the text is cut: the token that is pooled may be one that was put after it."""
    before, after = frame
    if keep <= before + after:
        param = "truncate_prompt_tokens"
        message = f"{param} leaves no room beside the {before + after} tokens that the model adds."
        raise ApiError(message, param)
    head = keep - after if request.truncation_side == "right" else before
    return tokens[:head] + tokens[len(tokens) - (keep - head) :]
