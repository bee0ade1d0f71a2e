"""The pool graph against transformers, in chunks of any length and with junk in all padding."""

import random
from functools import cache

import numpy as np
import pytest

from podserve.protos.buckets import bucket_for
from podserve.protos.worker_pb2 import Step
from tests.support.engine import Engine, Job, random_ids
from tests.support.models import tiny_model
from tests.support.pooling_models import hidden_states, mean_embedding

BUDGET = 16


@cache
def engine_for(pooling_type):
    """A model that is made to generate is pooled by its last token."""
    model = mean_embedding() if pooling_type == "mean" else tiny_model("qwen2")
    return model, Engine(model, runner="pooling", convert="embed", max_num_batched_tokens=BUDGET)


def pool(engine, prompts, before_step=lambda jobs: None):
    """The prompts take turns in chunks of random lengths, and some sit a step out."""
    chance, step, jobs, outputs = random.Random(0), Step(reset=True), [], {}
    for slot, prompt in enumerate(prompts):
        pages = list(range(1 + 8 * slot, 9 + 8 * slot))
        jobs.append(Job(prompt, slot=slot, pages=pages))
        step.admissions.add(slot=slot, tokens=prompt, prompt_length=len(prompt), pages=pages)
    while live := [job for job in jobs if job.computed < len(job.prompt)]:
        engine.poison([job for job in live if job.computed], are_admitted=True)
        before_step(jobs)
        chosen = chance.sample(live, min(len(live), chance.randint(1, 3)))
        for job in chosen:
            length = min(chance.randint(1, BUDGET // 3), len(job.prompt) - job.computed)
            step.chunk_slots.append(job.slot)
            step.chunk_lengths.append(length)
            job.computed += length
        step.token_bucket = bucket_for(sum(step.chunk_lengths), engine.shapes.token_buckets)
        finished = [job.slot for job in chosen if job.computed == len(job.prompt)]
        outputs.update(zip(finished, engine.run(step).pooled, strict=True))
        step = Step()
    return [np.frombuffer(outputs[job.slot], "<f4") for job in jobs]


def expected(model, pooling_type, prompt):
    states = hidden_states(model, prompt)
    return states.mean(0) if pooling_type == "mean" else states[-1]


@pytest.mark.parametrize("pooling_type", ["last", "mean"])
def test_chunks_and_padding_change_nothing(pooling_type):
    model, engine = engine_for(pooling_type)
    prompts = [random_ids(length) for length in (1, 50, 17, 32)]
    for prompt, found in zip(prompts, pool(engine, prompts), strict=True):
        assert found == pytest.approx(expected(model, pooling_type, prompt), abs=1e-4)


@pytest.mark.parametrize("pooling_type", ["last", "mean"])
def test_one_sequences_nan_reaches_no_other(pooling_type):
    model, engine = engine_for(pooling_type)
    prompts = [random_ids(length) for length in (40, 41, 42)]
    # It loses its KV, as if the model had overflowed there.
    spoiled, *others = pool(engine, prompts, lambda jobs: engine.poison(jobs[1:], True))
    assert np.isnan(spoiled).all()
    for prompt, found in zip(prompts[1:], others, strict=True):
        assert found == pytest.approx(expected(model, pooling_type, prompt), abs=1e-4)
