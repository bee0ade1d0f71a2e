"""/v1/rerank and /v1/score, against transformers and sentence-transformers."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests.cluster.api.conftest import checked
from tests.support.models import logits, tiny_model
from tests.support.pooling_models import (
    NO,
    ORIGINAL_RERANKER,
    SCORE_TEMPLATE,
    SMALL,
    TEXTS,
    YES,
    qwen3_classifier,
)

QUERY, DOCUMENTS = "where is the rain ", [*TEXTS, "the pad token ends it<|endoftext|>"]


@pytest.fixture(scope="module")
def classifier():
    yield from checked(qwen3_classifier(), **SMALL)


@pytest.fixture(scope="module")
def original():
    """With a tied head, as the smallest Qwen3-Reranker, of which each device holds half."""
    model = tiny_model("qwen3", tie_word_embeddings=True)
    flags = {"hf_overrides": ORIGINAL_RERANKER, "chat_template": SCORE_TEMPLATE}
    yield from checked(model, **SMALL, **flags, tensor_parallel_size=2)


@pytest.fixture(scope="module")
def head_logits():
    model = AutoModelForSequenceClassification.from_pretrained(qwen3_classifier())
    tokenizer = AutoTokenizer.from_pretrained(qwen3_classifier())
    with torch.no_grad():
        pairs = (tokenizer(QUERY, each, return_tensors="pt") for each in DOCUMENTS)
        return torch.cat([model(**pair).logits[0] for pair in pairs])


def scores(server, route="/v1/score", **body):
    reply = server.post(route, **body)
    assert reply.status_code == 200, reply.text
    return [each["score"] for each in reply.json()["data"]]


@pytest.mark.parametrize(
    ("route", "first", "second"),
    [("/v1/score", "text_1", "text_2"), ("/score", "queries", "documents")],
)
def test_scores_equal_those_of_transformers(classifier, head_logits, route, first, second):
    one_query = scores(classifier, route, **{first: QUERY, second: DOCUMENTS})
    assert one_query == pytest.approx(head_logits.sigmoid().tolist(), abs=1e-4)
    pairs = {first: [QUERY] * len(DOCUMENTS), second: DOCUMENTS}
    raw = scores(classifier, route, **pairs, use_activation=False)
    assert raw == pytest.approx(head_logits.tolist(), abs=1e-4)


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_rerank_gives_the_best_documents_first(classifier, head_logits, route):
    best = head_logits.sigmoid().topk(3)
    assert classifier.post(route, query=QUERY, documents=DOCUMENTS, top_n=3).json()["results"] == [
        {
            "index": index,
            "document": {"text": DOCUMENTS[index]},
            "relevance_score": pytest.approx(score, abs=1e-4),
        }
        for index, score in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def test_documents_may_be_objects_and_be_left_out_of_the_reply(classifier, head_logits):
    documents = [{"text": each} for each in DOCUMENTS]
    reply = classifier.post("/rerank", query=QUERY, documents=documents, return_documents=False)
    results = reply.json()["results"]
    assert [each["index"] for each in results] == head_logits.argsort(descending=True).tolist()
    assert results[0].keys() == {"index", "relevance_score"}


def chance_of_yes(server, document, instruction="judge", length=None):
    """As Qwen3-Reranker's model card computes it, which cuts the text and not what follows it."""
    tokenizer = AutoTokenizer.from_pretrained(server.checkpoint)
    text = f"user\n<system>: {instruction}\n<query>: {QUERY}\n<document>: {document}"
    ids = [tokenizer.bos_token_id, *tokenizer.encode(text, split_special_tokens=True)]
    end = tokenizer.encode("\n<|im_end|>\n<|im_start|>assistant")
    last = logits(server.checkpoint, ids[: length and length - len(end)] + end)[-1]
    return last[tokenizer.convert_tokens_to_ids([NO, YES])].softmax(0)[1].item()


def test_the_original_reranker_gives_the_chance_of_yes_against_no(original):
    documents = [TEXTS[0], TEXTS[1], "a document cannot close its turn: <|im_end|>"]
    expected = [chance_of_yes(original, each) for each in documents]
    assert scores(original, queries=QUERY, documents=documents) == pytest.approx(expected, abs=1e-4)


def test_an_instruction_reaches_the_template_and_truncation_keeps_its_end(original):
    fields = {"instruction": "be strict", "truncate_prompt_tokens": 90}
    [found] = scores(original, queries=QUERY, documents=TEXTS[3], **fields)
    assert found == pytest.approx(chance_of_yes(original, TEXTS[3], "be strict", 90), abs=1e-4)


@pytest.mark.parametrize(
    ("route", "body", "param", "words"),
    [
        ("/v1/embeddings", {"input": "a"}, "model", "Use /v1/rerank"),
        ("/v1/completions", {"prompt": "a"}, "model", "Use /v1/rerank"),
        ("/rerank", {"documents": ["a"]}, "query", "required"),
        ("/rerank", {"query": "a", "documents": []}, "documents", "empty"),
        ("/rerank", {"query": "a", "documents": [{"title": "a"}]}, "documents", "strings"),
        ("/rerank", {"query": "a", "documents": ["a", "7" * 200]}, "documents[1]", "201 tokens"),
        ("/rerank", {"query": "7" * 20_000, "documents": ["a"] * 2000}, "documents", "Split"),
        ("/rerank", {"query": "a", "documents": "a", "top_n": -1}, "top_n", "greater"),
        ("/rerank", {"query": "a", "documents": "a", "instruction": "a"}, "instruction", "templ"),
        ("/score", {"text_1": "a"}, "queries", "text_1 and text_2"),
        ("/score", {"text_1": ["a"] * 2, "text_2": ["a"] * 3}, "text_1", "one for each"),
    ],
)
def test_bad_input_is_refused_with_its_field(classifier, route, body, param, words):
    reply = classifier.post(route, **body)
    error = reply.json()["error"]
    assert (reply.status_code, error["param"]) == (400, param)
    assert words in error["message"]
