"""A body in, a response out: for HTTP, batch files and the Python API alike."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from ...worker.models.pooling.spec import PoolingSpec
from ..frontend.errors import ApiError, aborted
from ..frontend.frontend import Frontend
from ..frontend.offload import json_size
from ..frontend.request import Chat, GenerationRequest
from ..frontend.request_log import RequestRecord
from .anthropic.protocol import CountTokensRequest, MessagesRequest
from .anthropic.requests import translate_messages
from .errors import MESSAGES_ROUTE
from .openai.protocol import ChatRequest, CompletionRequest
from .openai.responses import translate_choices
from .openai_responses.protocol import ResponsesRequest
from .openai_responses.requests import translate_responses
from .pooling.embeddings import translate_embeddings
from .pooling.protocol import EmbeddingRequest, RerankRequest, ScoreRequest
from .pooling.response import PoolingResponse, PoolingTranslation
from .pooling.scores import translate_rerank, translate_score
from .response import Json, ProtocolResponse, Translation
from .schema.fields import RequestBody
from .schema.validation import unknown_fields, validate

if TYPE_CHECKING:
    from ..config.engine import EngineConfig


@dataclass(frozen=True)
class GenerationRoute:
    summary: str
    operation_id: str
    schema: type[RequestBody]
    # Takes the checked body, the JSON that it was made from, and the frontend. It may block.
    translate: Callable[[Any, Json, Frontend], Translation]


@dataclass(frozen=True)
class PoolingRoute:
    summary: str
    operation_id: str
    schema: type[RequestBody]
    translate: Callable[[Any, PoolingSpec, "EngineConfig"], PoolingTranslation]


GENERATION_ROUTES = {
    "/v1/chat/completions": GenerationRoute(
        "Answer a chat", "chat", ChatRequest, translate_choices
    ),
    "/v1/completions": GenerationRoute(
        "Continue prompts", "complete", CompletionRequest, translate_choices
    ),
    "/v1/responses": GenerationRoute(
        "Answer in OpenAI's Responses API", "respond", ResponsesRequest, translate_responses
    ),
    MESSAGES_ROUTE: GenerationRoute(
        "Answer in Anthropic's Messages API", "message", MessagesRequest, translate_messages
    ),
}
EMBEDDINGS_ROUTE = "/v1/embeddings"
_RERANK = PoolingRoute("Rank documents for a query", "rerank", RerankRequest, translate_rerank)
_SCORE = PoolingRoute("Score pairs of texts", "score", ScoreRequest, translate_score)
POOLING_ROUTES = {
    EMBEDDINGS_ROUTE: PoolingRoute("Embed texts", "embed", EmbeddingRequest, translate_embeddings),
    "/v1/rerank": _RERANK,
    "/v2/rerank": replace(_RERANK, operation_id="rerank_v2"),
    "/rerank": replace(_RERANK, operation_id="rerank_unversioned"),
    "/v1/score": _SCORE,
    "/score": replace(_SCORE, operation_id="score_unversioned"),
}
ROUTES: dict[str, GenerationRoute | PoolingRoute] = {**GENERATION_ROUTES, **POOLING_ROUTES}
COUNT_TOKENS_ROUTE = f"{MESSAGES_ROUTE}/count_tokens"


class Serving:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self._run = frontend.pools.run

    async def create(
        self, body: Any, record: RequestRecord, base_priority: int = 0
    ) -> ProtocolResponse | PoolingResponse:
        """Submits a body for `record.route`, or raises ApiError. The caller closes the response."""
        try:
            route = find_route(record.route, self._frontend.engine_config.spec.pooling)
            if isinstance(route, PoolingRoute):
                response = await self._pool(route, body, record, base_priority)
            else:
                response = await self._generate(route, body, record, base_priority)
        except BaseException as error:
            record.log_rejected(error)
            raise
        record.response_id = response.id
        return response

    async def complete(
        self, url: str, body: Any, request_id: str, *, base_priority: int = 0
    ) -> Json:
        """The whole reply to a body, or an ApiError. Cancelling the call cancels the work.

        A reply that a pause cut short is an error too, which is worth a retry.
        """
        record = RequestRecord(request_id, url)
        if isinstance(body, dict) and body.get("stream") is True:
            error = ApiError("stream must be false here: the reply is one body.", "stream")
            record.log_rejected(error)
            raise error
        response = await self.create(body, record, base_priority)
        del body
        try:
            whole = await response.whole()
        finally:
            response.close()
        if isinstance(response, ProtocolResponse) and response.was_aborted:
            raise aborted()
        return whole

    async def count_tokens(self, body: Any, record: RequestRecord) -> int:
        """The length of the prompt that a body of the Messages API gives, however long it is."""
        route = replace(GENERATION_ROUTES[MESSAGES_ROUTE], schema=CountTokensRequest)
        request, _ = await self._run(json_size(body), self._translate, route, body, record)
        assert isinstance(request.input, Chat)
        with _in_the_clients_words(request):
            return await self._frontend.prompts.count_tokens(request.input)

    async def _generate(
        self, route: GenerationRoute, body: Any, record: RequestRecord, base_priority: int
    ) -> ProtocolResponse:
        request, respond = await self._run(json_size(body), self._translate, route, body, record)
        if base_priority:
            request = replace(request, priority=base_priority + request.priority)
        with _in_the_clients_words(request):
            return respond(await self._frontend.generate(request, record), record)

    async def _pool(
        self, route: PoolingRoute, body: Any, record: RequestRecord, base_priority: int
    ) -> PoolingResponse:
        config = self._frontend.engine_config

        def translate() -> tuple[str | None, PoolingTranslation]:
            assert config.spec.pooling is not None
            checked = self._check(route, body, record)
            return checked.model, route.translate(checked, config.spec.pooling, config)

        model, (request, reply) = await self._run(json_size(body), translate)
        lora_name = self._frontend.lora_name(model)
        request = replace(request, priority=base_priority + request.priority, lora_name=lora_name)
        stream = await self._frontend.pool(request, record)
        return PoolingResponse(stream, reply, self._frontend.reply_model(model))

    def _translate(self, route: GenerationRoute, raw: Any, record: RequestRecord) -> Translation:
        body = self._check(route, raw, record)
        request, respond = route.translate(body, raw, self._frontend)
        if lora_name := self._frontend.lora_name(body.model):
            request = replace(request, lora_name=lora_name)
        return request, respond

    def _check(
        self, route: GenerationRoute | PoolingRoute, raw: Any, record: RequestRecord
    ) -> RequestBody:
        body = validate(route.schema, raw)
        record.unknown_fields = unknown_fields(route.schema, raw)
        self._frontend.check_model(body.model)
        return body


def find_route(url: str, pooling: PoolingSpec | None) -> GenerationRoute | PoolingRoute:
    """Raises ApiError unless the route exists, and a model that pools in this way can answer it."""
    if url not in ROUTES:
        message = f"{url!r:.200} is not one of {', '.join(ROUTES)}."
        raise ApiError(message, "url", status=404, code="unknown_url")
    if pooling is None and url in POOLING_ROUTES:
        cause = "generates text. Serve an embedding model or a reranker, or add --runner pooling"
    elif pooling and pooling.task == "embed" and url in GENERATION_ROUTES:
        cause = f"embeds. Use {EMBEDDINGS_ROUTE}, or restart with --runner generate"
    elif pooling and pooling.task == "classify" and url in (*GENERATION_ROUTES, EMBEDDINGS_ROUTE):
        cause = "is a reranker. Use /v1/rerank or /v1/score"
    else:
        return ROUTES[url]
    raise ApiError(f"This model cannot answer {url}: it {cause}.", "model", code="unsupported")


@contextlib.contextmanager
def _in_the_clients_words(request: GenerationRequest) -> Iterator[None]:
    try:
        yield
    except ApiError as error:
        error.rename(request.aliases)
        raise
