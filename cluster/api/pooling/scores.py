"""Translating /v1/rerank and /v1/score.

A reranker reads a query and a document together. An embedding model reads each alone, and their
score is the cosine similarity.
"""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ....worker.models.pooling.spec import PoolingSpec
from ...frontend.errors import ApiError
from ...frontend.outputs.pooling import normalized, sigmoid
from ...frontend.request import PoolingRequest, TextPair
from ..response import Json
from .protocol import SCORE_FIELDS, RerankRequest, ScoreRequest
from .requests import named_inputs, pooling_request
from .response import PoolingReply, PoolingTranslation

if TYPE_CHECKING:
    from ...config.engine import EngineConfig

# From the pooler's outputs to a score for each document.
_Scorer = Callable[[list[np.ndarray]], list[float]]


def translate_rerank(
    body: RerankRequest, spec: PoolingSpec, _: "EngineConfig"
) -> PoolingTranslation:
    documents = named_inputs("documents", body.documents)
    request, scorer = _scoring(body, spec, {"query": body.query}, documents)
    texts, top_n = list(documents.values()) if body.return_documents else None, body.top_n or None

    def entries(outputs: list[np.ndarray]) -> Iterator[Json]:
        scores = scorer(outputs)
        for index in sorted(range(len(scores)), key=lambda each: -scores[each])[:top_n]:
            document = {"document": {"text": texts[index]}} if texts else {}
            yield {"index": index, **document, "relevance_score": scores[index]}

    return request, PoolingReply("rerank-", "results", entries)


def translate_score(body: ScoreRequest, spec: PoolingSpec, _: "EngineConfig") -> PoolingTranslation:
    given = {name for names in SCORE_FIELDS for name in names} & body.model_fields_set
    names = next((names for names in SCORE_FIELDS if set(names) == given), None)
    if names is None:
        raise ApiError("Send either queries and documents, or text_1 and text_2.", "queries")
    queries, documents = (named_inputs(name, getattr(body, name)) for name in names)
    if len(queries) not in (1, len(documents)):
        raise ApiError(
            f"{names[0]} has {len(queries)} texts and {names[1]} has {len(documents)}. Send one "
            "for all, or one for each.",
            names[0],
        )
    request, scorer = _scoring(body, spec, queries, documents)

    def entries(outputs: list[np.ndarray]) -> Iterator[Json]:
        for index, score in enumerate(scorer(outputs)):
            yield {"object": "score", "index": index, "score": score}

    return request, PoolingReply("score-", "data", entries)


def _scoring(
    body: RerankRequest | ScoreRequest,
    spec: PoolingSpec,
    queries: dict[str, str],
    documents: dict[str, str],
) -> tuple[PoolingRequest, _Scorer]:
    """There is one query, or one for each document."""
    count = len(queries)
    if spec.task == "embed":

        def similarities(outputs: list[np.ndarray]) -> list[float]:
            units = [normalized(output[: spec.dimensions]) for output in outputs]
            return [float(units[i % count] @ unit) for i, unit in enumerate(units[count:])]

        return pooling_request(body, queries | documents, body.instruction), similarities

    texts = list(queries.values())
    pairs = {
        param: TextPair(texts[index % count], document)
        for index, (param, document) in enumerate(documents.items())
    }
    uses_sigmoid = spec.use_activation if body.use_activation is None else body.use_activation
    activation = sigmoid if uses_sigmoid else float
    request = pooling_request(body, pairs, body.instruction)
    return request, lambda outputs: [activation(float(output[0])) for output in outputs]
