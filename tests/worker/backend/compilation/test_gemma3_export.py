"""Gemma-3-27B with its tower and its bidirectional tiles, exported for a TPU."""

from functools import partial

import pytest

from podserve.worker.backend.compilation.compiler import Compiler
from podserve.worker.backend.compilation.export_process import ExportProcess
from podserve.worker.runner.encoder_graphs import ENCODER_GRAPHS
from podserve.worker.runner.graphs import Graphs
from tests.support.deployments import deployment


@pytest.mark.long
@pytest.mark.parametrize("kv_cache_dtype", ["auto", "fp8"])
def test_the_encoder_and_the_layers_export_for_v6e(kv_cache_dtype):
    settings = {"compile_cache": False, "kv_cache_dtype": kv_cache_dtype}
    config = deployment("gemma-3-27b", "v6e-8", **settings).worker_config(0)
    graphs, process = Graphs(config), ExportProcess()
    assert ("lookahead",) in graphs.target.layers.input_specs(16)
    # The first bucket is smaller than a tile.
    tokens = 16 if kv_cache_dtype == "fp8" else 2048
    try:
        for entry in [
            *((name, 1) for name in ENCODER_GRAPHS),
            ("embed", tokens),
            ("model", tokens),
        ]:
            exported = Compiler(config, None, process).export(partial(graphs.build, *entry))
            assert (exported.platforms, exported.nr_devices) == (("tpu",), 8)
    finally:
        process.close()
