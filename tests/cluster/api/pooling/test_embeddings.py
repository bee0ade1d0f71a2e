"""/v1/embeddings through the openai package, against sentence-transformers and transformers."""

import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse

from tests.cluster.api.conftest import checked
from tests.support.engine import random_ids
from tests.support.pooling_models import (
    SMALL,
    TEXTS,
    hidden_states,
    mean_embedding,
    qwen3_embedding,
    sentence_transformer,
)
from tests.support.server import serve, wait_for


@pytest.fixture(scope="module")
def embedder():
    """With a pool that one request of the longest kind fills, and two token buckets."""
    sizes = {"max_num_batched_tokens": 32, "num_gpu_blocks_override": 13}
    yield from checked(qwen3_embedding(), **SMALL | sizes)


@pytest.fixture(scope="module")
def mean_in_stages():
    """The stages share a process, so each one's counter of compiles includes the other's warm-up.
    A late compile still fails its step."""
    with serve(mean_embedding(), **SMALL, pipeline_parallel_size=2) as server:
        server.checkpoint = mean_embedding()
        yield server


def create(server, input, dimensions=openai.omit, **extra):
    return server.client.embeddings.create(
        model=server.model, input=input, dimensions=dimensions, extra_body=extra
    )


def embed(server, input, **fields):
    return np.array([each.embedding for each in create(server, input, **fields).data])


def unit(vector):
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("server", ["embedder", "mean_in_stages"], indirect=True)
def test_embeddings_equal_those_of_sentence_transformers_with_and_without_prefix_hits(server):
    expected = sentence_transformer(server.checkpoint).encode(TEXTS)
    assert_close(embed(server, TEXTS), expected)
    assert_close(embed(server, TEXTS[3]), expected[3:4])
    again = create(server, TEXTS[3])
    assert_close(again.data[0].embedding, expected[3])
    # A mean needs every token's hidden state, which the cache does not hold.
    is_mean = server.checkpoint == mean_embedding()
    assert (again.usage.prompt_tokens_details["cached_tokens"] == 0) == is_mean


def test_floats_equal_base64_and_the_reply_has_openais_shape(embedder):
    reply = embedder.post("/v1/embeddings", input=TEXTS[:3]).json()
    parsed = CreateEmbeddingResponse.model_validate(reply)
    assert [each.index for each in parsed.data] == [0, 1, 2]
    assert_close([each.embedding for each in parsed.data], embed(embedder, TEXTS[:3]))
    ids = sentence_transformer(embedder.checkpoint).tokenizer(TEXTS[:3])["input_ids"]
    assert parsed.usage.prompt_tokens == parsed.usage.total_tokens == sum(map(len, ids))
    [line] = wait_for(
        lambda: [each for each in embedder.log_lines() if each.get("id") == reply["id"]], "the log"
    )
    assert (line["status"], line["sequences"], line["finish_reasons"]) == (200, 3, ["stop"])


def test_ids_are_taken_as_they_are_up_to_the_whole_context(embedder):
    prompts = [random_ids(length) for length in (1, 16, 33, SMALL["max_model_len"])]
    expected = np.array([hidden_states(embedder.checkpoint, ids)[-1] for ids in prompts])
    assert_close(embed(embedder, prompts), unit(expected))
    assert_close(embed(embedder, prompts[2], use_activation=False), expected[2:3])


def test_dimensions_shortens_and_then_normalizes(embedder):
    model = sentence_transformer(embedder.checkpoint)
    expected = model.encode(TEXTS, truncate_dim=10, normalize_embeddings=True)
    assert_close(embed(embedder, TEXTS, dimensions=10), expected)


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize(("asked", "kept"), [(20, 20), (-1, SMALL["max_model_len"])])
def test_truncation_keeps_the_added_end_token(embedder, side, asked, kept, monkeypatch):
    text, tokenizer = TEXTS[3] * 99, sentence_transformer(embedder.checkpoint).tokenizer
    monkeypatch.setattr(tokenizer, "truncation_side", side)
    ids = tokenizer(text, truncation=True, max_length=kept)["input_ids"]
    found = embed(embedder, text, truncate_prompt_tokens=asked, truncation_side=side)
    assert_close(found[0], unit(hidden_states(embedder.checkpoint, ids)[-1]))


def test_a_reply_of_several_writes_is_whole(embedder):
    reply = embedder.post("/v1/embeddings", input=["a", "b"] * 450)
    assert len(reply.content) > 1 << 20
    expected = sentence_transformer(embedder.checkpoint).encode(["a", "b"])
    assert_close([each["embedding"] for each in reply.json()["data"]], np.tile(expected, (450, 1)))


def test_an_embedding_model_scores_by_cosine_similarity(mean_in_stages):
    vectors = unit(sentence_transformer(mean_in_stages.checkpoint).encode(TEXTS))
    ranked = mean_in_stages.post("/v1/rerank", query=TEXTS[0], documents=TEXTS[1:]).json()
    found = {each["index"]: each["relevance_score"] for each in ranked["results"]}
    assert found == pytest.approx(dict(enumerate(vectors[1:] @ vectors[0])), abs=1e-4)
    scored = mean_in_stages.post("/v1/score", text_1=TEXTS[:3], text_2=TEXTS[3:]).json()
    assert_close([each["score"] for each in scored["data"]], (vectors[:3] * vectors[3:]).sum(1))


@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({}, "input", "required"),
        ({"input": []}, "input", "empty"),
        ({"input": [[5], []]}, "input[1]", "empty"),
        ({"input": ["a", 5]}, "input", "a list of strings"),
        ({"input": [[5], [512]]}, "input[1]", "from 0 to 511"),
        ({"input": ["a"] * 2049}, "input", "limit is 2048"),
        ({"input": ["a", "7" * 200]}, "input[1]", "201 tokens"),
        ({"input": "7" * 100_000}, "input", "maximum context length"),
        ({"input": "a", "dimensions": 65}, "dimensions", "gives 64"),
        ({"input": "a", "dimensions": 0}, "dimensions", "greater"),
        ({"input": "a", "dimension": 8}, "dimension", "Did you mean dimensions"),
        ({"input": "a", "encoding_format": "bytes"}, "encoding_format", "base64"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype", "float32"),
        ({"input": "a", "stream": True}, "stream", "not a field"),
        ({"input": "a b", "truncate_prompt_tokens": 1}, "truncate_prompt_tokens", "no room"),
        ({"input": "a", "truncate_prompt_tokens": 201}, "truncate_prompt_tokens", "200"),
    ],
)
def test_bad_input_is_refused_with_its_field(embedder, body, param, words):
    reply = embedder.post("/v1/embeddings", **body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert words in error["message"]


@pytest.mark.parametrize(
    "route", ["/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/messages"]
)
def test_an_embedding_model_refuses_to_generate(embedder, route):
    reply = embedder.post(route, prompt="a")
    assert reply.status_code == 400
    assert "Use /v1/embeddings" in reply.json()["error"]["message"]


@pytest.mark.parametrize("route", ["/v1/embeddings", "/v1/rerank", "/score"])
def test_a_model_that_generates_refuses_to_pool(llama, route):
    reply = llama.post(route, input="a")
    assert reply.status_code == 400
    assert "--runner pooling" in reply.json()["error"]["message"]
