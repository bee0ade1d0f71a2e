"""--logprobs-mode processed_logprobs, against transformers' logits processors."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

from tests.support.engine import Engine, Job, random_ids
from tests.support.models import logits, logprobs, tiny_model

BANNED = list(range(3, 60))
REQUESTS = [
    {"temperature": 0.7, "top_k": 3, "prompt_logprobs": 0},
    {"temperature": 1.6, "top_k": 40, "top_p": 0.6, "repetition_penalty": 1.4},
    {"temperature": 0.5, "min_p": 0.2, "min_tokens": 9, "stop_tokens": BANNED},
    {"top_k": 2, "logit_bias": {9: 4}},
]


def jobs_of(requests):
    return [
        Job(random_ids(4, i), 3, {"seed": i, "logprobs": 6} | r) for i, r in enumerate(requests)
    ]


def expected_logprobs(ids, sampling):
    scores, get = logits(tiny_model(), ids)[-1:].clone(), sampling.get
    for token, bias in get("logit_bias", {}).items():
        scores[0, token] += bias
    scores[0, get("stop_tokens", [])] = -torch.inf
    processors = [transformers.RepetitionPenaltyLogitsProcessor(get("repetition_penalty", 1.0))]
    if get("temperature"):
        processors += [
            transformers.TemperatureLogitsWarper(get("temperature")),
            transformers.TopKLogitsWarper(get("top_k", 512)),
            transformers.TopPLogitsWarper(get("top_p", 1.0)),
            transformers.MinPLogitsWarper(get("min_p", 0.0)),
        ]
    return transformers.LogitsProcessorList(processors)(torch.tensor([ids]), scores)[0].log_softmax(
        0
    )


@pytest.fixture(scope="module")
def engine():
    return Engine(tiny_model(), partial(replace, logprobs_mode="processed_logprobs"))


@pytest.mark.parametrize("requests", [REQUESTS, REQUESTS[3:] * 2], ids=["mixed", "all greedy"])
def test_logprobs_are_those_of_the_distribution_that_was_drawn_from(engine, requests):
    for job in engine.generate(*jobs_of(requests), poison=True):
        for index, (token, entry) in enumerate(zip(job.output, job.logprobs, strict=True)):
            expected = expected_logprobs(job.prompt + job.output[:index], job.sampling)
            top = expected.topk(min(6, int(expected.isfinite().sum())))
            assert entry.logprob == pytest.approx(expected[token].item(), abs=1e-3)
            assert entry.rank == 1 + (expected > expected[token]).sum()
            assert list(entry.top_tokens) == top.indices.tolist()
            assert list(entry.top_logprobs) == pytest.approx(top.values.tolist(), abs=1e-3)


def test_the_draws_and_the_prompt_logprobs_are_those_of_the_raw_mode(engine):
    processed, raw = (each.generate(*jobs_of(REQUESTS)) for each in (engine, Engine(tiny_model())))
    assert [job.output for job in processed] == [job.output for job in raw]
    prompt, found = processed[0].prompt, processed[0].prompt_logprobs.values()
    expected = logprobs(tiny_model(), prompt)[range(len(prompt) - 1), prompt[1:]]
    assert [entry.logprob for entry in found] == pytest.approx(expected.tolist(), abs=1e-3)
