"""Multimodal checkpoints as text models."""

import json
import shutil

import pytest

from podserve.cluster.batch.outputs.fingerprint import Fingerprint
from podserve.worker.runner.encoder_graphs import ENCODER_GRAPHS
from podserve.worker.runner.graphs import Graphs
from tests.support.deployments import deployment
from tests.support.engine import engine_config_for
from tests.support.models import tiny_model
from tests.support.pictures import chat, draw
from tests.support.scripted_scheduler import scripted_ingress
from tests.support.vision_models import reference_inputs, tiny_gemma3, tiny_idefics3

FLAGS = {
    "--language-model-only": {"language_model_only": True},
    "--limit-mm-per-prompt": {"limit_mm_per_prompt": {"image": 0, "video": 0}},
}


@pytest.mark.parametrize("flag", FLAGS)
@pytest.mark.parametrize("model", ["llava-7b", "gemma-3-27b"])
def test_a_worker_has_nothing_of_the_encoder(model, flag):
    def parts(**settings):
        graphs = Graphs(deployment(model, "v6e-8", **settings).worker_config(0))
        names = [*graphs.weights(), *graphs.state(), *dict(graphs.table())]
        return {name.partition(".")[0] for name in names}

    assert parts() - parts(**FLAGS[flag]) == {"vision", "image_cache", *ENCODER_GRAPHS}


@pytest.mark.parametrize(
    ("model", "flag"), [*zip((tiny_gemma3, tiny_idefics3), FLAGS, strict=True)]
)
async def test_text_is_rendered_as_by_the_processor_and_an_image_is_refused(model, flag):
    messages = [{"role": "user", "content": "Hello"}]
    async with scripted_ingress(model(), **FLAGS[flag]) as ingress:
        refused = await ingress.post(messages=chat(draw(), "?"))
        assert refused.status == 400
        assert flag in (await refused.json())["error"]["message"]
        asking = ingress.post(messages=messages)
        (request,) = await ingress.scheduler.accept()
        asking.cancel()
    assert request.prompt == reference_inputs(model(), messages)["input_ids"][0].tolist()


async def test_an_image_for_an_encoder_that_is_not_implemented_is_refused_as_such(tmp_path):
    folder = shutil.copytree(tiny_model("gemma4_text"), tmp_path / "model")
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma4", "text_config": text}))
    async with scripted_ingress(folder) as ingress:
        refused = await ingress.post(messages=chat(draw(), "?"))
        assert refused.status == 400
        assert "encoder of gemma4 is not implemented" in (await refused.json())["error"]["message"]


def test_the_flag_changes_no_fingerprint_of_a_batch_s_answers():
    configs = (engine_config_for(tiny_idefics3(), language_model_only=x) for x in (False, True))
    usual, text_only = (Fingerprint.of(each) for each in configs)
    assert usual.digests | {"L": ""} == text_only.digests | {"L": ""}
    assert usual.model_v1() == text_only.model_v1()
