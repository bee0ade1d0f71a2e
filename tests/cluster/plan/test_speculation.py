"""A draft model is part of a plan: its memory is counted, and its graphs are exported."""

import pytest

from podserve.cluster.config.engine import read_model
from podserve.cluster.config.parallel import make_parallel_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.config.sizing.shapes import Sizer
from podserve.cluster.plan.compiler import CompileJob, run_job
from podserve.cluster.plan.sizing import size_deployment
from podserve.worker.runner.graphs import Graphs
from tests.cluster.config.sizing.test_memory import device_bytes
from tests.support.deployments import production_model


def sized(model, draft):
    """From each one's config.json alone."""
    config = {"model": str(production_model(draft)), "num_speculative_tokens": 4}
    given = {"model": str(production_model(model)), "tpu": "v6e-8", "max_model_len": 4096}
    settings = parse_settings(given | {"speculative_config": config})
    files, hf_config, spec = read_model(settings)
    sizer = Sizer(settings, spec, make_parallel_config(settings))
    return sizer, size_deployment(sizer, files, hf_config).worker_config(0)


@pytest.mark.parametrize("model", ["llama-8b", "gemma-3-27b"])
def test_its_weights_and_its_kv_are_counted(model):
    sizer, config = sized(model, "smollm-135m")
    (memory,), graphs = sizer.memories(config.shapes), Graphs(config)
    caches = {name: spec for name, spec in graphs.state().items() if spec.indexed_by == "page"}
    assert sum(name.startswith("draft_") for name in caches) == 30
    assert sum(memory.pools(config.shapes).values()) == device_bytes(caches.values(), 8)
    assert memory.weights == device_bytes(graphs.weights().values(), 8)


@pytest.mark.slow
def test_its_graphs_are_exported_for_a_tpu():
    _, config = sized("llama-8b", "smollm-135m")
    results = list(run_job(CompileJob([config], "export", quick=True, kinds=["draft"])))
    assert [each.error_message for each in results if each.error_message] == []
    exported = {each.name.removeprefix("draft_") for each in results if not each.skipped}
    assert exported == {"reshard", "embed", "model", "rows", "logits"}
