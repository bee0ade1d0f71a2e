"""Which adapters are taken, where they may be, and what the others are told."""

import copy
import dataclasses
import json
import shutil
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from podserve.protos.errors import StartError, TransientStartError
from podserve.worker.lora import peft_config
from podserve.worker.lora.adapter import read_adapter
from tests.support.adapters import save_adapter, tiny_adapter
from tests.support.engine import engine_config_for
from tests.support.models import tiny_model
from tests.support.store import serve_store
from tests.support.vision_models import reference_model, tiny_llava

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.1.self_attn.q_proj"

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def read(location, model=None, **settings):
    spec = engine_config_for(model or tiny_model(), **settings).spec
    return read_adapter("ours", str(location), spec, 8, None)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_adapter(tiny_model()), tmp_path / "adapter")


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | changes))


def edit_tensors(folder, edit):
    tensors = load_file(folder / WEIGHTS)
    edit(tensors)
    save_file(tensors, folder / WEIGHTS)


def test_each_field_of_peft_s_config_is_obeyed_refused_or_known_to_change_nothing():
    known = {*peft_config.PeftConfig.model_fields, *peft_config._UNSUPPORTED, *peft_config._IGNORED}
    assert known == {field.name for field in dataclasses.fields(LoraConfig)}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"r": 9}, "has the rank 9, which is more than --max-lora-rank 8"),
        ({"rank_pattern": {"v_proj": 16}}, "v_proj has the rank 16"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"bias": "all"}, "trained biases"),
        ({"trainable_token_indices": [0]}, "trainable tokens"),
        ({"alora_invocation_tokens": [5], "task_type": "CAUSAL_LM"}, "aLoRA"),
        ({"init_lora_weights": "pissa"}, "'pissa' changes the base model's weights"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "a changed embedding"),
        ({"target_modules": ["q_proj", "lm_head"]}, "a changed output head"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_what_peft_saves_and_podserve_cannot_serve_is_named(config, message):
    with pytest.raises(StartError, match=f"adapter 'ours'.*{message}"):
        read(tiny_adapter(tiny_model(), **config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type is 'IA3'"),
        ({"target_parameters": ["mlp.experts.down_proj"]}, "LoRA on experts"),
        ({"use_next_year": True}, "use_next_year=True, which podserve does not know"),
        ({"r": 2}, r"has the shape \[4, 96\], but .* the rank 2"),
        ({"r": 0}, "r in adapter_config.json has 0"),
        ({"lora_alpha": "much"}, "lora_alpha in adapter_config.json has 'much'"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern .* regular expression"),
        ({"target_modules": "("}, "target_modules .* regular expression"),
        ({"layers_to_transform": 0}, "layers.1.*does not target"),
        ({"exclude_modules": ["up_proj"]}, "up_proj, which adapter_config.json does not target"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_config_that_does_not_fit_is_named(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(StartError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda t: t.clear(), "no LoRA weights"),
        (lambda t: t.pop(f"{QUERY}.lora_B.weight"), f"lacks {QUERY}.lora_B.weight"),
        (lambda t: t[f"{QUERY}.lora_B.weight"][0].fill_(torch.inf), "NaN or infinite"),
        (lambda t: t.update({k: v.int() for k, v in t.items()}), "stored as I32"),
        (lambda t: t.update({f"{QUERY}.base_layer.bias": torch.ones(64)}), "trained biases"),
    ],
    ids=["empty", "half", "infinite", "integers", "bias"],
)
def test_tensors_that_do_not_fit_are_named(folder, edit, message):
    edit_tensors(folder, edit)
    with pytest.raises(StartError, match=message):
        read(folder)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"intermediate_size": 80}, r"down_proj.lora_A.weight has the shape \[4, 96\]"),
        ({"num_hidden_layers": 1}, "layers.1.* llama model of 1 layers"),
        ({"num_hidden_layers": 3}, "no weights for model.layers.2"),
    ],
)
def test_an_adapter_of_another_model_is_refused(folder, other, message):
    with pytest.raises(StartError, match=f"{message}.*trained on this model"):
        read(folder, hf_overrides=other)


def test_files_that_are_cut_pickled_or_missing(folder):
    (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1])
    with pytest.raises(StartError, match="is truncated"):
        read(folder)
    (folder / WEIGHTS).rename(folder / "adapter_model.bin")
    with pytest.raises(StartError, match=f"has no {WEIGHTS}"):
        read(folder)
    with pytest.raises(StartError, match=f"no {CONFIG} in"):
        read(tiny_model())


def test_an_encoder_s_lora_is_refused_unless_the_server_takes_no_images(tmp_path):
    model = tiny_llava()
    save_adapter(copy.deepcopy(reference_model(model)), tmp_path, target_modules=["q_proj"])
    with pytest.raises(StartError, match="LoRA on an image encoder"):
        read(tmp_path, model, max_num_batched_tokens=None)
    assert read(tmp_path, model, language_model_only=True).digest


def test_the_digest_follows_what_changes_the_result(folder):
    original = read(tiny_adapter(tiny_model())).digest
    edit_config(folder, lora_dropout=0.5, lora_alpha=8.0)
    assert read(folder).digest == original
    edit_config(folder, use_rslora=True)
    rescaled = read(folder).digest
    edit_tensors(folder, lambda tensors: tensors[f"{QUERY}.lora_A.weight"][1, 7].add_(1e-3))
    assert len({original, rescaled, read(folder).digest}) == 3


def test_a_store_and_the_hub_give_the_adapter_of_the_folder(folder, empty_hub):
    digest = read(folder).digest
    empty_hub.push("team/ours", {name: (folder / name).read_bytes() for name in (CONFIG, WEIGHTS)})
    assert read("team/ours").digest == digest
    with serve_store(folder) as store:
        assert read(store.url).digest == digest
        store.failures = 100
        with pytest.raises(TransientStartError, match="adapter 'ours'"):
            read(store.url)


def test_checking_adapters_and_weights_imports_no_torch():
    modules = "podserve.worker.lora.adapter, podserve.worker.weights.validation"
    code = f"import sys, {modules}; assert not {{'torch', 'jax'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
