"""A worker loads the weights that transformers would, as they were when the server started."""

import json
import os
import shutil
from dataclasses import replace

import fsspec
import pytest
import torch
from safetensors.torch import load_file, save_file

from podserve.protos.errors import StartError, TransientStartError
from podserve.worker.weights import weight_files
from tests.support.engine import engine_config_for
from tests.support.models import logits, tiny_model
from tests.support.plain_forward import loaded_logits, loading
from tests.support.store import point_gs_at, serve_store

WEIGHTS, EMBEDDING, HEAD = "model.safetensors", "model.embed_tokens.weight", "lm_head.weight"
PROMPT = list(range(20, 40))
CHANGED = r"files changed after the server started: .*model.*\.safetensors"


def assert_like_transformers(engine_config, folder):
    torch.testing.assert_close(
        loaded_logits(engine_config, PROMPT), logits(folder, PROMPT), atol=2e-4, rtol=0
    )


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(change(tensors), path, metadata={"format": "pt"})


def with_one_value_changed(tensors):
    tensors[EMBEDDING][100, 7] += 1
    return tensors


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model")


@pytest.fixture
def tied(tmp_path):
    return shutil.copytree(tiny_model(tie_word_embeddings=True), tmp_path / "model")


@pytest.fixture
def sharded(tmp_path):
    return shutil.copytree(tiny_model(max_shard_size="150KB"), tmp_path / "model")


@pytest.fixture(params=["folder", "hub"])
def publish(request, empty_hub):
    def publish(folder):
        empty_hub.push("acme/m", {path.name: path.read_bytes() for path in folder.iterdir()})
        return engine_config_for("acme/m" if request.param == "hub" else folder)

    return publish


@pytest.mark.parametrize(
    ("change", "is_tied"),
    [
        pytest.param(lambda t: t | {HEAD: t[EMBEDDING].flip(0)}, False, id="other head"),
        pytest.param(lambda t: t | {HEAD: t[EMBEDDING].clone()}, True, id="same head"),
        pytest.param(lambda t: {HEAD: t.pop(EMBEDDING), **t}, True, id="head alone"),
        pytest.param(lambda t: {f"model.{n}": t[n] for n in t}, True, id="prefix twice"),
    ],
)
def test_a_tied_model_s_head_is_that_of_transformers(tied, publish, change, is_tied):
    rewrite(tied / WEIGHTS, change)
    engine_config = publish(tied)
    assert engine_config.spec.decoder.tied_embeddings == is_tied
    assert_like_transformers(engine_config, tied)


def test_a_head_in_a_shard_counts_too(sharded, publish):
    edit_json(sharded / "config.json", tie_word_embeddings=True)
    assert_like_transformers(publish(sharded), sharded)


def test_building_the_engine_config_downloads_no_weights_from_the_hub(tied, empty_hub):
    empty_hub.push("acme/m", {path.name: path.read_bytes() for path in tied.iterdir()})
    assert not (engine_config_for("acme/m").files.small_files() / WEIGHTS).exists()


def test_a_base_model_s_tensors_need_no_prefix(tied):
    rewrite(tied / WEIGHTS, lambda t: {name.removeprefix("model."): t[name] for name in t})
    edit_json(tied / "config.json", architectures=["LlamaModel"])
    assert_like_transformers(engine_config_for(tied), tied)


def test_one_file_counts_before_older_shards(sharded, publish):
    shutil.copy(tiny_model() / WEIGHTS, sharded)
    rewrite(sharded / WEIGHTS, lambda t: t | {HEAD: -t[HEAD]})
    assert_like_transformers(publish(sharded), sharded)


def test_config_json_may_name_the_weights(folder, publish):
    shutil.copy(folder / WEIGHTS, folder / "tuned.safetensors")
    rewrite(folder / "tuned.safetensors", lambda t: t | {HEAD: -t[HEAD]})
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")
    assert_like_transformers(publish(folder), folder)


def test_a_shard_s_header_counts_over_the_index(sharded):
    index = sharded / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    edit_json(
        index, weight_map=weight_map | {HEAD: weight_map[EMBEDDING], EMBEDDING: weight_map[HEAD]}
    )
    assert_like_transformers(engine_config_for(sharded), sharded)


def test_the_original_context_of_rope_may_stand_beside_its_scaling(folder):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    edit_json(folder / "config.json", rope_parameters=rope, original_max_position_embeddings=32)
    assert_like_transformers(engine_config_for(folder), folder)


@pytest.fixture(params=["folder", "gs", "http", "http, no conditions", "http, no etags"])
def location(request, folder, monkeypatch):
    with serve_store(folder) as store:
        store.obeys_conditions = "conditions" not in request.param
        store.has_etags = "etags" not in request.param
        point_gs_at(monkeypatch, store)
        yield {"folder": folder, "gs": "gs://bucket/model"}.get(request.param, store.url)


def test_a_rebuilt_worker_refuses_other_weights_and_takes_the_same_ones_again(folder, location):
    engine_config = engine_config_for(location)
    rewrite(folder / WEIGHTS, with_one_value_changed)
    with pytest.raises(StartError, match=CHANGED) as raised:
        next(loading(engine_config))
    assert not isinstance(raised.value, TransientStartError)
    assert engine_config_for(location).hello("") != engine_config.hello("")

    # As on a host with a copy of its own, which has another inode and time.
    (folder / WEIGHTS).unlink()
    with pytest.raises(StartError, match=CHANGED):
        next(loading(engine_config))
    shutil.copyfile(tiny_model() / WEIGHTS, folder / WEIGHTS)
    assert_like_transformers(engine_config, tiny_model())
    assert engine_config_for(location).hello("") == engine_config.hello("")


@pytest.mark.parametrize("change", [with_one_value_changed, lambda t: {HEAD: t[HEAD]}])
def test_a_file_that_is_overwritten_during_a_load_ends_it(folder, location, change):
    weights = loading(engine_config_for(location))
    next(weights)
    rewrite(folder / WEIGHTS, change)
    with pytest.raises(StartError, match=CHANGED):
        list(weights)


def test_weights_in_memory_are_pinned_too(folder):
    memory = fsspec.filesystem("memory")
    memory.put(f"{folder}/", "/pinned", recursive=True)
    engine_config = engine_config_for("memory://pinned")
    assert_like_transformers(engine_config, tiny_model())
    rewrite(folder / WEIGHTS, with_one_value_changed)
    memory.put(str(folder / WEIGHTS), f"/pinned/{WEIGHTS}")
    with pytest.raises(StartError, match=CHANGED):
        next(loading(engine_config))


def test_large_weights_are_told_by_samples_and_on_one_host_by_their_time(folder, monkeypatch):
    monkeypatch.setattr(weight_files, "_WHOLE_DIGEST_BYTES", 1000)
    engine_config = engine_config_for(folder)
    assert_like_transformers(engine_config, tiny_model())
    rewrite(folder / WEIGHTS, with_one_value_changed)
    with pytest.raises(StartError, match=CHANGED):
        next(loading(engine_config))

    monkeypatch.setattr("socket.gethostname", lambda: "another-host")
    shutil.copyfile(tiny_model() / WEIGHTS, folder / WEIGHTS)
    os.utime(folder / WEIGHTS, (1, 1))
    assert_like_transformers(engine_config, tiny_model())
    assert engine_config_for(folder).hello("") == engine_config.hello("")
    rewrite(folder / WEIGHTS, lambda t: t | {"model.norm.weight": -t["model.norm.weight"]})
    with pytest.raises(StartError, match=CHANGED):
        next(loading(engine_config))


def test_files_that_appear_after_the_start_are_not_read(sharded):
    engine_config = engine_config_for(sharded)
    shutil.copy(tiny_model(tie_word_embeddings=True) / WEIGHTS, sharded)
    (sharded / "special_tokens_map.json").write_text('{"eos_token": "a"}')
    assert_like_transformers(engine_config, tiny_model())
    assert not (engine_config.tokenizer_files.small_files() / "special_tokens_map.json").exists()


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja"])
def test_a_restarted_ingress_refuses_another_tokenizer_or_template(folder, name):
    engine_config = engine_config_for(folder)
    (folder / name).write_text((folder / name).read_text().replace("im_start", "im_begin"))
    with pytest.raises(StartError, match=f"files changed .*{name}"):
        engine_config.tokenizer_files.small_files()


def test_a_host_without_the_folder_says_so(folder):
    engine_config = engine_config_for(folder)
    elsewhere = replace(engine_config.files, location=f"{folder}-missing")
    with pytest.raises(StartError, match="Every host needs a copy"):
        next(loading(replace(engine_config, files=elsewhere)))
