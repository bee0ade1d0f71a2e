"""Whether a model generates, embeds or scores, and what is refused."""

import codecs
import json
import shutil

import pytest

from podserve.cluster.config.engine import build_engine_config, read_model
from podserve.cluster.config.parsing import parse_settings
from podserve.protos.errors import StartError
from podserve.worker.files.model_files import ModelFiles
from podserve.worker.models.pooling.spec import PoolingSpec
from podserve.worker.models.stages import stage_weights
from tests.support.models import tiny_model
from tests.support.pooling_models import (
    ORIGINAL_RERANKER,
    edit_json,
    qwen3_classifier,
    qwen3_embedding,
    write_json,
)

POOLING = "1_Pooling/config.json"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(qwen3_embedding(), tmp_path / "model")


def spec_of(model, **settings):
    return read_model(parse_settings({"model": str(model), **settings}))[2]


def config_of(model, **settings):
    return build_engine_config(parse_settings({"model": str(model), **settings}))


def test_the_models_files_decide_unless_a_flag_does():
    assert spec_of(tiny_model()).pooling is None
    assert spec_of(qwen3_embedding()).pooling == PoolingSpec("embed", "last")
    assert spec_of(qwen3_embedding(), runner="generate").pooling is None
    assert spec_of(qwen3_classifier()).pooling == PoolingSpec("classify")
    assert spec_of(qwen3_classifier(), convert="embed").pooling == PoolingSpec("embed")
    assert spec_of(tiny_model(), runner="pooling").pooling == PoolingSpec("embed", "last")


def test_a_reranker_keeps_two_rows_of_the_head_unquantized():
    config = config_of(tiny_model("qwen3"), hf_overrides=ORIGINAL_RERANKER, quantization="int8")
    weights = stage_weights(config.spec, range(1, 2))
    values, scales = config.worker_config(0).weight_format.stored_as(weights["score"])
    assert (values.shape, values.dtype, scales) == ((2, 64), "float32", None)
    assert "head.weight" not in weights


@pytest.mark.parametrize(
    ("written", "pooling_type"),
    [
        ({"pooling_mode": "lasttoken", "pooling_mode_mean_tokens": True}, "last"),
        ({"pooling_mode": ["mean"]}, "mean"),
        ({"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": False}, "mean"),
        ({}, "mean"),
    ],
)
def test_each_form_of_the_pooling_config(folder, written, pooling_type):
    (folder / POOLING).write_bytes(codecs.BOM_UTF8 + json.dumps(written).encode() + b"\r\n")
    assert spec_of(folder).pooling.pooling_type == pooling_type


def test_the_trained_length_is_the_default_context(folder):
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 100})
    assert config_of(folder).shapes.max_model_len == 100
    assert config_of(folder, max_model_len=300).shapes.max_model_len == 300


def test_another_pooling_is_another_deployment(folder):
    before = config_of(folder)
    write_json(folder / POOLING, {"pooling_mode": "mean"})
    assert config_of(folder).hello("").settings_digest != before.hello("").settings_digest


def test_defaults_for_generation_are_not_read(folder):
    write_json(folder / "generation_config.json", {"num_beams": 4})
    assert config_of(folder).generation_config == {}


def test_a_classifier_follows_its_sentence_transformers_files(tmp_path):
    folder = shutil.copytree(qwen3_classifier(), tmp_path / "classifier")
    write_json(folder / "modules.json", [module("Transformer")])
    identity = {"activation_fn": "torch.nn.modules.linear.Identity"}
    write_json(folder / "config_sentence_transformers.json", identity)
    write_json(folder / "sentence_bert_config.json", {"modality_config": {"message": {}}})
    assert spec_of(folder).pooling == PoolingSpec("classify", "last", False, message_format="flat")


def module(name, path=""):
    return {"type": f"sentence_transformers.models.{name}", "path": path}


START = [module("Transformer"), module("Pooling", "1_Pooling")]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("modules.json", [*START, module("Dense", "2_Dense")], "module Dense"),
        ("modules.json", [{"type": "custom_st.Transformer"}, START[1]], "custom_st.Transformer"),
        ("modules.json", [START[0], module("Pooling", "gone")], "lacks gone/config.json"),
        ("modules.json", [START[0], module("Pooling", "../x")], "outside its folder"),
        ("modules.json", {"type": "Pooling"}, "modules.json of .* is not valid"),
        (POOLING, {"pooling_mode_cls_token": True}, "pooling mode cls"),
        (POOLING, {"pooling_mode": ["mean", "max"]}, "pooling mode mean with max"),
        (POOLING, {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        ("sentence_bert_config.json", {"do_lower_case": True}, "do_lower_case"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
    ],
)
def test_what_sentence_transformers_would_compute_otherwise_is_refused(
    folder, name, content, words
):
    write_json(folder / name, content)
    with pytest.raises(StartError, match=words):
        spec_of(folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "bert"}, "bidirectional attention, which the model type 'bert'"),
        ({"is_causal": False}, "bidirectional attention, which is_causal=False"),
        ({"use_bidirectional_attention": True}, "bidirectional attention"),
        ({"architectures": ["Qwen3BidirectionalModel"]}, "Qwen3BidirectionalModel"),
        ({"auto_map": {"AutoModel": "modeling.Model"}}, "auto_map"),
    ],
)
def test_bidirectional_attention_is_refused_by_name(folder, changes, words):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(StartError, match=words):
        spec_of(folder)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"runner": "generate", "convert": "embed"}, "needs --runner pooling"),
        ({"runner": "pooling", "convert": "none"}, "--convert embed"),
        ({"convert": "classify"}, "needs a score head"),
        ({"hf_overrides": {"architectures": ["Qwen3ForSequenceClassification"]}}, "2 labels"),
        ({"hf_overrides": ORIGINAL_RERANKER | {"classifier_from_token": ["no"]}}, "list of 2"),
        ({"hf_overrides": ORIGINAL_RERANKER | {"classifier_from_token": ["no", "oui"]}}, "'oui'"),
        ({"hf_overrides": ORIGINAL_RERANKER | {"is_original_qwen3_reranker": False}}, "a method"),
    ],
)
def test_flags_that_make_no_pooling_model_are_refused(settings, words):
    with pytest.raises(StartError, match=words):
        spec_of(tiny_model("qwen3"), **settings)


def test_a_cached_model_is_read_without_the_hub_though_modules_json_was_never_asked_for(empty_hub):
    empty_hub.push("acme/tiny", {"config.json": (tiny_model() / "config.json").read_bytes()})
    ModelFiles.locate("acme/tiny").read_json("config.json")
    empty_hub.is_down = True
    assert spec_of("acme/tiny").pooling is None
    with pytest.raises(StartError, match=r"Cannot fetch modules\.json"):
        spec_of("acme/tiny", runner="pooling")
