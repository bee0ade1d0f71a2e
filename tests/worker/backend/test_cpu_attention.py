"""The CPU's kernels in a model with wide heads, over long chunks that mix with decodes."""

import random

import pytest

from tests.support.engine import Engine, Job, random_ids
from tests.support.models import greedy, logprobs, rounded_logprobs, tiny_model

SETTINGS = {"max_num_batched_tokens": 160, "token_padding_gap": 160, "max_num_seqs": 5}


def wide_model():
    return tiny_model("qwen2", hidden_size=256, intermediate_size=301)


def jobs_of(*lengths):
    return [Job(random_ids(length), 4, {"logprobs": 0}) for length in lengths]


@pytest.fixture(scope="module")
def engine():
    return Engine(wide_model(), **SETTINGS)


@pytest.mark.parametrize("seed", range(3))
def test_chunks_and_decodes_of_any_length_equal_transformers(engine, seed):
    rng = random.Random(seed)
    jobs = jobs_of(200, 1, rng.randint(2, 130), 65, 2)
    rng.shuffle(jobs)
    engine.generate(*jobs, chunk=lambda: rng.choice([1, 63, 65, 160]), poison=True, seed=seed)
    for job in jobs:
        assert job.output == greedy(wide_model(), job.prompt, job.max_tokens)
        rows = logprobs(wide_model(), job.prompt + job.output[:-1])[-job.max_tokens :]
        expected = [float(row[token]) for row, token in zip(rows, job.output, strict=True)]
        assert [entry.logprob for entry in job.logprobs] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "reference", "tolerance"),
    [({"quantization": "int8"}, rounded_logprobs, 1e-4), ({"dtype": "bfloat16"}, logprobs, 0.1)],
)
def test_other_number_types_give_the_logprobs_of_transformers(settings, reference, tolerance):
    job = Job(random_ids(30), 1, {"prompt_logprobs": 0})
    Engine(wide_model(), max_num_batched_tokens=16, **settings).generate(job)
    expected = reference(wide_model(), job.prompt)[range(29), job.prompt[1:]].tolist()
    found = [entry.logprob for entry in job.prompt_logprobs.values()]
    assert found == pytest.approx(expected, abs=tolerance)


def test_a_step_counts_as_one_run_of_the_model(engine):
    assert len(engine.programs.graphs.target.layers.order(16)) > 1
    before = engine.programs.runs["model"]
    engine.generate(*jobs_of(3, 9, 2, 4, 5))
    assert engine.programs.runs["model"] - before == 4
