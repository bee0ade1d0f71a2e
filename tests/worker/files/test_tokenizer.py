"""The short way to a tokenizer, against AutoTokenizer."""

import json
import pickle
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest
from llguidance import LLMatcher
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer

from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.protos.errors import StartError
from podserve.worker.files.tokenizer import KNOWN_CLASSES, load_tokenizer
from podserve.worker.sampling.grammars import Grammars
from tests.support.models import SMOLLM, sentencepiece_model, tiny_model


@pytest.mark.parametrize(("model_type", "declared"), [*KNOWN_CLASSES, ("llama", "LlamaTokenizer")])
def test_the_class_is_autotokenizers_choice(tmp_path, model_type, declared):
    shutil.copy(tiny_model() / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": declared}))
    ours, theirs = load_tokenizer(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    assert type(ours) is type(theirs)
    assert ours.backend_tokenizer.to_str() == theirs.backend_tokenizer.to_str()


def test_sentencepiece_s_file_alone_gives_its_tokens_to_the_ingress_and_to_grammars():
    folder, text = sentencepiece_model(), "the hat is café"
    theirs = SentencePieceProcessor(str(folder / "tokenizer.model"))
    engine_config = build_engine_config(parse_settings({"model": str(folder)}))
    files, tokens = engine_config.tokenizer_files, theirs.encode(text)
    assert load_tokenizer(files.small_files()).encode(text) == [theirs.bos_id(), *tokens]
    assert engine_config.eos_tokens == (theirs.eos_id(),)

    grammars, ready = Grammars(files, 512, engine_config.eos_tokens), threading.Event()
    grammars.admit(0, LLMatcher.grammar_from_regex('\\{"the hat":"café"\\}'), [], ready.set)
    assert ready.wait(120)
    mask, output = np.zeros(16, np.int32), []
    while theirs.eos_id() not in output:
        assert grammars.fill_mask(0, mask) is None
        output.append(int(np.unpackbits(mask.view(np.uint8), bitorder="little").nonzero()[0][-1]))
        grammars.advance(0, output[-1])
    assert theirs.decode(output) == '{"the hat":"café"}'


def test_a_broken_tokenizer_ends_the_start(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "tokenizer.json").write_text("{")
    with pytest.raises(StartError, match="--tokenizer"):
        load_tokenizer(folder)


def test_the_ingress_of_a_text_model_imports_neither_torch_nor_ray():
    script = """
import pickle, sys
from podserve.cluster.api.app import build_app
from podserve.cluster.api.deployments import Deployment, DeploymentRouter
from podserve.cluster.frontend.frontend import Frontend
from podserve.cluster.frontend.client.scheduler_client import SchedulerClient

engine_config = pickle.load(sys.stdin.buffer)
frontend = Frontend(engine_config, SchedulerClient(engine_config.hello(""), None))
build_app(DeploymentRouter(Deployment(frontend)))
print(sorted(set(sys.modules) & set(["torch", "ray", "jax"])))
"""
    engine_config = pickle.dumps(build_engine_config(parse_settings({"model": SMOLLM})))
    assert subprocess.check_output([sys.executable, "-c", script], input=engine_config) == b"[]\n"
