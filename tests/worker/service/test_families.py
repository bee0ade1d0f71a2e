"""Experts, windows and states as they are served: on prefix hits, in preemption and failover."""

import pytest

from tests.support.engine import random_ids
from tests.support.launcher import launch
from tests.support.local_cluster import interrupt, running
from tests.support.models import GEMMA4_EXPERTS, GRANITE, QWEN_WINDOWS, greedy, logprobs, tiny_model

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


def case(family, pages, *marks, **config):
    """`pages` are too few for all prompts."""
    return pytest.param(family, config, pages, marks=marks, id="-".join([family, *config][:2]))


@pytest.mark.parametrize(
    ("family", "config", "pages"),
    [
        case("granitemoe", 9),
        case("gemma3_text", 17),
        case("qwen3_5_moe_text", 9),
        case("gemma4_text", 9, pytest.mark.slow, **GEMMA4_EXPERTS),
        case("gpt_oss", 11, pytest.mark.long),
        case("mixtral", 9, pytest.mark.long),
        case("qwen3_moe", 9, pytest.mark.long),
        case("qwen2_moe", 9, pytest.mark.long),
        case("qwen2", 10, pytest.mark.long, **QWEN_WINDOWS),
        case("mistral", 7, pytest.mark.long, sliding_window=50),
        case("gemma4_text", 9, pytest.mark.long),
        case("qwen3_5_text", 9, pytest.mark.long),
    ],
)
async def test_tokens_and_logprobs_stay_those_of_transformers(monkeypatch, family, config, pages):
    async def replace():
        cluster.start_replica()

    model = tiny_model(family, **config)
    moved = interrupt(monkeypatch, lambda step: len(step.decode_slots) > 1, replace)
    settings = {"max_model_len": 96, "max_num_batched_tokens": 16, "mamba_block_size": 32}
    async with running(model, num_gpu_blocks_override=pages, **settings) as cluster:
        await check(cluster, model)
        assert moved and await cluster.metric("vllm:num_preemptions_total") > 0
        # A window that three sequences have passed in so small a pool is no longer cached.
        await cluster.generate("/v1/completions", [{"prompt": PROMPTS[0]}], 1)
        assert (await check(cluster, model))[0] >= 32


@pytest.mark.long
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_5_text"])
async def test_a_pipeline_stage_may_lack_a_cache_group(family):
    model = tiny_model(family)
    settings = {"max_model_len": 96, "max_num_batched_tokens": 16, "mamba_block_size": 32}
    async with running(model, pipeline_parallel_size=2, **settings) as cluster:
        await check(cluster, model)
        assert min(await check(cluster, model)) >= 32


@pytest.mark.long
def test_a_second_turn_of_2000_tokens_starts_from_a_snapshot_with_default_flags():
    model, prompt = tiny_model("qwen3_5_text", max_position_embeddings=4096), random_ids(1700)
    body = {"temperature": 0, "ignore_eos": True, "return_token_ids": True}
    with launch(model, "--check-recompilation") as server:
        first = server.complete(prompt=prompt, max_tokens=300, **body)
        prompt += first["choices"][0]["token_ids"] + random_ids(20)
        second = server.complete(prompt=prompt, max_tokens=16, **body)
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == 1792
    assert second["choices"][0]["token_ids"] == greedy(model, prompt, 16)


@pytest.mark.long
def test_granite_s_real_weights_give_the_tokens_of_transformers():
    messages = [{"role": "user", "content": "Name three rivers, and say where each one ends."}]
    with launch(GRANITE) as server:
        reply = server.complete(
            messages=messages, temperature=0, max_tokens=32, return_token_ids=True
        )
    assert reply["choices"][0]["token_ids"] == greedy(GRANITE, reply["prompt_token_ids"], 32)
