"""vLLM's routes that lend the tokenizer to clients."""

from typing import Any

from ...frontend import limits
from ...frontend.errors import ApiError
from ...frontend.frontend import Frontend
from ...frontend.offload import json_size
from ..schema.fields import RequestBody
from ..schema.validation import validate
from .protocol import DetokenizeRequest, TokenizeChatRequest, TokenizeTextRequest
from .requests import chat


class TokenizationServing:
    def __init__(self, frontend: Frontend) -> None:
        self._check_model = frontend.check_model
        self._context = frontend.engine_config.shapes.max_model_len
        self._vocabulary = frontend.vocabulary
        self._prompts = frontend.prompts
        self._run = frontend.pools.run

    async def tokenize(self, raw: Any) -> dict[str, Any]:
        if isinstance(raw, dict) and raw.get("messages") is not None:
            body = await self._validate(TokenizeChatRequest, raw)
            tokens = await self._tokenize_chat(body, raw)
        else:
            body = await self._validate(TokenizeTextRequest, raw)
            tokens = await self._tokenize_text(body)
        pieces = None
        if body.return_token_strs:
            name = self._vocabulary.tokenizer.convert_ids_to_tokens
            pieces = await self._run(len(tokens), name, tokens)
        return {
            "count": len(tokens),
            "max_model_len": self._context,
            "tokens": tokens,
            "token_strs": pieces,
        }

    async def detokenize(self, raw: Any) -> dict[str, Any]:
        tokens = (await self._validate(DetokenizeRequest, raw)).tokens
        self._vocabulary.check(tokens, "tokens")
        return {"prompt": await self._run(len(tokens), self._vocabulary.decode, tokens)}

    def info(self) -> dict[str, Any]:
        tokenizer = self._vocabulary.tokenizer
        names = ("bos_token", "eos_token", "pad_token", "unk_token")
        return {
            "tokenizer_class": type(tokenizer).__name__,
            **{name: tokenizer.special_tokens_map.get(name) for name in names},
            "model_max_length": self._context,
            "chat_template": self._prompts.template.default,
        }

    async def _validate[Schema: RequestBody](self, schema: type[Schema], raw: Any) -> Schema:
        body = await self._run(json_size(raw), validate, schema, raw)
        self._check_model(body.model)
        return body

    async def _tokenize_chat(self, body: TokenizeChatRequest, raw: dict[str, Any]) -> list[int]:
        given = await self._run(json_size(raw), chat, body, raw)
        prompt = await self._prompts.tokenize_chat(given, limits.MAX_TOKENIZE_CHARACTERS)
        if prompt.images:
            prompt.images.release()
        return prompt.tokens

    async def _tokenize_text(self, body: TokenizeTextRequest) -> list[int]:
        text, limit = body.prompt, limits.MAX_TOKENIZE_CHARACTERS
        if len(text) > limit:
            raise ApiError(f"prompt has {len(text)} characters; the limit is {limit}.", "prompt")
        encode = self._vocabulary.encode
        return await self._run(len(text), lambda: encode(text, body.add_special_tokens).ids)
