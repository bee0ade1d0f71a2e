"""The prompts of models whose files name a chat template, against sentence-transformers."""

import asyncio

import pytest
from sentence_transformers import CrossEncoder

from podserve.cluster.frontend.inputs.pooling import PoolingPromptBuilder
from podserve.cluster.frontend.offload import ThreadPools
from podserve.cluster.frontend.request import PoolingRequest, TextPair
from podserve.cluster.frontend.tokenizer.vocabulary import Vocabulary
from podserve.protos.errors import StartError
from tests.support.engine import engine_config_for
from tests.support.models import logits, tiny_model
from tests.support.pooling_models import (
    ORIGINAL_RERANKER,
    cross_encoder,
    mean_embedding,
    sentence_transformer,
)
from tests.support.server import ROOT

PAIR = TextPair("where is the rain ", "the plain")


def prompt_of(config, given):
    builder = PoolingPromptBuilder(
        config, Vocabulary(config.files.small_files(), 512), ThreadPools()
    )
    return asyncio.run(builder.build(PoolingRequest([given], ["input"])))[0]


def test_an_embedders_text_is_a_users_message_if_its_files_say_so():
    model = mean_embedding(with_template=True)
    expected = sentence_transformer(model).preprocess(["the rain"], prompt="text: ")["input_ids"]
    assert prompt_of(engine_config_for(model), "the rain") == expected[0].tolist()


def test_a_cross_encoders_own_template_and_tokens_give_its_score():
    config = engine_config_for(cross_encoder(), runner="pooling")
    no, yes = logits(cross_encoder(), prompt_of(config, PAIR))[-1][
        list(config.spec.pooling.classifier_tokens)
    ]
    model = CrossEncoder(str(cross_encoder()), device="cpu", local_files_only=True)
    assert config.spec.pooling.use_activation
    assert (yes - no).sigmoid().item() == pytest.approx(model.predict(tuple(PAIR)), abs=1e-4)


def test_without_a_template_the_original_reranker_reads_the_pair_as_one_text():
    config = engine_config_for(tiny_model("qwen3"), hf_overrides=ORIGINAL_RERANKER)
    tokenizer = Vocabulary(tiny_model("qwen3"), 512).tokenizer
    assert prompt_of(config, PAIR) == tokenizer.encode("".join(PAIR)) != tokenizer.encode(*PAIR)


def test_the_example_template_writes_the_prompt_of_qwen3_rerankers_model_card():
    flags = {"hf_overrides": ORIGINAL_RERANKER, "max_model_len": 512}
    template = str(ROOT / "examples/qwen3_reranker.jinja")
    prompt = prompt_of(
        engine_config_for(tiny_model("qwen3"), **flags, chat_template=template), PAIR
    )
    text = Vocabulary(tiny_model("qwen3"), 512).decode(prompt)
    assert text.startswith("<|im_start|>system\nJudge whether the Document")
    assert text.endswith(
        f"answer the query\n<Query>: {PAIR.query}\n<Document>: {PAIR.document}<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )


def test_a_template_that_drops_the_document_is_refused():
    flags = {"hf_overrides": ORIGINAL_RERANKER, "chat_template": "{{ messages[0].content }}"}
    with pytest.raises(StartError, match="leaves out the document"):
        prompt_of(engine_config_for(tiny_model("qwen3"), **flags), PAIR)
