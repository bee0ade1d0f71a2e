"""The arithmetic that sizes the pool, against the tensors that a worker really allocates."""

from math import prod

import pytest

from podserve.cluster.shapes import Sizer
from podserve.worker.graphs import Graphs
from tests.support.deployments import deployment


def bytes_on_a_chip(specs, chips):
    return sum(
        prod(spec.shape) * spec.dtype.itemsize // (chips if any(spec.axes) else 1) for spec in specs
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
    ],
)
def test_every_tensor_of_every_stage_is_counted(model, tpu, settings):
    blueprint = deployment(model, tpu, **settings)
    layout, shapes = blueprint.layout, blueprint.shapes
    memories = Sizer(blueprint.settings, blueprint.spec, layout).memories(shapes)
    for stage, memory in enumerate(memories):
        graphs = Graphs(blueprint.worker_config(stage * layout.hosts_per_stage))
        state = graphs.state()
        caches = [state.pop(name) for name in list(state) if name.endswith(".cache")]
        weights = bytes_on_a_chip(graphs.weights().values(), layout.shards)
        assert memory.page * shapes.num_pages == bytes_on_a_chip(caches, layout.shards)
        assert memory.weights == pytest.approx(weights, rel=0.002)
        # A few hundred bytes hold each slot's last sample.
        tables = bytes_on_a_chip(state.values(), layout.shards)
        assert tables - 4096 <= memory.tables <= 1.06 * tables
