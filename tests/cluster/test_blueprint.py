"""From settings and a model's files to what all parts of a deployment agree on."""

import json
import os
import pickle
import subprocess
import sys

import pytest

from podserve.cluster.blueprint import build_blueprint
from podserve.cluster.settings import parse_settings
from podserve.protos.handshake import refusal
from podserve.worker.errors import StartError
from tests.support.hub import serve_hub

CONFIG = {
    "model_type": "llama",
    "num_hidden_layers": 5,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 4,
    "vocab_size": 100,
    "max_position_embeddings": 512,
    "eos_token_id": 2,
}


@pytest.fixture
def build(tmp_path):
    def build(files=None, **settings):
        for name, contents in {"config.json": CONFIG, **(files or {})}.items():
            (tmp_path / name).write_text(json.dumps(contents))
        return build_blueprint(parse_settings({"model": str(tmp_path), "device": "cpu"}, settings))

    return build


def test_ranks_count_hosts_within_stages_and_cover_all_layers(build):
    blueprint = pickle.loads(pickle.dumps(build(pipeline_parallel_size=2, nnodes=4)))
    workers = [blueprint.worker_config(rank) for rank in range(4)]
    assert [(worker.stage, worker.host) for worker in workers] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert [*workers[0].layers, *workers[2].layers] == list(range(5))


@pytest.mark.parametrize(
    "change", [{"quantization": "int8"}, {"dtype": "bfloat16"}, {"max_num_seqs": 3}]
)
def test_the_handshake_tells_engine_flags_apart_but_not_ports(build, change):
    hello = build().hello("secret")
    assert refusal(hello, build(port=1, replicas=2, api_key="key").hello("secret")) is None
    assert "other engine flags" in refusal(hello, build(**change).hello("secret"))


def test_sampling_defaults_follow_the_flags_and_end_tokens_stay(build):
    files = {"generation_config.json": {"temperature": 0.6, "top_k": 20, "eos_token_id": [7, 3]}}
    overridden = build(files, override_generation_config={"temperature": 0})
    assert overridden.generation_config.items() >= {"temperature": 0, "top_k": 20}.items()
    neutral = build(files, generation_config="vllm")
    assert (neutral.generation_config, neutral.eos_tokens) == ({}, (3, 7))


def test_the_tokenizer_s_end_token_ends_a_text_too(build, tmp_path):
    assert build({"generation_config.json": {"eos_token_id": None}}).eos_tokens == (2,)
    other = tmp_path / "tokenizer"
    other.mkdir()
    (other / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    (other / "tokenizer.json").write_text('{"added_tokens": [{"id": 9, "content": "<end>"}]}')
    blueprint = build(tokenizer=str(other))
    assert blueprint.eos_tokens == (2, 9)
    assert blueprint.tokenizer_files.small_files() == other


def test_a_chat_template_is_text_or_a_file_however_saved(build, tmp_path):
    template = "{% for m in messages %}\né{{ m.content }}\n{% endfor %}"
    (tmp_path / "chat.jinja").write_text(template, "utf-16", newline="\r\n")
    assert build(chat_template=str(tmp_path / "chat.jinja")).chat_template == template
    assert build(chat_template=template).chat_template == template


@pytest.mark.parametrize(
    ("files", "settings", "message"),
    [
        ({}, {"chat_template": "missing.jinja"}, "missing.jinja.*No such file"),
        ({}, {"mm_processor_kwargs": {"size": 1}}, "is for images"),
        ({"config.json": {}}, {}, "model type None"),
        ({"config.json": CONFIG | {"model_type": "gpt2"}}, {}, "'gpt2'"),
        ({"config.json": CONFIG | {"model_type": ["llama"]}}, {}, "model type"),
        ({"config.json": CONFIG | {"hidden_size": "wide"}}, {}, "hidden_size"),
        ({"config.json": CONFIG | {"num_hidden_layers": 0}}, {}, "num_layers"),
        ({"config.json": CONFIG | {"num_key_value_heads": 3}}, {}, "KV heads"),
        ({"config.json": CONFIG | {"vocab_size": -1}}, {}, "vocab_size"),
        ({"generation_config.json": {"eos_token_id": "</s>"}}, {}, "eos_token_id"),
        ({"generation_config.json": {"temperature": "0.6"}}, {}, "temperature must be a number"),
    ],
)
def test_what_cannot_start_is_refused_in_one_line(build, files, settings, message):
    with pytest.raises(StartError, match=message) as error:
        build(files, **settings)
    assert "\n" not in str(error.value)


def test_serve_ends_with_one_message_and_no_traceback(tmp_path):
    with serve_hub() as hub:
        hub.push("acme/gated", {"config.json": json.dumps(CONFIG).encode()})
        hub.gated.add("acme/gated")
        environment = {name: value for name, value in os.environ.items() if "HF_" not in name}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, "-m", "podserve.cluster.cli.main", "serve", "acme/gated"]
        done = subprocess.run(
            [*command, "--port=0"], env=environment, capture_output=True, text=True, timeout=300
        )
    *progress, last = done.stderr.splitlines()
    assert done.returncode == 1
    assert last.startswith("podserve: acme/gated is gated. Set HF_TOKEN")
    assert all(line.startswith("[") for line in progress), done.stderr
