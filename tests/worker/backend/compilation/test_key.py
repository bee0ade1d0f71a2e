"""A key changes with all that shapes a program, and with nothing else."""

import shutil
from dataclasses import fields, is_dataclass, replace
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from podserve.worker.backend.compilation import key
from podserve.worker.backend.cpu.processor import processor_info
from podserve.worker.backend.tensors import TensorSpec
from podserve.worker.models.spec import RmsNormSpec, RopeScaling
from podserve.worker.runner.graphs import Graphs
from tests.support.deployments import deployment
from tests.support.engine import engine_config_for
from tests.support.models import tiny_model
from tests.support.vision_models import tiny_llava


def digest(config, ids=(0,), kind="cpu"):
    devices = np.array([SimpleNamespace(id=number, device_kind=kind) for number in ids])
    return key.stage_digest(config, SimpleNamespace(devices=devices))


def config_for(model=None, rank=0, **settings):
    return engine_config_for(model or tiny_model(), **settings).worker_config(rank)


def variants(value):
    """Copies of a spec that each differ from it in one place."""
    if is_dataclass(value):
        for each in fields(value):
            for other in variants(getattr(value, each.name)):
                yield replace(value, **{each.name: other})
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from ((*value[:index], other, *value[index + 1 :]) for other in variants(item))
    elif isinstance(value, bool):
        yield not value
    elif value is None:
        yield from (1, RmsNormSpec(1.0))
    else:
        yield value + ("x" if isinstance(value, str) else type(value)(1 + 1e-12))


def test_every_field_of_the_spec_changes_the_key():
    config = config_for(tiny_llava())
    layer = config.spec.decoder.layers[0]
    rope = replace(layer.mixer.rope, scaling=RopeScaling("{}", 64))
    layers = (replace(layer, mixer=replace(layer.mixer, rope=rope)),)
    spec = replace(config.spec, decoder=replace(config.spec.decoder, layers=layers))
    specs = [spec, *variants(spec)]
    assert len({digest(replace(config, spec=each)) for each in specs}) == len(specs) > 50


def test_every_field_of_the_shapes_changes_the_key():
    config = config_for()
    seen = {digest(config)}
    for name in config.shapes.DESCRIPTOR.fields_by_name:
        value = getattr(config.shapes, name)
        if isinstance(value, int):
            setattr(config.shapes, name, value + 1)
        elif name == "cache_groups":
            value[0].window = 999
        else:
            value.append(999)
        seen.add(digest(config))
    assert len(seen) == 1 + len(config.shapes.DESCRIPTOR.fields)


def test_number_types_and_the_layout_change_the_key():
    configs = [
        config_for(),
        config_for(dtype="bfloat16"),
        config_for(quantization="int8"),
        config_for(tensor_parallel_size=2),
        config_for(tensor_parallel_size=2, nnodes=2),
        config_for(pipeline_parallel_size=2),
        config_for(pipeline_parallel_size=2, rank=1),
    ]
    shapes = configs[0].shapes
    assert len({digest(replace(each, shapes=shapes)) for each in configs}) == len(configs)


def test_the_devices_change_the_key(monkeypatch):
    config = config_for()
    seen = {digest(config), digest(config, ids=(1,)), digest(config, kind="TPU v5")}
    other = processor_info() | {"flags": "sse2"}
    monkeypatch.setattr("podserve.worker.backend.compilation.key.processor_info", lambda: other)
    assert len(seen | {digest(config)}) == 4


@pytest.mark.parametrize("library", ["jax", "jaxlib", "torch", "torch-xla", "tokamax", "libtpu"])
def test_a_library_s_version_changes_the_key(monkeypatch, library):
    config = deployment("qwen-1.5b", "v5e-1").worker_config(0)
    monkeypatch.setattr(metadata, "version", lambda name: "1")
    before = digest(config)
    monkeypatch.setattr(metadata, "version", lambda name: "2" if name == library else "1")
    assert digest(config) != before


def test_the_source_changes_the_key_and_its_location_does_not(monkeypatch, tmp_path):
    config = config_for()
    before = digest(config)
    monkeypatch.setattr(key, "_SOURCE", shutil.copytree(key._SOURCE, tmp_path / "worker"))
    monkeypatch.setattr(key, "_source_digest", key._source_digest.__wrapped__)
    assert digest(config) == before
    with (tmp_path / "worker/models/layers/norm.py").open("a") as file:
        file.write("\n")
    assert digest(config) != before


@pytest.mark.parametrize("name", ["XLA_FLAGS", "LIBTPU_INIT_ARGS", "JAX_DEFAULT_MATMUL_PRECISION"])
def test_the_compiler_s_variables_change_the_key(monkeypatch, name):
    config, seen = config_for(), set()
    for value in ("", "--a=1", "--a=2"):
        monkeypatch.setenv(name, value)
        seen.add(digest(config))
    assert len(seen) == 3


def test_each_graph_and_each_of_its_arguments_has_its_own_key():
    graphs = Graphs(config_for(tensor_parallel_size=2))
    built = [graphs.build(*entry) for entry in (*graphs.startup_table(), *graphs.table())]
    built.append(replace(built[0], inputs=(TensorSpec((1,), "int32"),)))
    keys = {key.program_key(stage, graph) for stage in "ab" for graph in built}
    assert len(keys) == 2 * len(built)


def test_a_fine_tune_and_each_host_of_a_stage_have_the_same_key(tmp_path):
    tuned = shutil.copytree(tiny_model(), tmp_path / "tuned")
    weights = load_file(tuned / "model.safetensors")
    save_file({name: 2 * each for name, each in weights.items()}, tuned / "model.safetensors")
    configs = [
        config_for(nnodes=2),
        config_for(nnodes=2, rank=1),
        config_for(tuned, nnodes=2),
        config_for(nnodes=2, enforce_eager=False, check_recompilation=False),
    ]
    assert len(set(map(digest, configs))) == 1
