"""One output holds the answers of one version of the weights, and of each adapter."""

import shutil
from pathlib import Path

import pytest

from podserve.cluster.batch.outputs.fingerprint import Fingerprint
from podserve.cluster.batch.stores import BatchError
from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.protos.engine_state_pb2 import EngineState
from tests.support.adapters import tiny_adapter
from tests.support.batches import request
from tests.support.models import tiny_model

LINES = [
    request("base", prompt="x", max_tokens=1),
    request("tuned", prompt="x", max_tokens=1, model="a"),
    request("later", prompt="x", max_tokens=1, model="b"),
]


def adapters(**seeds):
    modules = [f"{name}={tiny_adapter(tiny_model(), seed)}" for name, seed in seeds.items()]
    return {"enable_lora": True, "lora_modules": modules}


def test_a_row_resumes_only_with_its_own_adapter(batch):
    rows = batch.run(LINES, **adapters(a=1))
    assert rows["tuned"]["response"]["body"]["model"] == "a"
    assert rows["later"]["error"]["code"] == "model_not_found"
    with pytest.raises(BatchError, match="the adapter of some rows"):
        batch.run(**adapters(a=2))
    assert not batch.run(**adapters(a=1, b=2))["later"]["error"]
    assert [body["model"] for body in batch.sent] == ["b"]


@pytest.mark.parametrize(
    ("change", "cause"), [("weights", "'v1'"), ("loras", "replaced or unloaded")]
)
def test_a_batch_stops_when_the_server_changes_under_it(batch, change, cause):
    def change_the_server(body):
        state = batch.engine.engine_config.initial_state()
        state.ClearField(change)
        if change == "weights":
            state.MergeFrom(EngineState(weights={"id": 1, "version": "v1"}))
        batch.engine.scheduler.set_state(state)

    batch.on_request = change_the_server
    with pytest.raises(BatchError, match=cause):
        batch.run(LINES[1:2], **adapters(a=1))
    assert not Path(batch.output).exists() or not batch.rows()


def test_the_fingerprint_is_of_the_present_weights_and_of_the_logprobs_mode(tmp_path):
    def config(model, **flags):
        return build_engine_config(parse_settings({"model": str(model), **flags}))

    launched = config(tiny_model())
    stored = "".join(map("".join, Fingerprint.of(launched).digests.items()))
    same = config(shutil.copytree(tiny_model(), tmp_path / "copy"))
    other = config(tiny_model(intermediate_size=32))
    assert not Fingerprint.of(launched, same.initial_state()).differences(stored)
    [difference] = Fingerprint.of(launched, other.initial_state()).differences(stored)
    assert "its weights or their version" in difference
    processed = config(tiny_model(), logprobs_mode="processed_logprobs")
    assert "--logprobs-mode" in Fingerprint.of(processed).differences(stored)[0]
