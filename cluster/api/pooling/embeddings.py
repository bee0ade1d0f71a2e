"""Translating /v1/embeddings."""

import base64
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from ....worker.models.pooling.spec import PoolingSpec
from ...frontend.errors import ApiError
from ...frontend.outputs.pooling import normalized
from ..response import Json
from .protocol import EmbeddingRequest
from .requests import named_inputs, pooling_request
from .response import PoolingReply, PoolingTranslation

if TYPE_CHECKING:
    from ...config.engine import EngineConfig


def translate_embeddings(
    body: EmbeddingRequest, spec: PoolingSpec, engine_config: "EngineConfig"
) -> PoolingTranslation:
    _check_dimensions(body.dimensions, engine_config)
    given: Any = body.input
    is_one_prompt = given and isinstance(given[0], int)
    inputs = {"input": given} if is_one_prompt else named_inputs("input", given)
    dimensions, is_base64 = body.dimensions or spec.dimensions, body.encoding_format == "base64"
    choices = (body.use_activation, body.normalize, spec.use_activation)
    normalizes = next(choice for choice in choices if choice is not None)

    def entries(outputs: list[np.ndarray]) -> Iterator[Json]:
        for index, output in enumerate(outputs):
            vector = normalized(output[:dimensions]) if normalizes else output[:dimensions]
            value = base64.b64encode(vector.tobytes()).decode() if is_base64 else vector.tolist()
            yield {"object": "embedding", "index": index, "embedding": value}

    return pooling_request(body, inputs), PoolingReply("embd-", "data", entries)


def _check_dimensions(dimensions: int | None, engine_config: "EngineConfig") -> None:
    """Few models say whether they were trained to be shortened, so only those that do refuse."""
    size, config = engine_config.spec.decoder.hidden_size, engine_config.hf_config
    if dimensions is None or dimensions == size:
        return
    allowed = config.get("matryoshka_dimensions")
    if dimensions > size or (config.get("is_matryoshka") is False and not allowed):
        raise ApiError(f"dimensions is {dimensions}, but this model gives {size}.", "dimensions")
    if isinstance(allowed, list) and allowed and dimensions not in allowed:
        message = f"dimensions is {dimensions}, but this model gives one of {allowed}."
        raise ApiError(message, "dimensions")
