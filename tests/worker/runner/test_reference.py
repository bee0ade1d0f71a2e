"""A worker's tokens and logprobs against transformers', however a prompt is cut and padded."""

import random
from functools import cache
from itertools import cycle

import numpy as np
import pytest

from tests.support.engine import Engine, Job, random_ids
from tests.support.models import GEMMA4_EXPERTS, greedy, logprobs, tiny_model

pytestmark = pytest.mark.reference

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 3}
MODELS = {
    "llama": lambda: tiny_model(),
    "llama3": lambda: tiny_model(rope_parameters=LLAMA3_ROPE, attention_bias=True, mlp_bias=True),
    "mistral": lambda: tiny_model(
        "mistral", max_shard_size="100KB", num_key_value_heads=1, sliding_window=7
    ),
    "qwen2": lambda: tiny_model(
        "qwen2", tie_word_embeddings=True, num_hidden_layers=4, **QWEN_WINDOW
    ),
    "qwen3": lambda: tiny_model("qwen3"),
    "mixtral": lambda: tiny_model("mixtral"),
    "qwen2_moe": lambda: tiny_model("qwen2_moe"),
    "qwen3_moe": lambda: tiny_model("qwen3_moe", num_hidden_layers=3, mlp_only_layers=[1]),
    "granitemoeshared": lambda: tiny_model("granitemoeshared", tie_word_embeddings=True),
    "gemma3": lambda: tiny_model("gemma3_text"),
    "gemma4": lambda: tiny_model("gemma4_text"),
    "gemma4_moe": lambda: tiny_model("gemma4_text", **GEMMA4_EXPERTS),
    "gpt_oss": lambda: tiny_model("gpt_oss"),
    "qwen3_5": lambda: tiny_model("qwen3_5_text"),
    "qwen3_5_moe": lambda: tiny_model("qwen3_5_moe_text"),
    # Heads of 64, and an MLP of an odd width.
    "wide": lambda: tiny_model(
        "qwen2", hidden_size=256, intermediate_size=301, tie_word_embeddings=True
    ),
}
WITH_LOGPROBS = {"logprobs": 3, "prompt_logprobs": 2}


@cache
def engine_for(name, **settings):
    return Engine(MODELS[name](), dtype="float32", **settings)


def assert_equals_transformers(name, job):
    model = MODELS[name]()
    assert job.output == greedy(model, job.prompt, job.max_tokens)
    tokens = job.prompt + job.output
    assert sorted(job.prompt_logprobs) == list(range(1, len(job.prompt)))
    found = [*job.prompt_logprobs.values(), *job.logprobs]
    for row, token, entry in zip(logprobs(model, tokens[:-1]), tokens[1:], found, strict=True):
        assert entry.logprob == pytest.approx(float(row[token]), abs=1e-3)
        assert (row > row[token] + 1e-3).sum() < entry.rank <= (row > row[token] - 1e-3).sum()
        best = row.topk(len(entry.top_tokens)).values.tolist()
        assert list(entry.top_logprobs) == pytest.approx(best, abs=1e-3)
        assert row[list(entry.top_tokens)].tolist() == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_each_family_equals_transformers_alone_and_in_a_batch(name):
    engine = engine_for(name, max_num_batched_tokens=16)
    alone = engine.generate(Job(random_ids(70), 6, WITH_LOGPROBS))
    jobs = (Job(random_ids(n), 8, WITH_LOGPROBS) for n in (1, 17, 45, 33))
    batch = engine.generate(*jobs, chunk=cycle((16, 5, 11, 1, 7)).__next__, poison=True)
    for job in (*alone, *batch):
        assert_equals_transformers(name, job)


@pytest.mark.parametrize(
    ("settings", "largest_bucket"),
    [
        ({"max_num_batched_tokens": 93, "max_num_seqs": 3, "max_model_len": 347}, 128),
        ({"max_num_batched_tokens": 317, "token_padding_gap": 64, "max_model_len": 401}, 320),
    ],
)
def test_a_short_last_chunk_sees_nothing_of_the_full_one_before_it(settings, largest_bucket):
    engine = engine_for("llama", **settings)
    assert engine.shapes.token_buckets[-1] == largest_bucket
    budget = settings["max_num_batched_tokens"]
    for poison in (False, True):
        (job,) = engine.generate(Job(random_ids(budget + 5), 4, WITH_LOGPROBS), poison=poison)
        assert_equals_transformers("llama", job)


@pytest.mark.parametrize("page_size", [5, 16, 256])
def test_no_cut_of_the_prompts_and_no_leftover_changes_an_answer(page_size):
    engine = engine_for("llama", max_num_batched_tokens=16, block_size=page_size)
    for seed in range(3):
        rng = random.Random(seed)
        jobs = [Job(random_ids(rng.randint(1, 150), seed), 5, WITH_LOGPROBS) for _ in range(3)]
        engine.generate(*jobs, chunk=lambda rng=rng: rng.randint(1, 16), poison=True, seed=seed)
        for job in jobs:
            assert_equals_transformers("llama", job)


def test_padding_writes_only_to_the_reserved_page():
    engine = engine_for("llama", max_num_batched_tokens=16)
    engine.generate(Job(random_ids(200), 2))
    device, name = engine.programs.device, "layers.0.cache"
    before = np.nan_to_num(device.download(engine.programs.resident[name]))
    (job,) = engine.generate(Job(random_ids(17), 3), seed=1)
    after = np.nan_to_num(device.download(engine.programs.resident[name]))
    changed = np.nonzero(before != after)[0].tolist()
    assert set(changed) - {0} == set(job.pages)


def test_nan_logits_fail_their_own_sequence_alone():
    engine = Engine(tiny_model(), dtype="float32", max_num_batched_tokens=16)
    device, resident = engine.programs.device, engine.programs.resident
    table = device.download(resident["embedding.weight"]).copy()
    table[0] = np.nan
    resident["embedding.weight"] = device.upload(table)
    broken, sound = engine.generate(Job([5, 0, 5], 1), Job(random_ids(9), 4, WITH_LOGPROBS))
    assert "logits are NaN" in broken.failure
    assert_equals_transformers("llama", sound)
