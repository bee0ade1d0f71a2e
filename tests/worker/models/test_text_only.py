"""The language model of a multimodal checkpoint, as transformers saves one."""

import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.support.engine import engine_config_for
from tests.support.models import GEMMA4_EXPERTS, reference, tiny_model
from tests.support.plain_forward import loading

QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_TOWER |= {"out_hidden_size": 64, "num_position_embeddings": 4, "patch_size": 2}


@pytest.mark.parametrize(
    ("family", "config", "tower"),
    [
        ("gemma4", GEMMA4_EXPERTS, None),
        ("qwen3_5", {}, QWEN_TOWER),
        ("qwen3_5_moe", {}, QWEN_TOWER),
    ],
)
def test_it_loads_the_same_layers_and_weights_as_a_text_checkpoint(tmp_path, family, config, tower):
    text = tiny_model(f"{family}_text", **config)
    source = reference(text)
    whole = AutoModelForImageTextToText.from_config(
        AutoConfig.for_model(family, text_config=source.config.to_dict(), vision_config=tower)
    )
    whole.model.language_model.load_state_dict(source.model.state_dict())
    whole.lm_head.load_state_dict(source.lm_head.state_dict())
    shutil.copytree(text, tmp_path, ignore=shutil.ignore_patterns("model*"), dirs_exist_ok=True)
    whole.save_pretrained(tmp_path)

    found, expected = engine_config_for(tmp_path, language_model_only=True), engine_config_for(text)
    assert found.spec.decoder.layers == expected.spec.decoder.layers
    torch.testing.assert_close(dict(loading(found)), dict(loading(expected)), rtol=0, atol=0)
    assert not found.notices
    assert "takes text alone" in engine_config_for(tmp_path).notices[0]
