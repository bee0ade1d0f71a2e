"""The bodies of the routes that embed, rerank and score."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ..schema.fields import Count, FailFast, PositiveCount, RequestBody, Tokens, Whole
from ..schema.unsupported import REFUSED, Refused

_TEXTS = "a string or a list of strings"
_USE_TRUNCATION = "is not supported: use truncate_prompt_tokens"
_REFUSED: Refused = {
    **REFUSED,
    "embed_dtype": (("float32",), "is not supported: embeddings are float32"),
    "endianness": (("native", "little"), "is not supported: base64 is little-endian"),
    "input_type": ((), "is not supported: write the model's instruction before the text"),
    "instruction": ((), "is not a field of this route: write it before the text"),
    "max_chunks_per_doc": ((), _USE_TRUNCATION),
    "max_tokens_per_doc": ((0,), _USE_TRUNCATION),
    "max_tokens_per_query": ((0,), _USE_TRUNCATION),
    "rank_fields": ((["text"],), "is not supported: send the documents as strings"),
    "stream": ((False,), "is not a field of this route"),
}
# The names that vLLM has had for the two sides of a score.
SCORE_FIELDS = (
    ("queries", "documents"),
    ("queries", "items"),
    ("text_1", "text_2"),
    ("data_1", "data_2"),
)


def _text_of(document: Any) -> Any:
    """Cohere's and Jina's clients may send an object."""
    is_wrapped = isinstance(document, dict) and document.keys() == {"text"}
    return document["text"] if is_wrapped else document


Texts = str | Annotated[list[str], FailFast]


class PoolingBody(RequestBody):
    refused = _REFUSED
    other_fields = RequestBody.other_fields.union(_REFUSED)

    # None leaves it to the model whether to normalize an embedding, or to apply a sigmoid.
    use_activation: bool | None = None
    add_special_tokens: bool = True
    truncate_prompt_tokens: Annotated[int, Field(ge=-1, lt=2**31), Whole] | None = None
    truncation_side: Literal["left", "right"] = "right"
    priority: Annotated[int, Field(ge=-(2**31), lt=2**31), Whole] = 0
    cache_salt: str = ""


class EmbeddingRequest(PoolingBody):
    unions = {"input": "a string, a list of strings, a list of token ids or a list of such lists"}

    input: Texts | Tokens | Annotated[list[Tokens], FailFast]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: PositiveCount | None = None
    # vLLM's older name for use_activation.
    normalize: bool | None = None


class RerankRequest(PoolingBody):
    unions = {"documents": 'a list of strings, or of objects like {"text": "..."}'}

    query: str
    documents: str | Annotated[list[Annotated[str, BeforeValidator(_text_of)]], FailFast]
    # 0 gives all.
    top_n: Count = 0
    return_documents: bool = True
    instruction: str | None = None


class ScoreRequest(PoolingBody):
    unions = {name: _TEXTS for names in SCORE_FIELDS for name in names}

    queries: Texts | None = None
    documents: Texts | None = None
    items: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None
    instruction: str | None = None
