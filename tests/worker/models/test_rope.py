"""Each type of RoPE against transformers' model, and --hf-overrides in each spelling."""

import json

import pytest
import torch

from podserve.protos.errors import StartError
from podserve.worker.models.overrides import with_overrides
from podserve.worker.models.registry import read_spec
from tests.support.engine import engine_config_for, random_ids
from tests.support.fp8 import edited_copy
from tests.support.models import logits, tiny_model
from tests.support.plain_forward import loaded_logits

ORIGINAL = {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "factor": 4.0} | ORIGINAL
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.1] * 16, "long_factor": [*range(2, 18)]}
LONG_ROPE |= ORIGINAL


def assert_as_transformers(rope, length, **settings):
    overrides = {"rope_parameters": rope | {"rope_theta": 300.0}}
    config = engine_config_for(tiny_model("qwen3_moe"), hf_overrides=overrides, **settings)
    expected = logits(edited_copy(tiny_model("qwen3_moe"), **overrides), random_ids(length))
    torch.testing.assert_close(
        loaded_logits(config, random_ids(length)), expected, atol=5e-4, rtol=0
    )
    return config


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "default"},
        {"rope_type": "linear", "factor": 3.0},
        {"rope_type": "dynamic", "factor": 2.0},
        YARN,
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.0, "beta_fast": 8, "truncate": False},
        LONG_ROPE,
        {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1, "high_freq_factor": 4}
        | ORIGINAL,
        {"rope_type": "proportional", "partial_rotary_factor": 0.5},
    ],
    ids=lambda rope: rope["rope_type"],
)
def test_each_type_equals_transformers(rope):
    assert_as_transformers(rope, 150, dtype="float32")


def test_long_rope_keeps_to_its_short_factors_unless_a_longer_context_is_asked_for():
    config = assert_as_transformers(LONG_ROPE, 60, dtype="float32", max_model_len=None)
    assert config.shapes.max_model_len == 64
    assert any("--max-model-len above 64" in notice for notice in config.notices)


def test_yarn_extends_the_context_by_its_factor():
    overrides = {"rope_scaling": YARN | {"original_max_position_embeddings": 512}}
    config = engine_config_for(tiny_model(), hf_overrides=overrides, max_model_len=2048)
    assert config.shapes.max_model_len == 2048
    with pytest.raises(StartError, match="Use 2048 or less"):
        engine_config_for(tiny_model(), hf_overrides=overrides, max_model_len=2049)


@pytest.mark.parametrize(
    "file",
    [
        {"rope_theta": 7e5, "rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_theta": 7e5, "rope_type": "linear", "factor": 2.0}},
    ],
    ids=["old", "new"],
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"rope_scaling": YARN}, (7e5, "yarn")),
        ({"rope_parameters": YARN}, (7e5, "yarn")),
        ({"rope_parameters": YARN | {"rope_theta": 9.0}}, (9, "yarn")),
        ({"rope_theta": 9.0}, (9, "linear")),
        ({"rope_scaling": None}, (7e5, None)),
    ],
)
def test_an_override_of_rope_counts_however_it_and_the_file_are_spelled(file, overrides, expected):
    text = {"model_type": "qwen3"} | file
    nested = with_overrides(
        {"model_type": "llava", "text_config": text}, {"text_config": overrides}
    )
    for config in (with_overrides(text, overrides), nested | {"image_token_index": 1}):
        (rope,) = read_spec(config).decoder.ropes
        kind = rope.scaling and json.loads(rope.scaling.parameters)["rope_type"]
        assert (rope.theta, kind) == expected


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "yarn"},
        {"rope_type": "linear", "factor": 0},
        LONG_ROPE | {"long_factor": [1.0] * 3, "short_factor": [1.0] * 8},
    ],
)
def test_parameters_that_give_no_frequencies_are_refused(rope):
    with pytest.raises(StartError, match=r"config\.json is not valid: .*rope_parameters"):
        loaded_logits(engine_config_for(tiny_model(), hf_overrides={"rope_scaling": rope}), [1])
