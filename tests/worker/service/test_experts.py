"""Mixtures of experts as they are served: on prefix hits, through preemption and failover."""

import pytest

from tests.support.engine import random_ids
from tests.support.launcher import launch
from tests.support.local_cluster import interrupt, running
from tests.support.models import GRANITE, greedy, logprobs, tiny_model

TOKENS = 40
PROMPTS = [random_ids(35) + random_ids(length) for length in (3, 11, 20)]


async def check(cluster, model):
    bodies = [{"prompt": prompt, "logprobs": 0} for prompt in PROMPTS]
    replies = await cluster.generate("/v1/completions", bodies, TOKENS)
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        (choice,), expected = reply["choices"], greedy(model, prompt, TOKENS)
        assert choice["token_ids"] == expected
        best = logprobs(model, prompt + expected[:-1])[-TOKENS:].amax(1).tolist()
        assert choice["logprobs"]["token_logprobs"] == pytest.approx(best, abs=1e-3)
    return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]


@pytest.mark.parametrize(
    "family",
    ["granitemoe", *(pytest.param(f, marks=pytest.mark.slow) for f in ("mixtral", "qwen3_moe"))],
)
async def test_tokens_and_logprobs_stay_those_of_transformers(monkeypatch, family):
    async def replace():
        cluster.start_replica()

    model = tiny_model(family)
    moved = interrupt(monkeypatch, lambda step: len(step.decode_slots) > 1, replace)
    settings = {"max_model_len": 96, "num_gpu_blocks_override": 9, "max_num_batched_tokens": 16}
    async with running(model, **settings) as cluster:
        await check(cluster, model)
        assert moved and await cluster.metric("vllm:num_preemptions_total") > 0
        assert min(await check(cluster, model)) >= 32


@pytest.mark.long
def test_granite_s_real_weights_give_the_tokens_of_transformers():
    messages = [{"role": "user", "content": "Name three rivers, and say where each one ends."}]
    with launch(GRANITE) as server:
        reply = server.complete(
            messages=messages, temperature=0, max_tokens=32, return_token_ids=True
        )
    assert reply["choices"][0]["token_ids"] == greedy(GRANITE, reply["prompt_token_ids"], 32)
