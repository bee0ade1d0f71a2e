"""`podserve plan` as a user runs it."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest

from podserve.cluster.cli.main import main
from podserve.cluster.plan import report as report_module
from podserve.cluster.plan.compiler import GraphResult, has_compiler
from podserve.protos.errors import StartError
from tests.support.deployments import production_model
from tests.support.hub import serve_hub

SMALL = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_attention_heads": 2,
    "vocab_size": 1024,
    "max_position_embeddings": 256,
}


@pytest.fixture(scope="module")
def full_plan(tmp_path_factory):
    """The report on a model of the hub, the files that were asked for, and the cache folder."""
    tmp_path = tmp_path_factory.mktemp("hub")
    flags = "--tpu v5p-8 -tp 2 --replicas 2 --max-num-seqs 16 --quick"
    with serve_hub() as hub:
        hub.push("acme/small", {"config.json": json.dumps(SMALL).encode()})
        environment = {name: value for name, value in os.environ.items() if "HF_" not in name}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        environment["XDG_CACHE_HOME"] = str(tmp_path)
        command = [sys.executable, "-m", "podserve.cluster.cli.main", "plan", "acme/small"]
        done = subprocess.run(
            [*command, "--json", *flags.split()], env=environment, capture_output=True, text=True
        )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), set(hub.asked), tmp_path / "podserve"


def exit_code(*words):
    with pytest.raises(SystemExit) as end:
        main(["plan", *map(str, words)])
    return end.value.code


def test_a_plan_fetches_no_weights_and_saves_no_program(full_plan):
    report, asked, cache = full_plan
    assert not cache.exists()
    assert asked == {"config.json", "modules.json"}
    assert report["fits"]
    assert (report["replicas_per_slice"], report["slices"]) == (2, 1)
    assert report["hbm_bytes"] > report["weight_bytes"] + report["scratch_bytes"] > 0
    assert report["kv_tokens"] >= 256


def test_a_quick_plan_checks_the_largest_of_each_graph_and_compiles_only_with_libtpu(full_plan):
    report, *_ = full_plan
    graphs = {graph["name"]: graph for graph in report["graphs"]}
    assert {"check_attention[0]", "embed[2048]", "model[2048]", "logprobs[16]"} <= graphs.keys()
    assert len({name.partition("[")[0] for name in graphs}) == len(graphs)
    assert report["skipped_graphs"] > len(graphs) and len(report["step_bounds"]) == 4
    assert report["compiled"] == has_compiler()
    for key in ("compile_seconds", "scratch_bytes"):
        assert {graph[key] is not None for graph in graphs.values()} == {has_compiler()}
    assert bool(report["compile_seconds"]) == bool(report["startup_seconds"]) == has_compiler()


def test_what_does_not_fit_exits_with_1_and_names_what_would(capsys):
    words = ["plan", str(production_model("llama-8b")), "--tpu", "v5e-1"]
    with pytest.raises(SystemExit) as end:
        main(words)
    shown = capsys.readouterr().out
    assert end.value.code == 1
    assert all(part in shown for part in ("does not fit", "--quantization int8", "--tpu v5e-4"))
    with pytest.raises(SystemExit) as end:
        main([*words, "--json"])
    assert (end.value.code, json.loads(capsys.readouterr().out)["fits"]) == (1, False)


def test_without_libtpu_the_memory_table_is_marked_as_not_compiled(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "libtpu", None)
    monkeypatch.setattr(report_module, "run_job", lambda job: [GraphResult("model", 2048)])
    words = (production_model("qwen3-8b"), "--tpu", "v6e-4")
    assert exit_code(*words) == 0
    shown = capsys.readouterr().out
    # A quarter of 8.19 billion parameters, of two bytes each.
    assert all(part in shown for part in ("3.81 GiB", "KV cache", "Not compiled", "It fits"))
    assert all(part in shown for part in ("Exported 1 graph", "2048", "not measurements"))
    assert "compile time" not in shown


@pytest.mark.parametrize(
    "flags",
    ["--tpu v9-4", "--tpu v6e-4 --quik", "--tpu", "--tpu v6e-4 --port x", "--config /nowhere.yaml"],
)
def test_a_bad_flag_exits_with_2(flags):
    assert exit_code(production_model("qwen3-8b"), *flags.split()) == 2


def test_a_missing_model_exits_with_2(tmp_path):
    assert exit_code(tmp_path / "nowhere", "--tpu", "v6e-4") == 2


@pytest.mark.parametrize("error", [StartError("the compiler ended"), KeyError("a bug")])
def test_a_failure_while_compiling_exits_with_2(error, monkeypatch, capsys):
    monkeypatch.setattr(report_module, "run_job", mock.Mock(side_effect=error))
    assert exit_code(production_model("qwen3-8b"), "--tpu", "v6e-4") == 2
    assert error.args[0] in capsys.readouterr().err
