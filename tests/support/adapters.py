"""Random LoRA adapters that PEFT itself saves, and PEFT as their reference."""

import atexit
import copy
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

from tests.support.models import reference

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def tiny_adapter(model, seed=0, **config) -> Path:
    """A folder with an adapter of `model`. `config` is for LoraConfig. Do not edit it."""
    return _tiny_adapter(model, seed, json.dumps(config))


@cache
def _tiny_adapter(model, seed, config):
    folder = Path(tempfile.mkdtemp(prefix="podserve-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return save_adapter(copy.deepcopy(reference(model)), folder, seed, **json.loads(config))


def save_adapter(module, folder, seed=0, strength=0.3, **config) -> Path:
    """Adds a random adapter to a model of transformers, and saves it."""
    import torch
    from peft import LoraConfig, get_peft_model

    defaults = {"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS}
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        adapted = get_peft_model(module, LoraConfig(**defaults | config))
        # PEFT starts lora_B at 0, which changes nothing.
        for name, parameter in adapted.named_parameters():
            if ".lora_B." in name:
                parameter.normal_(0, strength * parameter.shape[-1] ** -0.5)
    adapted.save_pretrained(folder)
    return Path(folder)


@cache
def peft_reference(model, adapter):
    """The model with the adapter as PEFT runs it, in float32."""
    from peft import PeftModel

    return PeftModel.from_pretrained(copy.deepcopy(reference(model)), adapter).eval()


def adapted_logprobs(model, adapter, ids):
    """[len(ids), vocabulary]. An adapter of None is the base model."""
    import torch

    module = peft_reference(model, adapter) if adapter else reference(model)
    with torch.no_grad():
        return module(torch.tensor([list(ids)])).logits[0].log_softmax(-1)
