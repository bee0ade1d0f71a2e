"""Adapters beside each other and the base model in one batch, against PEFT."""

import copy
import random
import shutil

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from podserve.protos.worker_pb2 import Step
from tests.support.adapters import adapted_logprobs, save_adapter, tiny_adapter
from tests.support.engine import random_ids
from tests.support.lora_engine import (
    LoraEngine,
    LoraJob,
    ScheduledEngines,
    adapter_of,
    assert_as_peft,
)
from tests.support.models import reference, tiny_model
from tests.support.vision_models import reference_model, tiny_gemma3, tiny_idefics3, tiny_llava

pytestmark = pytest.mark.filterwarnings("ignore:The following alpha_pattern")


def adapters(model):
    """Of different ranks, scales, projections and layers."""
    patterns = {
        "rank_pattern": {"k_proj": 2, r"^model\.layers\.1\.mlp\.up_proj": 8},
        "alpha_pattern": {r"layers\.0\..*o_proj": 20, "proj": 100},
    }
    return [
        tiny_adapter(model, 1, r=8, use_rslora=True, target_modules="all-linear"),
        tiny_adapter(model, 2, r=3, **patterns),
        tiny_adapter(model, 3, r=1, target_modules=["v_proj", "down_proj"], layers_to_transform=1),
    ]


def mixed_jobs(folders, max_tokens=5):
    lengths = (21, 5, 34, 1, 18, 9, 27)
    return [
        LoraJob(random_ids(length), max_tokens, adapter=folder)
        for length, folder in zip(lengths, [folders[0], None, *folders[1:]], strict=False)
    ]


@pytest.fixture(scope="module")
def engine():
    return LoraEngine(tiny_model())


def test_each_row_has_its_own_adapter_in_odd_chunks_beside_junk(engine):
    model, rng = tiny_model(), random.Random(0)
    jobs = mixed_jobs(adapters(model))
    engine.generate(*jobs, chunk=lambda: rng.randint(1, 9), poison=True)
    assert_as_peft(model, jobs)
    for job in (job for job in jobs if job.adapter):
        ours, base = (adapted_logprobs(model, each, job.prompt) for each in (job.adapter, None))
        assert (ours - base).abs().max() > 0.1


def test_nothing_of_a_slot_s_last_adapter_stays(engine):
    for folder in adapters(tiny_model()):
        jobs = engine.generate(LoraJob(random_ids(9), 2, adapter=folder))
        assert_as_peft(tiny_model(), jobs)


def test_a_step_with_no_adapter_runs_the_plain_programs(engine, monkeypatch):
    ran, find = set(), engine.programs._find
    monkeypatch.setattr(engine.programs, "_find", lambda *key: ran.add(key[0]) or find(*key))
    assert_as_peft(tiny_model(), engine.generate(LoraJob(random_ids(9), 2), poison=True))
    assert "model" in ran and not any("lora" in name for name in ran)


def edited(folder, target, edit):
    shutil.copytree(folder, target)
    tensors = load_file(target / "adapter_model.safetensors")
    save_file({k: edit(v) for k, v in tensors.items()}, target / "adapter_model.safetensors")
    return target


def test_an_adapter_that_overflows_fails_only_its_own_request(engine, tmp_path):
    first, second, _ = adapters(tiny_model())
    jobs = mixed_jobs([edited(first, tmp_path / "huge", lambda x: x * 1e30), second])
    jobs[0].max_tokens = 1
    engine.generate(*jobs, chunk=lambda: 5, poison=True)
    assert jobs[0].failure == "The model's logits are NaN."
    assert_as_peft(tiny_model(), jobs[1:])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_weights_may_have_any_float_type(engine, tmp_path, dtype):
    folder = edited(adapters(tiny_model())[0], tmp_path / "other", lambda x: x.to(dtype))
    assert_as_peft(tiny_model(), engine.generate(LoraJob(random_ids(9), 2, adapter=folder)))


def test_a_slot_that_this_scheduler_has_not_filled_is_a_fault(engine):
    engine.generate(LoraJob(random_ids(9), adapter=adapters(tiny_model())[0]))
    step = Step(reset=True, admissions=[{"tokens": [5], "prompt_length": 1, "lora_slot": 3}])
    with pytest.raises(RuntimeError, match="empty LoRA slot 3"):
        engine.runner.run(step)


@pytest.mark.long
@pytest.mark.parametrize(
    "family", ["qwen2", "gemma4_text", "qwen3_5_text", "qwen2_moe", "granitemoeshared"]
)
def test_every_linear_module_of_other_families(family):
    model = tiny_model(family)
    linears = (n for n, m in reference(model).named_modules() if isinstance(m, torch.nn.Linear))
    names = [name for name in linears if ".layers." in name and "router" not in name]
    folders = [tiny_adapter(model, seed, target_modules=names) for seed in (1, 2)]
    assert_as_peft(model, LoraEngine(model).generate(*mixed_jobs(folders), poison=True))


@pytest.mark.long
def test_bfloat16_stays_close():
    model = tiny_model()
    jobs = LoraEngine(model, dtype="bfloat16").generate(*mixed_jobs(adapters(model), 2))
    assert_as_peft(model, jobs, tolerance=0.15)


@pytest.mark.long
def test_a_pooling_model_takes_an_adapter_of_its_bare_decoder(tmp_path):
    model, prompts = tiny_model(), [random_ids(7), random_ids(8)]
    folder = save_adapter(AutoModel.from_pretrained(model), tmp_path)
    engine = LoraEngine(model, runner="pooling", convert="embed")
    adapter = adapter_of(engine.config, folder)
    engine.load(adapter)
    step = Step(chunk_slots=[0, 1], chunk_lengths=[7, 8], token_bucket=16)
    step.lora_activations.add(digest=adapter.digest, lora_slot=1)
    for slot, ids in enumerate(prompts):
        fields = {"tokens": ids, "prompt_length": len(ids), "pages": [1 + slot]}
        step.admissions.add(slot=slot, lora_slot=slot, **fields)
    base = AutoModel.from_pretrained(model)
    modules = [base, PeftModel.from_pretrained(copy.deepcopy(base), folder)]
    for module, ids, found in zip(modules, prompts, engine.run(step).pooled, strict=True):
        expected = module(input_ids=torch.tensor([ids])).last_hidden_state[0, -1].tolist()
        assert np.frombuffer(found, "<f4") == pytest.approx(expected, abs=1e-4)


@pytest.mark.long
@pytest.mark.parametrize("build", [tiny_llava, tiny_idefics3, tiny_gemma3])
def test_the_text_layers_of_a_multimodal_model(tmp_path, build):
    model = build()
    alphas = {"language_model.layers.0.self_attn.v_proj": 30}
    config = {"target_modules": "all-linear", "alpha_pattern": alphas}
    folder = save_adapter(copy.deepcopy(reference_model(model)), tmp_path, **config)
    module = PeftModel.from_pretrained(copy.deepcopy(reference_model(model)), folder)

    def logprobs(model, adapter, ids):
        return module(input_ids=torch.tensor([ids])).logits[0].detach().log_softmax(-1)

    engine = LoraEngine(model, language_model_only=True)
    job = LoraJob(random_ids(9, vocab_size=200), adapter=folder)
    assert_as_peft(model, engine.generate(job), logprobs)


def int8_logprobs(model, adapter, ids):
    module = copy.deepcopy(reference(model))
    with torch.no_grad():
        for layer in (each for each in module.modules() if isinstance(each, torch.nn.Linear)):
            step = layer.weight.abs().amax(1, keepdim=True) / 127
            layer.weight.copy_((layer.weight / step).round() * step)
        module = PeftModel.from_pretrained(module, adapter) if adapter else module
        return module(torch.tensor([ids])).logits[0].log_softmax(-1)


def test_adapters_keep_their_precision_on_int8_weights():
    model = tiny_model()
    jobs = [LoraJob(random_ids(8, i), adapter=each) for i, each in enumerate(adapters(model)[:2])]
    LoraEngine(model, quantization="int8").generate(*jobs, poison=True)
    assert_as_peft(model, jobs, int8_logprobs)


@pytest.mark.parametrize("stages", [1, pytest.param(2, marks=pytest.mark.long)])
def test_through_eviction_preemption_prefix_hits_and_failover(stages):
    model = tiny_model()
    folders = [*adapters(model), tiny_adapter(model, 4)]
    sizes = {"max_cpu_loras": 3, "max_model_len": 64, "num_gpu_blocks_override": 4}
    replica = ScheduledEngines(model, stages, max_loras=2, **sizes)

    jobs = replica.submit(*mixed_jobs([*folders, *folders[:2]], max_tokens=20))
    replica.run_until(lambda: len(jobs[2].output) > 2)
    replica.rebuild()
    replica.finish()
    assert_as_peft(model, jobs)
    assert any(job.finish.failovers for job in jobs) and any(job.finish.preemptions for job in jobs)
    assert any(step.dropped_loras for step in replica.steps)
    assert all(len(engine.runner.adapters) <= 3 for engine in replica.stages)

    hits = []
    for folder in (folders[0], folders[1], None, folders[0]):
        (job,) = replica.generate(LoraJob(random_ids(18, 7), 2, adapter=folder))
        assert_as_peft(model, [job])
        hits.append(job.finish.cached_tokens)
    assert hits == [0, 0, 0, 16]
