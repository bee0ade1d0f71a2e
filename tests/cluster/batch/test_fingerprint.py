"""What the digests in a row's id notice."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from podserve.cluster.batch.outputs.fingerprint import Fingerprint
from podserve.cluster.batch.outputs.model_digest import model_digest_v1, weights_digest
from podserve.cluster.config.engine import build_engine_config, read_model
from podserve.cluster.config.parsing import parse_settings
from podserve.worker.files.model_files import ModelFiles
from tests.support.models import tiny_model
from tests.support.store import serve_store
from tests.support.vision_models import tiny_idefics3

VERSION_1 = Path(__file__).with_name("version_1")


def test_the_digest_that_outputs_store_never_changes():
    digest = weights_digest(ModelFiles.locate(str(VERSION_1 / "model")))
    assert digest == "b298e188582c913324b380413615e222c5b9d8d5943e3505e20e252d50bf13eb"


def test_any_one_tensor_that_is_zeroed_is_noticed(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    files, tensors = ModelFiles.locate(str(folder)), load_file(folder / "model.safetensors")
    digests = {weights_digest(files)}
    for name, tensor in tensors.items():
        save_file(tensors | {name: np.zeros_like(tensor)}, folder / "model.safetensors")
        digests.add(weights_digest(files))
    assert len(digests) == len(tensors) + 1 > 20


def test_the_weights_that_config_json_names_are_the_ones_that_count(tmp_path):
    config = json.loads((tiny_model() / "config.json").read_text())
    config["transformers_weights"] = "tuned.safetensors"
    (tmp_path / "config.json").write_text(json.dumps(config))
    digests = []
    for usual, tuned in ((1, 1), (2, 1), (2, 2)):
        save_file({"a": np.full(4, usual)}, tmp_path / "model.safetensors")
        save_file({"a": np.full(4, tuned)}, tmp_path / "tuned.safetensors")
        files, _, _ = read_model(parse_settings({"model": str(tmp_path)}))
        digests.append(weights_digest(files))
    assert digests[0] == digests[1] != digests[2]


def test_large_weights_in_a_store_are_only_sampled(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tensors = {name: np.arange(2**20, dtype=np.float32) for name in "ab"}
    save_file(tensors, tmp_path / "model.safetensors")
    with serve_store(tmp_path) as store:
        remote = weights_digest(ModelFiles.locate(store.url))
    assert remote == weights_digest(ModelFiles.locate(str(tmp_path)))
    assert sum(store.sent) < 2**16


def test_other_processor_arguments_are_noticed():
    def fingerprint(**flags):
        return Fingerprint.of(
            build_engine_config(parse_settings({"model": str(tiny_idefics3())}, flags))
        )

    stored = "".join(letter + digest for letter, digest in fingerprint().digests.items())
    other = fingerprint(mm_processor_kwargs={"do_image_splitting": False})
    assert "the image processor (--mm-processor-kwargs)" in other.differences(stored)
    other = fingerprint(default_chat_template_kwargs={"enable_thinking": False})
    assert "--default-chat-template-kwargs" in " ".join(other.differences(stored))
    assert not fingerprint().differences(stored)


def test_version_1_knows_a_model_by_its_weights_and_not_by_where_its_folder_is(tmp_path):
    def digest(folder, quantization=None):
        return model_digest_v1(ModelFiles.locate(str(folder)), quantization)

    moved = shutil.copytree(VERSION_1 / "model", tmp_path / "model")
    original = digest(VERSION_1 / "model")
    assert digest(moved) == original != digest(moved, "int8")
    (moved / "model.safetensors").write_bytes((moved / "model.safetensors").read_bytes()[::-1])
    assert digest(moved) != original


def test_version_1_took_a_hub_url_for_a_folder_of_that_name(empty_hub):
    folder = tiny_model()
    empty_hub.push(
        f"acme/{folder.name}", {path.name: path.read_bytes() for path in folder.iterdir()}
    )
    url = f"hf://acme/{folder.name}"
    as_folder = model_digest_v1(ModelFiles.locate(str(folder)), None)
    assert model_digest_v1(ModelFiles.locate(url), None, url) == as_folder
