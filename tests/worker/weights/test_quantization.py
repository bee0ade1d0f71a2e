import copy

import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from podserve.worker.weights.quantization import quantize
from tests.support.engine import Engine, Job, random_ids
from tests.support.models import logprobs, reference, rounded_logprobs, tiny_model, w8a8_logprobs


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
    assert engine.programs.resident["layers.0.cache"].dtype.itemsize == 2
    errors = found - logprobs(model, prompt)[range(29), prompt[1:]]
    assert 0 < errors.abs().mean() < 0.05


def errors_against(job, rows):
    found = torch.tensor([entry.logprob for entry in job.logprobs])
    return (found - rows[-len(job.output) :][range(len(job.output)), job.output]).abs()


@pytest.mark.reference
@pytest.mark.parametrize("is_tied", [False, True])
def test_w8a8_equals_transformers_with_rounded_weights_and_activations(is_tied):
    model = tiny_model("qwen2", tie_word_embeddings=is_tied)
    engine = Engine(model, quantization="w8a8", max_num_batched_tokens=16)
    assert (engine.programs.resident["embedding.weight"].dtype == "int8") == is_tied
    # The last decodes alone, which has a product of its own.
    jobs = [Job(random_ids(length), length, {"logprobs": 0}) for length in (5, 9, 21)]
    for job in engine.generate(*jobs, poison=True):
        ids = job.prompt + job.output[:-1]
        # A last digit may move an activation to the next step, and with it the later tokens.
        assert errors_against(job, w8a8_logprobs(model, ids)).median() < 1e-4
        assert errors_against(job, w8a8_logprobs(model, ids)).max() < 0.05
        assert errors_against(job, rounded_logprobs(model, ids)).median() > 1e-3


def test_a_bfloat16_cache_equals_transformers_with_rounded_keys_and_values():
    def attention(module, q, k, v, *arguments, **options):
        """A value halfway between two may go either way, so it takes the cache's own choice."""
        cache = engine.programs.resident[f"layers.{module.layer_idx}.cache"]
        pages = torch.tensor(engine.programs.device.download(cache)[job.pages])
        by_head = pages.view(torch.bfloat16).float().unflatten(2, (k.shape[1], -1))
        stored = by_head.permute(1, 2, 0, 3, 4).flatten(2, 3)[:, None, :, : k.shape[2]]
        exact = torch.stack([k, v])
        assert ((stored - exact).abs() <= (exact.bfloat16() - exact).abs() + 1e-5).all()
        return sdpa_attention_forward(module, q, *stored, *arguments, **options)

    AttentionInterface.register("bfloat16_kv", attention)
    rounded = copy.deepcopy(reference(tiny_model()))
    rounded.set_attn_implementation("bfloat16_kv")
    engine = Engine(tiny_model(), kv_cache_dtype="bfloat16", max_num_batched_tokens=16)
    assert engine.programs.resident["layers.0.cache"].dtype.itemsize == 2
    (job,) = engine.generate(Job(random_ids(40), 8, {"logprobs": 0}), poison=True)
    ids = job.prompt + job.output[:-1]
    with torch.no_grad():
        expected = rounded(torch.tensor([ids])).logits[0].log_softmax(-1)
    assert errors_against(job, expected).max() < 2e-4
    assert errors_against(job, logprobs(tiny_model(), ids)).max() > 1e-3
