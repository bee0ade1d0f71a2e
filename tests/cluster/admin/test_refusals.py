"""Who may call the admin routes, where they may read, and what they refuse."""

import json
import os
import shutil

import pytest

from podserve.cluster.admin.allowed_paths import AllowedPaths
from podserve.cluster.api.admin.protocol import ADMIN_ROUTES
from podserve.protos.errors import StartError
from tests.support.adapters import tiny_adapter
from tests.support.admin import admin_deployment
from tests.support.models import tiny_model

LOAD, UPDATE = "/v1/load_lora_adapter", "/update_weights_from_disk"
GETS = ("/is_paused", "/server_info", "/weight_info")
OUTSIDE = "not under --allowed-weights-path"


async def statuses(deployment, **options):
    return {
        (await deployment.http.request("GET" if r in GETS else "POST", r, **options)).status_code
        for r in ADMIN_ROUTES
    }


@pytest.mark.asyncio
async def test_the_routes_are_absent_without_their_flag():
    async with admin_deployment(tiny_model(), enable_admin_api=False) as deployment:
        assert await statuses(deployment) == {404}
        assert "--enable-admin-api" in (await deployment.post("/pause")).text
        assert not (await deployment.get("/openapi.json"))["paths"].keys() & ADMIN_ROUTES


@pytest.mark.asyncio
@pytest.mark.parametrize("api_key", [None, "ordinary"])
async def test_only_the_admin_key_opens_them(api_key):
    async with admin_deployment(tiny_model(), api_key=api_key, admin_key="sesame") as deployment:
        http = deployment.http
        assert await statuses(deployment) == {401}
        assert await statuses(deployment, headers={"x-api-key": "ordinary"}) == {
            403 if api_key else 401
        }
        page = {"auth": ("", "sesame"), "headers": {"origin": "http://localhost"}}
        assert await statuses(deployment, **page) == {401}
        assert deployment.saved.state.revision == 1
        assert await statuses(deployment, auth=("", "sesame")) == {200, 400}
        http.headers["authorization"] = "Bearer sesame"
        assert (await deployment.post("/v1/completions", prompt="x", max_tokens=1)).is_success
        assert (await deployment.get("/openapi.json"))["paths"].keys() >= set(ADMIN_ROUTES)
        shown = (await http.get("/server_info")).text
        assert "sesame" not in shown
        assert "ordinary" not in shown
        assert "--enable-lora" in (await deployment.post(LOAD, lora_name="a", lora_path="/")).text
        assert "no --allowed-weights-path" in (await deployment.post(UPDATE, model_path="/")).text


@pytest.mark.asyncio
async def test_an_adapter_is_not_taken_from_the_cache_while_the_hub_is_down(empty_hub):
    folder = tiny_adapter(tiny_model(), 1)
    empty_hub.push("team/sql", {file.name: file.read_bytes() for file in folder.iterdir()})
    settings = {"enable_lora": True, "allowed_weights_path": "hf://team"}
    async with admin_deployment(tiny_model(), **settings) as deployment:
        body = {"lora_name": "sql", "lora_path": "team/sql", "load_inplace": True}
        assert (await deployment.post(LOAD, **body)).is_success
        empty_hub.is_down = True
        reply = await deployment.post(LOAD, **body)
        assert reply.status_code == 503 and "may not be its latest" in reply.text


@pytest.mark.asyncio
async def test_server_info_has_what_trl_reads(deployment):
    config = (await deployment.get("/server_info?config_format=json"))["vllm_config"]
    assert config["model_config"]["dtype"] == "torch.float32"
    assert config["model_config"]["logprobs_mode"] == "raw_logprobs"
    assert config["parallel_config"]["data_parallel_size"] == 1
    assert config["lora_config"] == {"max_loras": 1, "max_cpu_loras": 1, "max_lora_rank": 8}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def cut(path):
    path.write_bytes(path.read_bytes()[:-100])


def link_outside(path):
    path.unlink()
    path.symlink_to(path.parents[2] / "allowed-not" / path.parent.name / path.name)


def pipe(path):
    path.unlink()
    os.mkfifo(path)


def shard(name):
    def edit(path):
        path.unlink()
        (path.parent / "deep").symlink_to(path.parents[2] / "allowed-not/checkpoint")
        index = {"weight_map": {"lm_head.weight": name}}
        path.with_name("model.safetensors.index.json").write_text(json.dumps(index))

    return edit


@pytest.mark.asyncio
async def test_each_refusal_names_its_cause_and_changes_nothing(deployment, allowed):
    assert (await deployment.post(LOAD, lora_name="taken", lora_path=f"{allowed}/one")).is_success
    before, outside = deployment.saved.state, allowed.with_name("allowed-not")
    (allowed / "link").symlink_to(outside)

    def edited(source, name, edit):
        copy = shutil.copytree(source, allowed / f"copy-{len(os.listdir(allowed))}")
        (outside / copy.name).symlink_to(outside / source.name)
        edit(copy / name)
        return copy

    def adapter(path, **body):
        return LOAD, {"lora_name": "a", "lora_path": str(path), **body}

    def weights(path, **body):
        return UPDATE, {"model_path": str(path), **body}

    one, model, single = allowed / "one", allowed / "checkpoint", "model.safetensors"
    large = shutil.copytree(tiny_adapter(tiny_model(), r=16), allowed / "large")
    cases = [
        (adapter(outside / "one"), OUTSIDE),
        (adapter(allowed / "../allowed-not/one"), OUTSIDE),
        (adapter(allowed / "link/one"), OUTSIDE),
        (adapter("someone/adapter"), OUTSIDE),
        (adapter(f"{one}\0"), OUTSIDE),
        (adapter(allowed / ("x" * 300)), "xxx"),
        (adapter(edited(one, "adapter_model.safetensors", link_outside)), OUTSIDE),
        (adapter(edited(one, "adapter_config.json", pipe)), "not a regular file"),
        (adapter(edited(one, "adapter_model.safetensors", cut)), "adapter_model.safetensors"),
        (
            adapter(edited(one, "adapter_config.json", lambda p: edit_json(p, use_dora=True))),
            "DoRA",
        ),
        (adapter(large), "--max-lora-rank 8"),
        (adapter(allowed / "absent"), "no folder"),
        (adapter(one, lora_name="taken"), "loaded already"),
        (adapter(one, lora_name="base"), "a name of the base model"),
        (adapter(one, lora_name="a\nb"), "printable"),
        (adapter(one, lora_name=""), "empty"),
        ((LOAD, {"lora_name": "a"}), "lora_path is required"),
        (("/v1/unload_lora_adapter", {"lora_name": "a"}), "no adapter 'a'"),
        (("/pause?mode=later", {}), "mode"),
        (weights(outside / "checkpoint"), OUTSIDE),
        (weights(edited(model, single, link_outside)), OUTSIDE),
        (weights(edited(model, single, shard(f"deep/{single}"))), OUTSIDE),
        (
            weights(edited(model, single, shard(f"../../allowed-not/checkpoint/{single}"))),
            "outside",
        ),
        (weights(edited(model, single, cut)), single),
        (weights(edited(model, single, os.unlink)), "neither"),
        (weights(edited(model, "config.json", cut)), "not valid JSON"),
        (
            weights(edited(model, "config.json", lambda p: edit_json(p, num_hidden_layers=1))),
            "the number of layers is 1, not 2",
        ),
        (weights(edited(model, "config.json", lambda p: edit_json(p, rms_norm_eps=0.5))), "0.5"),
        (weights(one), "no config.json"),
        (weights(model, load_format="pt"), "only safetensors"),
        (weights(model, abort_all_requests=True), "/pause?mode=abort"),
    ]
    for (route, body), cause in cases:
        reply = await deployment.post(route, **body)
        assert (reply.status_code, cause in reply.text) == (400, True), (body, reply.text)
    deployment.worker.model.lora_error = "this host lacks the folder"
    reply = await deployment.post(LOAD, lora_name="a", lora_path=f"{allowed}/two")
    assert (reply.status_code, "lacks the folder" in reply.text) == (400, True)
    assert deployment.saved.state == before


PREFIXES = ["gs://bucket/runs/", "hf://acme", "hf://other/model", "https://host/runs"]


@pytest.mark.parametrize(
    "url",
    [
        *("gs://bucket/runs", "gs://bucket/runs/7", "https://host/runs/7?signature=a%2Fb"),
        *("hf://acme/any", "acme/any", "other/model", "hf://other/model@main/step-7"),
    ],
)
def test_a_url_under_a_prefix_is_allowed(url):
    assert AllowedPaths(PREFIXES).resolve(url).endswith(url)


@pytest.mark.parametrize(
    "url",
    [
        *("gs://bucket/runs2", "gs://bucket2/runs", "s3://bucket/runs", "gs://bucket/runs/../x"),
        *("gs://bucket/runs?x/y", "https://host/runs/%2e%2e/x", "https://host/runs/..\\x"),
        *("https://host/runs?x::file:///x", "zip://a::gs://bucket/runs", "https://host@evil/runs"),
        *("acme2/any", "other/model2", "hf://datasets/acme/any", "acme/../x", "file:///runs"),
    ],
)
def test_any_other_url_is_refused(url):
    with pytest.raises(StartError, match=OUTSIDE):
        AllowedPaths(PREFIXES).resolve(url)
