"""`podserve plan` for models that embed and score, whose graphs it exports for a TPU."""

import shutil

import pytest

from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.plan.report import make_plan
from tests.support.deployments import production_model
from tests.support.pooling_models import edit_json, write_json


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mean", "classify"])
def test_a_plan_exports_the_pool_graph_and_none_that_samples(kind, tmp_path):
    folder = shutil.copytree(production_model("qwen3-32b"), tmp_path / "model")
    edit_json(folder / "config.json", num_hidden_layers=1)
    if kind == "mean":
        paths = {"Transformer": "", "Pooling": "pooling"}
        modules = [{"type": f"sentence_transformers.{n}", "path": p} for n, p in paths.items()]
        write_json(folder / "modules.json", modules)
        write_json(folder / "pooling/config.json", {"pooling_mode": "mean"})
    else:
        architectures = ["Qwen3ForSequenceClassification"]
        edit_json(folder / "config.json", architectures=architectures, num_labels=1)
    settings = parse_settings({"model": str(folder), "tpu": "v6e-4", "max_model_len": 4096})
    report = make_plan(settings, quick=True, progress=print)
    assert report.fits, report.reason
    names = {graph.name.partition("[")[0] for graph in report.graphs}
    startup = {name for name in names if name.startswith(("check", "reshard"))}
    assert names - startup == {"embed", "model", "pool"}
    assert [bound.step for bound in report.step_bounds] == ["prefill"]
