"""`podserve compile` saves programs under the keys that the server's workers ask for."""

import os
import shutil
from importlib import metadata
from types import SimpleNamespace
from unittest import mock

import jax
import pytest
from safetensors.torch import load_file, save_file

from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parallel import make_parallel_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.plan.compiler import compiler_environment
from podserve.cluster.plan.precompile import possible_deployments
from podserve.cluster.plan.sizing import stage_configs
from podserve.worker.backend.compilation import key
from podserve.worker.backend.tpu import devices
from podserve.worker.weights.safetensors_file import SafetensorsFile
from tests.support.models import tiny_model


@pytest.fixture(autouse=True)
def libtpu_version(monkeypatch):
    def version(name):
        return "1" if name == "libtpu" else metadata.version(name)

    monkeypatch.setattr(key, "metadata", SimpleNamespace(version=version))


def digest(config):
    """A stage's keys differ only by their graphs, which follow from the same config."""
    return key.stage_digest(config, SimpleNamespace(devices=SimpleNamespace(flat=[])))


def digests_ahead(settings):
    values = mock.patch.object(SafetensorsFile, "stream", side_effect=AssertionError("weights"))
    with values:
        deployments = possible_deployments(settings, make_parallel_config(settings))
    with mock.patch.dict(os.environ, compiler_environment("tpu")):
        return {digest(config) for each in deployments for config in stage_configs(each)}


def digest_in_worker(config):
    """In the environment that opening its chips leaves."""
    chips = [SimpleNamespace(device_kind=config.tpu.device_kind)] * config.tensor_parallel_size
    local = chips[: len(chips) // config.hosts_per_stage]
    client = mock.Mock(jax, devices=lambda _: chips, local_devices=lambda backend: local)
    with (
        mock.patch.dict(os.environ),
        mock.patch.multiple(
            devices,
            jax=client,
            importlib=mock.Mock(),
            local_chips=lambda: mock.Mock(total=lambda: 4),
        ),
    ):
        os.environ.pop("JAX_PLATFORMS", None)
        devices.open_tpu(config, None)
        return digest(config)


def digests_in_workers(settings):
    engine_config = build_engine_config(settings)
    ranks = range(engine_config.parallel_config.workers_per_replica)
    return {digest_in_worker(engine_config.worker_config(rank)) for rank in ranks}


@pytest.mark.parametrize(
    ("flags", "stages"),
    [
        ({"tpu": "v6e-16", "quantization": "int8"}, 1),
        ({"tpu": "v5e-16", "pipeline_parallel_size": 3}, 3),
        ({"tpu": "tpu7x-8", "tensor_parallel_size": 2, "enforce_eager": True}, 1),
    ],
)
@pytest.mark.parametrize("libtpu_flags", ["", "--xla_tpu_scoped_vmem_limit_kib=65536"])
def test_the_keys_are_those_of_a_tpu_s_workers(flags, stages, libtpu_flags, monkeypatch):
    monkeypatch.setenv("LIBTPU_INIT_ARGS", libtpu_flags)
    model = tiny_model(num_attention_heads=16, num_hidden_layers=3)
    settings = parse_settings({"model": str(model)}, flags)
    ahead = digests_ahead(settings)
    assert len(ahead) == stages
    assert ahead == digests_in_workers(settings)


@pytest.mark.parametrize("head", ["absent", "equal", "different"])
def test_the_keys_cover_whatever_the_server_makes_of_a_tied_head(head, tmp_path):
    model = shutil.copytree(tiny_model(tie_word_embeddings=True), tmp_path / "model")
    tensors = load_file(model / "model.safetensors")
    if head != "absent":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] + (head == "different")
    save_file(tensors, model / "model.safetensors")
    settings = parse_settings({"model": str(model), "tpu": "v6e-4"})
    assert build_engine_config(settings).spec.decoder.tied_embeddings == (head != "different")
    ahead = digests_ahead(settings)
    assert len(ahead) == (1 if head == "absent" else 2)
    assert digests_in_workers(settings) <= ahead
