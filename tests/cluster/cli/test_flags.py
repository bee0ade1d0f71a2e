"""Engine flags, from the words on a command line to the settings that a command gets."""

import subprocess
import sys
from pathlib import Path

import pytest

from podserve.cluster.cli.reference import reference_page
from podserve.cluster.config.parsing import parse_settings

ROOT = Path(__file__).parents[3]


@pytest.mark.parametrize(
    ("line", "given"),
    [
        ("", {}),
        ("a/b", {"model": "a/b"}),
        ("--model a/b", {"model": "a/b"}),
        ("--enforce-eager a/b", {"model": "a/b", "enforce_eager": True}),
        ("--max-num-seqs=8 a/b", {"model": "a/b", "max_num_seqs": 8}),
        ("--max_num_seqs 8 --max-num-seqs 8", {"max_num_seqs": 8}),
        ("--download_dir=/a_b=c", {"download_dir": "/a_b=c"}),
        ("--max-model-len 8k", {"max_model_len": 8000}),
        ("--max-model-len 1.5K", {"max_model_len": 1536}),
        ("--max-model-len -1", {}),
        ("--no-enable_prefix_caching", {"enable_prefix_caching": False}),
        ("--async-scheduling=False", {"async_scheduling": False}),
        ("--enforce-eager false", {"enforce_eager": False}),
        ("--no-enable-log-requests", {"disable_log_requests": True}),
        ("-tp 2 -pp 3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 3}),
        ("-tp=2 -q int8", {"tensor_parallel_size": 2, "quantization": "int8"}),
        ("--data-parallel-size 2", {"replicas": 2}),
        ("--replicas auto", {"replicas": "auto"}),
        ("--dtype float", {"dtype": "float32"}),
        ("--tool-call-parser qwen3_xml", {"tool_call_parser": "qwen3_coder"}),
        ("--seed 0", {"seed": 0}),
        ("--compile-cache gs://b/p", {"compile_cache": "gs://b/p"}),
        ("--no-compile-cache a/b", {"model": "a/b", "compile_cache": False}),
        ("--compile-cache-size 2GB", {"compile_cache_size": 2 * 10**9}),
        ("m --served-model-name a o/b", {"model": "m", "served_model_name": ["a", "o/b"]}),
        ("--served-model-name a --served-model-name=b", {"served_model_name": ["a", "b"]}),
        ("--limit-mm-per-prompt image=2,video=0", {"limit_mm_per_prompt": {"image": 2}}),
        ("""--limit-mm-per-prompt '{"image": 0}'""", {"limit_mm_per_prompt": {"image": 0}}),
        ("--limit-mm-per-prompt.image 3", {"limit_mm_per_prompt": {"image": 3}}),
        ("--mm-processor-kwargs.size.a_b=5", {"mm_processor_kwargs": {"size": {"a_b": 5}}}),
    ],
)
def test_flags_are_read_as_vllm_reads_them(run, line, given):
    settings = run(line)
    assert settings.given() == given
    assert parse_settings(settings.given()) == settings


def test_a_recipe_for_vllm_on_tpus_is_accepted(run):
    settings = run(
        "--model Qwen/Qwen3-32B --seed 42 --disable-log-requests --gpu-memory-utilization 0.98 "
        "--max-num-batched-tokens 2048 --max-num-seqs 256 --tensor_parallel_size=4 --host 0.0.0.0 "
        "--max-model-len 4096 --port 8001 --no-enable-prefix-caching --download-dir /data "
        "--block-size 256 --kv-cache-dtype auto --async-scheduling --enable-auto-tool-choice "
        "--tool-call-parser hermes --reasoning-parser qwen3 --tokenizer Qwen/Qwen3-8B "
        "--data-parallel-size 2 --enable-chunked-prefill --chat-template t.jinja"
    )
    assert len(settings.given()) == 22
    assert (settings.gpu_memory_utilization, settings.tensor_parallel_size) == (0.98, 4)


@pytest.mark.parametrize(
    ("line", "parts"),
    [
        ("--max-num-seq 8", ["no flag --max-num-seq.", "--max-num-seqs?"]),
        ("--max-num-seqs 0", ["--max-num-seqs '0'", "greater than or equal to 1"]),
        ("--port http", ["--port 'http'", "integer"]),
        ("--port 70000", ["65535"]),
        ("--gpu-memory-utilization 90", ["--gpu-memory-utilization '90'", "equal to 1"]),
        ("--step-timeout nan", ["--step-timeout"]),
        ("--replicas many", ["auto, or a whole number"]),
        ("--replicas 2 --max-replicas 4", ["--replicas sets the number", "--max-replicas varies"]),
        ("-dp 2 --max-replicas 4", ["--data-parallel-size sets the number"]),
        ("--min-replicas 0", ["--min-replicas needs --max-replicas"]),
        ("--scale-down-delay 60", ["--scale-down-delay needs --max-replicas"]),
        ("--min-replicas 3 --max-replicas 2", ["--min-replicas 3 exceeds --max-replicas 2"]),
        ("--max-replicas 0", ["--max-replicas '0'"]),
        ("--dtype half", ["float16", "Use bfloat16"]),
        ("--kv-cache-dtype fp8_e5m2", ["'float32' or 'fp8'"]),
        ("--shutdown-timeout -1", ["--shutdown-timeout '-1'"]),
        ("--language-model-only --limit-mm-per-prompt.image 2", ["refuses images"]),
        ("--quantization awq", ["int8 and fp8"]),
        ("--no-enable-chunked-prefill", ["always chunked", "--max-num-batched-tokens"]),
        ("--max-logprobs -1", ["up to 1024"]),
        (
            "--tool-call-parser mistral",
            ["'hermes', 'llama3_json', 'qwen3_coder', 'gemma4' or 'openai'"],
        ),
        ("--enable-auto-tool-choice", ["needs --tool-call-parser"]),
        ("--enforce-eager=maybe", ["true or false"]),
        ("--max-num-seqs 64 --max-num-batched-tokens 32", ["--max-num-seqs 64 exceeds"]),
        ("--limit-mm-per-prompt video=1", ["images only"]),
        ("--mm-processor-kwargs {a:1}", ["JSON object"]),
        ("--override-generation-config.temperature hot", ["temperature must be a number"]),
        ("--override-generation-config.num_beams 2", ["not num_beams"]),
        ("a/b --model c/d", ["two models"]),
        ("''", ["--model ''", "empty"]),
        ("--api-key secret a/b", ["looks like a model"]),
        ("--compile-cache a --no-compile-cache", ["--no-compile-cache", "Keep one"]),
        ("--config /nowhere.yaml", ["/nowhere.yaml", "No such file"]),
    ],
)
def test_a_bad_flag_gets_one_line_with_the_way_out(run, line, parts):
    message = run(line)
    assert all(part in message for part in parts), message


def test_keys_stay_out_of_reprs_dumps_and_messages(run, monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_API_KEY", "sesame")
    monkeypatch.setenv("PODSERVE_API_KEY", "")
    assert run("").api_keys == ["sesame"]
    monkeypatch.setenv("PODSERVE_API_KEY", "sesame0\n")
    assert run("").api_keys == ["sesame0"]
    settings = run("--api-key sesame1 sesame2")
    assert settings.api_keys == ["sesame1", "sesame2"]
    (tmp_path / "broken.yaml").write_text("api-key: 'sesame\nport: 1")
    shown = [
        repr(settings),
        str(settings.given()),
        settings.model_dump_json(),
        run("--api-key 'sesame seed'"),
        run("--api-keys=sesame"),
        run("--api-key sesame --enable-auto-tool-choice"),
        run(f"--config {tmp_path / 'broken.yaml'}"),
    ]
    assert "sesame" not in " ".join(shown)


def test_an_empty_key_does_not_leave_the_server_open(run):
    assert "--api-key" in run("--api-key ''")


CONFIG = """\
# A comment
model: a/café
max-model-len: 4K
max_num_seqs: 8
no-enable-prefix-caching: true
enforce-eager: true
served-model-name: one
data-parallel-size: 2
limit-mm-per-prompt:
  image: 2
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_wins_over_a_config_file(run, tmp_path, encoding):
    path = tmp_path / "config.yaml"
    path.write_text(CONFIG, encoding, newline="\r\n")
    assert run(f"--max-num-seqs 4 --config {path} --no-enforce-eager --replicas 3").given() == {
        "model": "a/café",
        "max_model_len": 4096,
        "max_num_seqs": 4,
        "enable_prefix_caching": False,
        "enforce_eager": False,
        "served_model_name": ["one"],
        "replicas": 3,
        "limit_mm_per_prompt": {"image": 2},
    }


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("port: 1\nport: 2", "line 2 sets port again"),
        ("max-num-seqs: 1\nmax_num_seqs: 2", "set twice"),
        ("port: 1\n\tseed: 2", "line 2"),
        ("- port", "must hold lines"),
        ("", "must hold lines"),
        ("prot: 1", "--port?"),
        ("max-num-seqs: yes", "must be a number"),
        ("cpu-offload-gb: 4", "does not take --cpu-offload-gb"),
        ("enforce-eager:", "gives enforce-eager no value"),
    ],
)
def test_a_bad_config_file_names_the_cause(run, tmp_path, text, part):
    (tmp_path / "config.yaml").write_text(text)
    assert part in run(f"--config {tmp_path / 'config.yaml'}")


def test_a_config_file_copied_from_a_web_page_reads_the_same(run, tmp_path):
    (tmp_path / "clean.yaml").write_text(CONFIG, "utf-8")
    (tmp_path / "pasted.yaml").write_text(CONFIG.replace(" ", "\xa0"), "utf-8")
    pasted = run(f"--config {tmp_path / 'pasted.yaml'}")
    assert pasted.given() == run(f"--config {tmp_path / 'clean.yaml'}").given()


def test_the_reference_page_is_current():
    assert (ROOT / "docs/flags.md").read_text() == reference_page(), (
        "run: python -m podserve.cluster.cli.reference > docs/flags.md"
    )


def test_the_help_of_every_command_needs_no_heavy_library():
    program = """
import contextlib, sys
from podserve.cluster.cli.main import _COMMANDS, main
for words in [[], *([name] for name in _COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*words, "--help"])
print("loaded:", sorted({"torch", "ray", "transformers", "jax"} & set(sys.modules)))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.endswith("loaded: []\n"), done.stderr or done.stdout[-200:]
    assert done.stdout.count("--gpu-memory-utilization X") == 5
