"""Embeddings and scores of batches and of the Python API, on a real worker, against references."""

import asyncio
import contextlib
import os
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from anyio.from_thread import start_blocking_portal
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from podserve.cluster import llm
from podserve.cluster.batch import run
from podserve.cluster.batch.stores import BatchError
from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.frontend.client.scheduler_client import SchedulerClient
from podserve.cluster.scheduler_service.replica_info import READY, ReplicaInfo, WorkerInfo
from podserve.cluster.scheduler_service.service import SchedulerService
from tests.support.batches import request
from tests.support.pooling_models import (
    SMALL,
    TEXTS,
    qwen3_classifier,
    qwen3_embedding,
    sentence_transformer,
)
from tests.support.server_process import HOST, SECRET, start_replica

QUERY = "where is the rain"
TO_PARQUET = pytest.mark.parametrize("batch", ["{}/out.parquet"], indirect=True)
assert_close = partial(np.testing.assert_allclose, rtol=0, atol=1e-4)


def real_engine(model):
    flags = {"model": str(model), **SMALL, "max_num_batched_tokens": 16}
    config = build_engine_config(parse_settings(flags))
    ((worker, held),) = start_replica(config).items()

    @contextlib.asynccontextmanager
    async def scheduling():
        scheduler = SchedulerService(config, SECRET)
        address = await scheduler.start(HOST)
        info = WorkerInfo(worker.address, os.getpid(), "local", held)
        scheduler.set_replicas([ReplicaInfo(0, 1, READY, (info,))])
        yield partial(SchedulerClient, config.hello(SECRET), lambda: asyncio.sleep(0, address))
        await scheduler.stop()

    with start_blocking_portal() as portal, portal.wrap_async_context_manager(scheduling()) as new:
        yield SimpleNamespace(
            engine_config=config, new_client=new, is_gone=lambda: False, flags=flags
        )
    worker.stop()


@pytest.fixture(scope="module")
def embedder():
    yield from real_engine(qwen3_embedding())


@pytest.fixture(scope="module")
def classifier():
    yield from real_engine(qwen3_classifier())


@pytest.fixture
def run_on(batch, monkeypatch):
    def run_on(engine, entries=None, **options):
        def start(settings, check):
            check(build_engine_config(settings))
            batch.sent = []
            return contextlib.nullcontext(engine)

        monkeypatch.setattr(run, "start_engine", start)
        return batch.run(entries, **engine.flags | options)

    return run_on


@TO_PARQUET
def test_a_tables_prompts_are_embedded_and_the_vectors_outlast_a_resume(
    batch, run_on, embedder, tmp_path
):
    batch.input = tmp_path / "in.parquet"
    pd.DataFrame({"text": TEXTS[:4]}).to_parquet(batch.input)
    run_on(embedder, prompt_column="text")
    pd.DataFrame({"text": [None, *TEXTS]}).to_parquet(batch.input)
    run_on(embedder, prompt_column="text")
    table = pd.read_parquet(batch.output)
    assert (len(batch.sent), list(table)[:2], "text" in table) == (2, ["id", "embedding"], False)
    assert table["id"].tolist() == [f"row-{number}" for number in range(1, 8)]
    assert (table["embedding"][0], table["error"][0]) == (None, "Row 1: The prompt is empty.")
    vectors = np.stack(table["embedding"][1:])
    assert vectors.dtype == np.float32
    assert_close(vectors, sentence_transformer(qwen3_embedding()).encode(TEXTS))
    with pytest.raises(BatchError, match="the pooling"):
        run_on(embedder, prompt_column="text", runner="generate")


@TO_PARQUET
def test_lines_for_embeddings_lose_no_vector_in_a_table(batch, run_on, embedder):
    expected = sentence_transformer(qwen3_embedding()).encode(TEXTS)
    entries = [
        request("several", "/v1/embeddings", input=TEXTS[:3]),
        request("base64", "/embeddings", input=TEXTS[3], encoding_format="base64"),
        request("text", prompt="Hi"),
    ]
    rows = run_on(embedder, entries)
    assert_close(np.stack(pd.read_parquet(batch.output)["embedding"][:2]), expected[[0, 3]])
    others = rows["several"]["response"]["body"]["data"][1:]
    assert_close([each["embedding"] for each in others], expected[1:3])
    assert rows["text"]["error"]["code"] == "unsupported"


@pytest.fixture(scope="module")
def scores():
    model = AutoModelForSequenceClassification.from_pretrained(qwen3_classifier())
    tokenizer = AutoTokenizer.from_pretrained(qwen3_classifier())
    with torch.no_grad():
        pairs = (tokenizer(QUERY, text, return_tensors="pt") for text in TEXTS[:3])
        return torch.cat([model(**pair).logits[0] for pair in pairs]).sigmoid().numpy()


def test_lines_for_scores_equal_transformers(run_on, classifier, scores):
    entries = [
        request("score", "/v1/score", text_1=QUERY, text_2=TEXTS[:3]),
        request("rerank", "/v2/rerank", query=QUERY, documents=TEXTS[:3]),
    ]
    bodies = {name: row["response"]["body"] for name, row in run_on(classifier, entries).items()}
    assert_close([each["score"] for each in bodies["score"]["data"]], scores)
    ranked = bodies["rerank"]["results"]
    assert_close([each["relevance_score"] for each in ranked], np.sort(scores)[::-1])


@TO_PARQUET
@pytest.mark.parametrize("defaults", [{"query": QUERY}, {"url": "/v1/score", "text_1": QUERY}])
def test_a_reranker_scores_prompts_for_the_query_of_the_defaults(
    batch, run_on, classifier, scores, defaults
):
    with pytest.raises(BatchError, match=r"is a reranker.*query"):
        run_on(classifier, [{"prompt": text} for text in TEXTS[:3]])
    assert batch.sent is None
    run_on(classifier, request_defaults=defaults)
    assert_close(pd.read_parquet(batch.output)["score"], scores)


def test_llm_embed_equals_sentence_transformers(embedder):
    reference = sentence_transformer(qwen3_embedding())
    with llm.LLM(contextlib.nullcontext(embedder), background=False) as model:
        missing, *replies = model.embed(pd.Series([None, *TEXTS]))
        (short,) = model.embed(TEXTS[:1], [{"dimensions": np.int64(8)}])
        with pytest.raises(TypeError, match="no option 'temperature'"):
            model.embed(TEXTS, temperature=0)
        assert "it embeds" in model.generate(["Hi"])[0].error
    assert missing.error.startswith("prompts[0]: ")
    assert_close([reply.embedding for reply in replies], reference.encode(TEXTS))
    expected = reference.encode(TEXTS[0], truncate_dim=8, normalize_embeddings=True)
    assert_close(short.embedding, expected)
