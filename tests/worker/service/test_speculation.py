"""Speculative decoding with real workers, against the same requests without it."""

import json
import shutil

import pytest

from podserve.cluster.scheduler_service import config as scheduler_config
from podserve.protos.errors import StartError
from podserve.scheduler.config import DraftModelConfig
from podserve.scheduler.speculation.ngram import NgramProposer
from tests.support import faults
from tests.support.engine import engine_config_for, random_ids
from tests.support.launcher import launch
from tests.support.local_cluster import interrupt, running
from tests.support.models import UNOPTIMIZED, greedy, tiny_model

NGRAM = {"method": "ngram", "num_speculative_tokens": 7}
SETTINGS = {"max_model_len": 96, "max_num_batched_tokens": 16, "max_num_seqs": 16}
TOKENS = 40
SEEDED = {"temperature": 1, "seed": 3}
OPTIONS = [
    {},
    SEEDED | {"top_p": 0.9, "logit_bias": {"7": 3}},
    SEEDED | {"min_tokens": 21, "stop_token_ids": [9], "logit_bias": {"9": 4}},
    SEEDED | {"frequency_penalty": 1},
]
BODIES = [{"prompt": random_ids(5 + 9 * n), "logprobs": 2} | o for n, o in enumerate(OPTIONS)]


def with_draft(model):
    return {"model": str(model), "num_speculative_tokens": 3}


async def generate(cluster):
    replies = await cluster.generate("/v1/completions", BODIES, TOKENS)
    return [reply["choices"][0] for reply in replies]


def assert_same(choices, plain):
    for choice, expected in zip(choices, plain, strict=True):
        assert choice["token_ids"] == expected["token_ids"]
        assert choice["finish_reason"] == expected["finish_reason"]
        found, wanted = (each["logprobs"]["token_logprobs"] for each in (choice, expected))
        assert found == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize(
    "family",
    ["gemma3_text", *(pytest.param(f, marks=pytest.mark.long) for f in ("llama", "gpt_oss"))],
)
async def test_drafts_change_no_token_and_no_logprob_also_through_a_failover(monkeypatch, family):
    """A random model never repeats itself, so the drafts are its earlier answers, with flaws."""
    model, answers = tiny_model(family), {}

    def draft(self, running, length):
        sequence = running.sequence
        done = len(sequence.tokens) - sequence.prompt_length
        true = answers.get(tuple(sequence.prompt), [])[done:]
        flawed = [token + (index % 17 == 16) for index, token in enumerate(true, done)]
        return flawed[:length]

    async def replace():
        cluster.start_replica()

    monkeypatch.setattr(NgramProposer, "draft", draft)
    async with running(model, speculative_config=NGRAM, **SETTINGS) as cluster:
        plain = await generate(cluster)
        assert plain[0]["token_ids"] == greedy(model, BODIES[0]["prompt"], TOKENS)
        assert await cluster.metric("vllm:spec_decode_num_drafts_total") == 0
        answers |= {tuple(b["prompt"]): c["token_ids"] for b, c in zip(BODIES, plain, strict=True)}
        moved = interrupt(monkeypatch, lambda step: step.decode_positions, replace)
        assert_same(await generate(cluster), plain)
        drafted = await cluster.metric("vllm:spec_decode_num_draft_tokens_total")
        assert drafted > await cluster.metric("vllm:spec_decode_num_accepted_tokens_total") > 20
        assert moved


WINDOWED = ("mistral", {"sliding_window": 11})


@pytest.mark.parametrize(
    ("target", "draft"),
    [
        (("gemma3_text", {}), None),
        (WINDOWED, ("qwen2", {"vocab_size": 500})),
        *(
            pytest.param(*pair, marks=pytest.mark.long)
            for pair in [
                (("gpt_oss", {}), None),
                (WINDOWED, None),
                (WINDOWED, ("mixtral", {"vocab_size": 520})),
            ]
        ),
    ],
    ids=str,
)
async def test_a_draft_model_changes_no_token_also_through_a_failover(monkeypatch, target, draft):
    """A model that drafts for itself is always right, if its KV, seeds and filters are."""
    model = tiny_model(target[0], **target[1])
    config = with_draft(tiny_model(draft[0], **draft[1]) if draft else model)
    monkeypatch.setattr(scheduler_config, "DraftModelConfig", lambda n, _: DraftModelConfig(n, 0))

    async def replace():
        cluster.start_replica()

    async with running(model, **SETTINGS) as cluster:
        plain = await generate(cluster)
    async with running(model, speculative_config=config, **SETTINGS) as cluster:
        moved = interrupt(monkeypatch, lambda step: any(step.draft_lengths[1:]), replace)
        # The second time, the prompts are cached.
        for _ in range(2):
            assert_same(await generate(cluster), plain)
        drafted = await cluster.metric("vllm:spec_decode_num_draft_tokens_total")
        accepted = await cluster.metric("vllm:spec_decode_num_accepted_tokens_total")
        assert moved and drafted > 20
        # What a draft has after a stop token is not accepted.
        assert accepted < drafted / 2 if draft else accepted >= drafted - 6


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3_5_text", {}, "this model has recurrent layers"),
        ("llama", {"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ("llama", {"runner": "pooling"}, "generates no text"),
        ("llama", {"speculative_config": NGRAM | {"model": "small"}}, "model: Extra inputs"),
        ("llama", {"speculative_config": NGRAM | {"method": "eagle"}}, "only the methods"),
        ("llama", {"speculative_config": {"method": "ngram"}}, "tokens: Field required"),
        ("llama", {"speculative_config": {"num_speculative_tokens": 3}}, "model: Field required"),
        ("llama", {"speculative_config": NGRAM | {"prompt_lookup_max": 65}}, "or equal to 64"),
        ("llama", {"speculative_config": NGRAM | {"tokens": 3}}, "ngram takes num_speculative_"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(family, settings, message):
    with pytest.raises(StartError, match=message):
        engine_config_for(tiny_model(family), **{"speculative_config": NGRAM} | settings)


def test_a_draft_model_that_cannot_work_is_refused_with_the_reason(tmp_path):
    with pytest.raises(StartError, match="the draft model has recurrent layers"):
        engine_config_for(tiny_model(), speculative_config=with_draft(tiny_model("qwen3_5_text")))
    shutil.copytree(tiny_model(), tmp_path, dirs_exist_ok=True)
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(StartError, match="has another vocabulary: 2 token ids"):
        engine_config_for(tiny_model(), speculative_config=with_draft(tmp_path))


@pytest.mark.slow
def test_podserve_serve_drafts_on_two_devices_and_compiles_nothing_late():
    model, prompt = tiny_model(num_hidden_layers=8), random_ids(20)
    config = json.dumps(with_draft(tiny_model("qwen2", num_hidden_layers=1)))
    sizes = {"max_model_len": 64, "max_num_batched_tokens": 16, "max_num_seqs": 1}
    settings = {"tensor_parallel_size": 2, "check_recompilation": True, **sizes}
    with launch(model, speculative_config=config, env=UNOPTIMIZED, **settings) as server:
        body = faults.PLAIN | {"prompt": prompt, "max_tokens": 30, "return_token_ids": True}
        reply = server.complete(**body)
        assert reply["choices"][0]["token_ids"] == greedy(model, prompt, 30)
        assert server.metric("vllm:spec_decode_num_draft_tokens_total") > 0
