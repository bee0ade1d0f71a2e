"""No code of a model's runs, though --trust-remote-code is given."""

import json
import shutil

import pytest
from transformers import dynamic_module_utils

from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.frontend.inputs.prompts import PromptBuilder
from podserve.cluster.frontend.offload import ThreadPools
from podserve.cluster.frontend.tokenizer.vocabulary import Vocabulary
from tests.support.models import tiny_model
from tests.support.requests import chat_request
from tests.support.vision_models import tiny_idefics3

CODE = """\
from pathlib import Path
from transformers import PreTrainedConfig as Config, PreTrainedTokenizerFast as Tokenizer
Path({mark!r}).touch()
"""
AUTO_MAP = {
    "AutoConfig": "custom.Config",
    "AutoModelForCausalLM": "custom.Model",
    "AutoTokenizer": [None, "custom.Tokenizer"],
    "AutoImageProcessor": "custom.ImageProcessor",
    "AutoProcessor": "custom.Processor",
}


@pytest.mark.parametrize("make_model", [tiny_model, tiny_idefics3])
async def test_a_models_code_leaves_no_mark(make_model, tmp_path, monkeypatch):
    model, mark = shutil.copytree(make_model(), tmp_path / "model"), tmp_path / "mark"
    (model / "custom.py").write_text(CODE.format(mark=str(mark)))
    for path in model.glob("*config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": AUTO_MAP}))
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    # Unless it is told not to trust a model, transformers may ask.
    monkeypatch.setattr("builtins.input", lambda _: "y")

    config = build_engine_config(parse_settings({"model": str(model), "trust_remote_code": True}))
    vocabulary = Vocabulary(config.tokenizer_files.small_files(), config.spec.decoder.vocab_size)
    builder = PromptBuilder(config, vocabulary, ThreadPools())
    [prompt] = await builder.build(chat_request(messages=[{"role": "user", "content": "Hi"}]))
    assert "Hi" in vocabulary.decode(prompt.tokens)
    assert not mark.exists()

    dynamic_module_utils.get_class_from_dynamic_module(AUTO_MAP["AutoConfig"], model)
    assert mark.exists()
