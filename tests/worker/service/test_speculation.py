"""Speculative decoding with real workers, against the same requests without it."""

import pytest

from podserve.protos.errors import StartError
from podserve.scheduler.step.speculation import Speculator
from tests.support.engine import engine_config_for, random_ids
from tests.support.local_cluster import interrupt, running
from tests.support.models import greedy, tiny_model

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


@pytest.mark.parametrize(
    "family",
    ["gemma3_text", *(pytest.param(f, marks=pytest.mark.long) for f in ("llama", "gpt_oss"))],
)
async def test_drafts_change_no_token_and_no_logprob_also_through_a_failover(monkeypatch, family):
    """A random model never repeats itself, so the drafts are its earlier answers, with flaws."""
    model, answers = tiny_model(family), {}
    bodies = [{"prompt": random_ids(5 + 3 * n), "logprobs": 2} | o for n, o in enumerate(OPTIONS)]

    def draft(self, running, length):
        sequence = running.sequence
        done = len(sequence.tokens) - sequence.prompt_length
        true = answers.get(tuple(sequence.prompt), [])[done:]
        flawed = [token + (index % 17 == 16) for index, token in enumerate(true, done)]
        return [token for token in flawed[:length] if token != 9]

    async def generate():
        replies = await cluster.generate("/v1/completions", bodies, TOKENS)
        return [reply["choices"][0] for reply in replies]

    async def replace():
        cluster.start_replica()

    monkeypatch.setattr(Speculator, "draft", draft)
    async with running(model, speculative_config=NGRAM, **SETTINGS) as cluster:
        plain = await generate()
        assert plain[0]["token_ids"] == greedy(model, bodies[0]["prompt"], TOKENS)
        assert await cluster.metric("vllm:spec_decode_num_drafts_total") == 0
        answers |= {tuple(b["prompt"]): c["token_ids"] for b, c in zip(bodies, plain, strict=True)}
        moved = interrupt(monkeypatch, lambda step: step.decode_positions, replace)
        for choice, expected in zip(await generate(), plain, strict=True):
            assert choice["token_ids"] == expected["token_ids"]
            assert choice["finish_reason"] == expected["finish_reason"]
            found, wanted = (each["logprobs"]["token_logprobs"] for each in (choice, expected))
            assert found == pytest.approx(wanted, abs=1e-4)
        drafted = await cluster.metric("vllm:spec_decode_num_draft_tokens_total")
        assert drafted > await cluster.metric("vllm:spec_decode_num_accepted_tokens_total") > 20
        assert moved


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen3_5_text", {}, "recurrent layers"),
        ("llama", {"pipeline_parallel_size": 2}, "--pipeline-parallel-size"),
        ("llama", {"runner": "pooling"}, "generates no text"),
        ("llama", {"speculative_config": NGRAM | {"model": "small"}}, "no draft model"),
        ("llama", {"speculative_config": NGRAM | {"method": "eagle"}}, 'only "method": "ngram"'),
        ("llama", {"speculative_config": {"method": "ngram"}}, "needs num_speculative_tokens"),
        ("llama", {"speculative_config": NGRAM | {"prompt_lookup_max": 0}}, "from 1 to 64"),
        ("llama", {"speculative_config": NGRAM | {"tokens": 3}}, "no key tokens"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(family, settings, message):
    with pytest.raises(StartError, match=message):
        engine_config_for(tiny_model(family), **{"speculative_config": NGRAM} | settings)
