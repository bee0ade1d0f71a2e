"""The sizes of the weights. What each host reads is in backend/test_distributed.py."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from podserve.protos.errors import StartError
from podserve.worker.backend.device import Device
from podserve.worker.files.model_files import ModelFiles
from podserve.worker.runner.graphs import Graphs
from podserve.worker.weights.loader import load_weights
from podserve.worker.weights.sharding import split_axis
from podserve.worker.weights.sizing import weight_bytes
from tests.support.deployments import deployment
from tests.support.engine import engine_config_for
from tests.support.models import FAMILIES, reference, tiny_model


def config_for(model, shards, **settings):
    return engine_config_for(model, tensor_parallel_size=shards, **settings).worker_config(0)


def test_weights_of_another_shape_are_refused():
    config = config_for(tiny_model("qwen2"), 1)
    other = ModelFiles.locate(str(tiny_model("qwen2", num_key_value_heads=4)))
    with pytest.raises(StartError, match=r"k_proj.weight has the shape \[64, 64\].*\[32, 64\]"):
        list(load_weights(replace(config, files=other), Device(config), reshard=None))


@pytest.mark.parametrize(
    ("model", "tpu", "settings"),
    [
        ("llama-8b", "v5e-1", {"quantization": "int8"}),
        ("llama-70b", "v6e-16", {}),
        ("qwen-1.5b", "v5e-4", {"quantization": "int8"}),
        ("llava-7b", "v6e-4", {}),
        ("smollm-135m", "v6e-8", {"quantization": "int8"}),
    ],
)
def test_sizing_counts_what_a_chip_is_given(model, tpu, settings):
    config = deployment(model, tpu, **settings).worker_config(0)
    shards = config.tensor_parallel_size
    held = sum(
        np.prod(spec.shape)
        * np.dtype(spec.dtype).itemsize
        // (1 if split_axis(spec, shards) is None else shards)
        for spec in Graphs(config).weights().values()
    )
    counted = weight_bytes(config.spec, config.weight_format, config.layers)
    assert counted == held


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_sizing_counts_the_parameters_that_transformers_has(family, tied):
    model = tiny_model(family, **({"tie_word_embeddings": True} if tied else {}))
    config = config_for(model, 1, dtype="float32")
    counted = weight_bytes(config.spec, config.weight_format, config.layers)
    scalars = sum(name.endswith("layer_scalar") for name, _ in reference(model).named_buffers())
    assert counted == 4 * (reference(model).num_parameters() + scalars)


def test_sizing_counts_int8_and_shards_as_worked_out_by_hand():
    config = config_for(tiny_model(), 4, dtype="bfloat16", quantization="int8")
    # A row takes a byte for each input and two for its scale. A chip has one head of 16 of each of
    # q, k and v, 24 of the MLP's 96 columns, and 128 of the 512 tokens.
    attention = 3 * 16 * (64 + 2) + 64 * (16 + 2)
    mlp = 2 * 24 * (64 + 2) + 64 * (24 + 2)
    norm, embedding, head = 64 * 2, 128 * 64 * 2, 128 * (64 + 2)
    expected = embedding + 2 * (attention + mlp + 2 * norm) + norm + head
    assert weight_bytes(config.spec, config.weight_format, config.layers) == expected


def test_declaring_and_sizing_weights_imports_no_torch():
    modules = "podserve.worker.models.registry, podserve.worker.weights.sizing"
    script = f"import sys, {modules}; assert not {{'torch', 'jax'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
