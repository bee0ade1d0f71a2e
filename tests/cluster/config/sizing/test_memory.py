"""The arithmetic that sizes the pool, against the tensors that a worker really allocates."""

from math import prod

import numpy as np
import pytest

from podserve.cluster.config.sizing.shapes import Sizer
from podserve.protos.errors import StartError
from podserve.worker.runner.graphs import Graphs
from tests.support.deployments import deployment, production_model
from tests.support.engine import engine_config_for


def device_bytes(specs, shards):
    return sum(
        prod(spec.shape) * np.dtype(spec.dtype).itemsize // (shards if any(spec.axes) else 1)
        for spec in specs
    )


@pytest.mark.parametrize(
    ("model", "tpu", "settings"),
    [
        ("smollm-135m", "v5e-1", {}),
        ("smollm-135m", "v5e-1", {"dtype": "float32"}),
        ("qwen-1.5b", "v5e-4", {"quantization": "int8"}),
        ("qwen-1.5b", "v5e-4", {"pipeline_parallel_size": 3}),
        ("llava-7b", "v6e-4", {"pipeline_parallel_size": 2}),
        ("llama-8b", "v5e-1", {"quantization": "int8"}),
        ("llama-70b", "v6e-16", {}),
        ("llama-70b", "tpu7x-8", {}),
        ("gemma-3-27b", "v6e-8", {"pipeline_parallel_size": 2}),
        ("gemma-4-26b", "v6e-8", {"kv_cache_dtype": "fp8"}),
        ("gemma-4-31b", "v6e-8", {"max_model_len": 1024}),
        ("qwen3.5-35b", "v6e-8", {}),
        ("qwen3.5-35b", "v6e-8", {"enable_lora": True, "max_loras": 3}),
        ("qwen-1.5b", "v5e-4", {"enable_lora": True, "pipeline_parallel_size": 2}),
    ],
)
def test_every_tensor_of_every_stage_is_counted(model, tpu, settings):
    engine_config = deployment(model, tpu, **settings)
    parallel_config, shapes = engine_config.parallel_config, engine_config.shapes
    memories = Sizer(engine_config.settings, engine_config.spec, parallel_config).memories(shapes)
    for stage, memory in enumerate(memories):
        graphs = Graphs(engine_config.worker_config(stage * parallel_config.hosts_per_stage))
        state = graphs.state()
        caches = [state.pop(name) for name in list(state) if state[name].indexed_by == "page"]
        loras = [state.pop(name) for name in list(state) if state[name].indexed_by == "lora_slot"]
        assert memory.loras == device_bytes(loras, parallel_config.shards)
        assert bool(loras) == ("enable_lora" in settings)
        weights = device_bytes(graphs.weights().values(), parallel_config.shards)
        assert sum(memory.pools(shapes).values()) == device_bytes(caches, parallel_config.shards)
        assert memory.weights == weights
        # A few hundred bytes hold each slot's last sample.
        tables = device_bytes(state.values(), parallel_config.shards)
        assert tables - 4096 <= memory.tables <= 1.06 * tables


def test_lora_slots_beyond_a_cpu_machine_s_memory_are_refused():
    model = production_model("llama-8b")
    with pytest.raises(StartError, match=r"--max-loras and --max-lora-rank take 10,?240"):
        engine_config_for(model, enable_lora=True, max_loras=1024, max_lora_rank=1024)
