"""Flags of vLLM that pass with a notice or are refused, and the published recipes that use them."""

import json
import re
import shlex
import subprocess

import pytest
import yaml

from podserve.cluster.config.settings import Settings
from podserve.cluster.config.vllm_flags import VLLM_FLAGS
from podserve.cluster.runtime.authentication import parse_serve_arguments, require_key
from podserve.protos.errors import StartError
from tests.support.kuberay import container_of, groups_of, manifest
from tests.support.launcher import PODSERVE
from tests.support.recipes import RECIPES

BACKEND, LOG = "--attention-backend", "--disable-access-log-for-endpoints"
NOTICED = {
    1: [BACKEND, LOG],
    2: [BACKEND],
    3: [BACKEND],
    4: [],
    5: [BACKEND, LOG, "--enable-ep-weight-filter", "--trust-remote-code"],
    6: [BACKEND],
    7: ["--prefill-schedule-interval", BACKEND],
}


def flags_in(text):
    return re.findall(r"--[a-z0-9-]+", text)


def as_mapping(words):
    pairs = (word.removeprefix("--").partition("=") for word in words)
    return {name: yaml.safe_load(value) if equals else True for name, equals, value in pairs}


@pytest.mark.parametrize("number", RECIPES)
def test_a_recipe_reads_the_same_from_all_three_places(run, notices, tmp_path, number):
    recipe = RECIPES[number]
    words = [f"--model={recipe.model}", f"--tokenizer={recipe.model}", *recipe.flags]
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(as_mapping(words), sort_keys=False))
    settings = run(shlex.join(words))
    assert settings == run(f"--config {tmp_path / 'config.yaml'}")
    assert settings == parse_serve_arguments(as_mapping(words))
    assert len(settings.given()) == len(words) - len(NOTICED[number])
    assert list(map(flags_in, notices)) == [NOTICED[number]] * (3 if NOTICED[number] else 0)


@pytest.mark.parametrize("number", RECIPES)
def test_a_recipes_public_address_is_never_open_without_a_key(number, monkeypatch):
    monkeypatch.setenv("PODSERVE_API_KEY", "")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    recipe = RECIPES[number]
    resource = manifest(recipe.model, f"--tpu={recipe.tpu}", *recipe.flags)
    for group in groups_of(resource).values():
        (key,) = (each for each in container_of(group)["env"] if each["name"] == "PODSERVE_API_KEY")
        assert key["valueFrom"]["secretKeyRef"]["optional"] is False
    (application,) = yaml.safe_load(resource["spec"]["serveConfigV2"])["applications"]
    with pytest.raises(StartError, match="With no API key"):
        require_key(parse_serve_arguments(application["args"] | {"host": "0.0.0.0"}))


def test_the_real_command_prints_one_notice_beside_its_output():
    words = ["manifest", "a/b", "--tpu=v6e-8", "--image=i", "--trust-remote-code", "--swap-space=4"]
    done = subprocess.run([*PODSERVE, *words], capture_output=True, text=True, check=True)
    assert yaml.safe_load(done.stdout)["kind"] == "RayService"
    assert "trust" not in done.stdout
    (notice,) = done.stderr.splitlines()
    assert flags_in(notice) == ["--trust-remote-code", "--swap-space"]


@pytest.mark.parametrize(
    "flag",
    [
        "--trust-remote-code",
        "--trust_remote_code=True",
        "--no-trust-remote-code",
        "--lora-dtype auto",
        "--swap-space 16",
        "--cpu-offload-gb 0.0",
        "--load-format=runai_streamer",
        "--scheduling-policy priority",
        "--compilation-config.cudagraph_mode NONE",
        """--structured-outputs-config '{"backend": "xgrammar"}'""",
        "--cuda-graph-sizes 1 2 4 --model",
    ],
)
def test_a_flag_that_changes_nothing_passes_and_leaves_the_model_after_it(run, notices, flag):
    assert run(f"{flag} a/b").given() == {"model": "a/b"}
    assert [len(flags_in(notice)) for notice in notices] == [1]


@pytest.mark.parametrize(
    ("flag", "part"),
    [
        ("--lora-dtype float16", "has the type of --dtype"),
        ("--cpu-offload-gb=16", "--cpu-offload-gb '16'. Weights and KV stay"),
        ("--load-format dummy", "'dummy'. It reads safetensors"),
        ("--num-speculative-tokens 3", "Use --speculative-config"),
        ("--structured-outputs-config.disable_any_whitespace true", "llguidance"),
        ("--ssl-keyfile key.pem", "plain HTTP"),
        ("--hf-token", "HF_TOKEN"),
        ("--attention-backend", "needs a value"),
        ("--trust-remote-code=maybe", "true or false"),
        ("--load-format auto --load-format dummy", "has two"),
    ],
)
def test_a_flag_that_would_change_something_is_refused_with_the_reason(run, notices, flag, part):
    assert part in run(flag)
    assert not notices


def test_no_flag_is_both_a_setting_and_ignored():
    assert not VLLM_FLAGS.keys() & Settings.model_fields.keys()


def test_all_refusals_come_in_one_message_that_shows_no_secret(run, tmp_path):
    (tmp_path / "config.yaml").write_text("prot: 1\nuds: /a\nblock-size: 0\napi-key: sesame seed")
    line = (
        f"a/b --config {tmp_path / 'config.yaml'} --max-num-seq 8 -O3 --hf-token sesame --port=x "
        "--headless --dtype half --enforce-eager=maybe --seed 1 --seed 2 --trust-remote-code "
        "--max-num-seqs 64 --max-num-batched-tokens 32 --replicas many --api-keys=sesame"
    )
    heading, *problems = run(line, lines=16).splitlines()
    assert "15 problems" in heading
    expected = (
        "--prot --uds --block-size --api-key --max-num-seq -O3 --hf-token --port --headless "
        "--dtype --enforce-eager --seed --max-num-seqs --replicas --api-keys"
    )
    named = [re.search(r"-[\w-]+", problem)[0] for problem in problems]
    assert sorted(named) == sorted(expected.split())
    assert "sesame" not in " ".join(problems)


def test_serves_arguments_are_also_refused_together():
    with pytest.raises(StartError, match="4 problems") as refusal:
        parse_serve_arguments({"api_key": "k", "headless": True, "prot": 1, "dtype": "half"})
    assert {"--headless", "--prot", "--dtype"} <= set(flags_in(str(refusal.value)))


def test_data_parallel_ranks_that_would_share_experts_are_refused(run, tmp_path):
    (tmp_path / "config.yaml").write_text(json.dumps({"data-parallel-size": 8}))
    config = f"--config {tmp_path / 'config.yaml'}"
    for size in ("--data-parallel-size=8", "-dp 8", config):
        assert "use --replicas 8" in run(f"{size} --enable-expert-parallel")
        assert run(size).replicas == 8
    assert run(f"{config} --replicas 8 --enable-expert-parallel").replicas == 8
