import pytest
import torch

from podserve.worker.weights.quantization import quantize
from tests.support.engine import Engine, Job, random_ids
from tests.support.models import logprobs, rounded_logprobs, tiny_model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_channel_is_restored_within_half_of_its_own_step(dtype):
    matrix = torch.randn(1500, 40, generator=torch.Generator().manual_seed(0))
    matrix *= torch.logspace(-4, 2, 1500)[:, None]
    matrix[7] = 0
    values, scales = quantize(matrix, torch.int8, dtype)
    errors = (values * scales.float() - matrix).abs().amax(1)
    assert (values.dtype, scales.dtype) == (torch.int8, dtype)
    assert (errors <= 0.51 * matrix.abs().amax(1) / 127).all()


def prompt_logprobs(model, prompt, **settings):
    engine = Engine(model, **settings)
    (job,) = engine.generate(Job(prompt, 1, {"prompt_logprobs": 0}))
    found = [job.prompt_logprobs[position].logprob for position in range(1, len(prompt))]
    return engine, torch.tensor(found)


@pytest.mark.reference
def test_int8_equals_transformers_with_rounded_weights():
    model, prompt = tiny_model("qwen2"), random_ids(30)
    expected = rounded_logprobs(model, prompt)
    engine, found = prompt_logprobs(model, prompt, quantization="int8")
    assert engine.programs.resident["layers.0.down.weight"].dtype == "int8"
    torch.testing.assert_close(found, expected[range(29), prompt[1:]], rtol=0, atol=1e-3)


@pytest.mark.reference
def test_bfloat16_stays_close_to_float32():
    model, prompt = tiny_model("qwen2"), random_ids(30)
    engine, found = prompt_logprobs(model, prompt, dtype="bfloat16")
    assert engine.programs.resident["layers.0.cache"].dtype == "bfloat16"
    errors = found - logprobs(model, prompt)[range(29), prompt[1:]]
    assert 0 < errors.abs().mean() < 0.05
