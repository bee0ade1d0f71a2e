"""From settings and a model's files to what all parts of a deployment agree on."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import traceback

import pytest
from transformers import AutoTokenizer, GenerationConfig

from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.model.generation import UNIMPLEMENTED
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.config.values import SAMPLING_DEFAULTS
from podserve.protos.errors import StartError
from podserve.protos.handshake import refusal
from podserve.worker.files.tokenizer import load_tokenizer
from podserve.worker.weights.checkpoint import Checkpoint
from tests.support.hub import serve_hub
from tests.support.models import tiny_model
from tests.support.store import serve_store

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
        return build_engine_config(
            parse_settings({"model": str(tmp_path), "device": "cpu"}, settings)
        )

    return build


def test_ranks_count_hosts_within_stages_and_cover_all_layers(build):
    engine_config = pickle.loads(pickle.dumps(build(pipeline_parallel_size=2, nnodes=4)))
    workers = [engine_config.worker_config(rank) for rank in range(4)]
    assert [worker.stage for worker in workers] == [0, 0, 1, 1]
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


@pytest.mark.parametrize("named_in", ["tokenizer_config.json", "special_tokens_map.json"])
@pytest.mark.parametrize("token", ["<|im_start|>", {"content": "<|endoftext|>"}, "A"])
def test_the_tokenizer_s_end_token_ends_a_text_too(build, tmp_path, named_in, token):
    assert build({"generation_config.json": {"eos_token_id": None}}).eos_tokens == (2,)
    other = tmp_path / "tokenizer"
    other.mkdir()
    shutil.copy(tiny_model() / "tokenizer.json", other)
    if isinstance(token, dict) and named_in == "tokenizer_config.json":
        token = token | {"__type": "AddedToken"}
    (other / "config.json").write_text('{"model_type": "qwen3"}')
    (other / named_in).write_text(json.dumps({"eos_token": token}))
    theirs = AutoTokenizer.from_pretrained(other).eos_token_id
    engine_config = build(tokenizer=str(other))
    assert theirs != 2 and engine_config.eos_tokens == tuple(sorted([2, theirs]))
    assert engine_config.tokenizer_files.small_files() == other


@pytest.mark.parametrize(
    ("given", "defaults"),
    [
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
        ({"do_sample": True, "temperature": 0.6}, {"temperature": 0.6}),
        ({"temperature": 0.6, "top_p": None}, {"temperature": 0.6}),
        ({"suppress_tokens": [7, 3, 7, 100, -1]}, {"suppress_tokens": [3, 7]}),
        ({"suppress_tokens": [7], "bad_words_ids": [[5], [2]]}, {"suppress_tokens": [5, 7]}),
        ({"min_new_tokens": 3, "min_length": 9}, {"min_new_tokens": 3}),
        ({"max_new_tokens": 3, "max_length": 9}, {"max_new_tokens": 3}),
        ({"max_length": 512, "num_beams": 1, "typical_p": 1.0, "length_penalty": 2, "mine": 1}, {}),
    ],
)
@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_the_model_s_sampling_defaults_are_those_of_transformers(build, name, given, defaults):
    base = CONFIG if name == "config.json" else {}
    assert build({name: base | given}).generation_config == defaults


def test_another_tokenizer_replaces_a_broken_one(build):
    assert build({"tokenizer_config.json": []}, tokenizer=str(tiny_model())).eos_tokens == (2,)


def test_a_url_has_the_tokenizer_file_that_its_config_names(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    shutil.copy(folder / "tokenizer.json", folder / "tokenizer.4.0.0.json")
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["fast_tokenizer_files"] = ["tokenizer.4.0.0.json"]
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with serve_store(folder) as store:
        files = build_engine_config(parse_settings({"model": store.url})).tokenizer_files
        assert len(load_tokenizer(files.small_files())) == 512


def test_config_json_has_defaults_only_without_a_generation_config(build):
    old = CONFIG | {"top_k": 5, "max_length": 20}
    assert build({"config.json": old}).generation_config == {"top_k": 5}
    assert build({"config.json": old, "generation_config.json": {}}).generation_config == {}


def test_a_flag_s_temperature_wins_over_do_sample(build):
    files = {"generation_config.json": {"do_sample": False}}
    override = {"temperature": 0.5, "suppress_tokens": [4]}
    assert build(files, override_generation_config=override).generation_config == override


@pytest.mark.parametrize(
    "given",
    [
        {"num_beams": 4},
        {"typical_p": 0.9},
        {"no_repeat_ngram_size": 2},
        {"bad_words_ids": [[4, 5]]},
        {"begin_suppress_tokens": [4]},
        {"forced_eos_token_id": 0},
        {"stop_strings": ["\n"]},
        {"max_length": 20},
        {"min_length": 9},
        {"do_sample": "false"},
        {"suppress_tokens": "7"},
        {"suppress_tokens": list(range(100))},
    ],
    ids=str,
)
def test_a_default_that_cannot_be_honoured_is_refused_by_name_with_a_way_out(build, given):
    files = {"generation_config.json": given}
    with pytest.raises(StartError, match=rf"{next(iter(given))}.*-generation-config"):
        build(files)
    assert build(files, generation_config="vllm").generation_config == {}


def test_every_key_of_transformers_generation_config_is_accounted_for():
    honoured = {*SAMPLING_DEFAULTS, "do_sample", "eos_token_id"}
    checked = {"max_length", "min_length", "bad_words_ids", "cache_implementation"}
    # These are for beams, for drafting, for speed or for what `generate` returns.
    inert = """
        early_stopping length_penalty num_beam_groups diversity_penalty low_memory
        use_mtp speculation_type num_assistant_tokens num_assistant_tokens_schedule
        assistant_confidence_threshold assistant_early_exit assistant_lookbehind target_lookbehind
        assistant_ensemble_weight prompt_lookup_num_tokens max_matching_ngram_size
        use_cache cache_config max_cache_len compile_config disable_compile prefill_chunk_size
        continuous_batching_config renormalize_logits remove_invalid_values
        output_attentions output_hidden_states output_scores output_logits return_dict_in_generate
        pad_token_id bos_token_id decoder_start_token_id transformers_version _from_model_config
    """
    assert set(GenerationConfig().to_dict()) <= {
        *honoured,
        *checked,
        *UNIMPLEMENTED,
        *inert.split(),
    }


@pytest.mark.parametrize("where", ["url", "hub"])
def test_templates_for_tools_are_found_as_in_a_folder(tmp_path, empty_hub, where):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    files = {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*.*")}
    empty_hub.push("acme/tools", files)
    with serve_store(folder) as store:
        engine_config = build_engine_config(
            parse_settings({"model": store.url if where == "url" else "acme/tools"})
        )
        ours = load_tokenizer(engine_config.tokenizer_files.small_files())
    assert ours.chat_template == AutoTokenizer.from_pretrained(folder).chat_template
    assert ours.get_chat_template(tools=[{}]) == "{{ tools }}"


@pytest.mark.parametrize(
    ("form", "demands"),
    [
        ("http://me:sesame@{}", "Basic bWU6c2VzYW1l"),
        ("http://sesame@{}", "Basic c2VzYW1lOg=="),
        ("http://{}?sig=sesame%2B&se=1", {"sig": ["sesame+"], "se": ["1"]}),
    ],
)
def test_a_url_s_secret_opens_the_store_and_is_shown_nowhere(form, demands, no_backoff):
    with serve_store(tiny_model()) as store:
        store.demands = demands
        settings = parse_settings({"model": form.format(store.url.removeprefix("http://"))})
        engine_config = build_engine_config(settings)
        assert Checkpoint(engine_config.files).shape("model.norm.weight") == (64,)
        assert engine_config.served_names == [store.url] == [engine_config.hello("").model]
        store.refusals["config.json"] = [503] * 100
        with pytest.raises(StartError, match="503") as failure:
            build_engine_config(settings)
    shown = [repr(engine_config), *traceback.format_exception(failure.value, limit=0)]
    assert "sesame" not in " ".join(shown)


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
        ({"config.json": CONFIG | {"transformers_weights": "../a.safetensors"}}, {}, "_weights="),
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
