"""Adapters and updates on a real Ray, against PEFT and transformers, while its parts are killed."""

import gzip
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import faults
from tests.support.adapters import adapted_logprobs, tiny_adapter
from tests.support.faults import pids, replicas, wait_for, wait_until_ready
from tests.support.launcher import launch
from tests.support.models import UNOPTIMIZED, tiny_model
from tests.support.ray_cluster import rigging
from tests.support.streams import Stream

pytestmark = pytest.mark.slow

PROMPT = list(range(30, 50))
BODY = faults.greedy_body(PROMPT, 40) | {"return_tokens_as_token_ids": True}


def perturbed(folder):
    shutil.copytree(tiny_model(), folder)
    noise = torch.Generator().manual_seed(1)
    tensors = load_file(folder / "model.safetensors")
    changed = {k: v + 0.1 * torch.randn(v.shape, generator=noise) for k, v in tensors.items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})
    return folder


def call(server, route, **body):
    reply = server.post(route, **body)
    assert reply.status_code == 200, reply.text
    return reply


def assert_greedy(stream, adapter, *versions):
    """Each version is a checkpoint, and the position in the output at which it took over."""
    assert stream.join().is_complete, stream.error
    tokens = [int(token.removeprefix("token_id:")) for token in stream.tokens]
    assert len(tokens) == stream.body["max_tokens"]
    expected = []
    for checkpoint, start in versions:
        rows = adapted_logprobs(checkpoint, adapter, PROMPT + tokens[:-1])[-len(tokens) :]
        expected[start:] = rows[start:]
    rows = torch.stack(expected)
    assert stream.logprobs == pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=1e-3)
    assert stream.logprobs == pytest.approx(rows.amax(1).tolist(), abs=1e-3)


def frozen_streams(server, names):
    streams = [Stream(server, BODY | {"model": name}) for name in names]
    for stream in streams:
        stream.wait_until_flowing()
    call(server, "/pause?mode=keep")
    assert server.status()["running"] + server.status()["waiting"] == len(names)
    return streams


def test_every_part_comes_back_with_the_present_adapters_and_weights(tmp_path):
    old, new = tiny_model(), perturbed(tmp_path / "new")
    launched = shutil.copytree(old, tmp_path / "launched")
    adapters = {"base": None, "first": tiny_adapter(old, 1), "second": tiny_adapter(old, 2, r=8)}
    with launch(
        launched,
        env={"PODSERVE_ADMIN_KEY": "none", **rigging(tmp_path), **UNOPTIMIZED},
        **faults.SMALL,
        served_model_name="base",
        enable_lora=True,
        max_loras=2,
        lora_modules=f"first={adapters['first']}",
        enable_admin_api=True,
        allowed_weights_path=tmp_path,
        profile_dir=tmp_path / "profiles",
    ) as server:
        second = shutil.copytree(adapters["second"], tmp_path / "second")
        call(server, "/v1/load_lora_adapter", lora_name="second", lora_path=str(second))
        (tmp_path / "slow").touch()
        streams = frozen_streams(server, adapters)
        (tmp_path / "slow").unlink()

        # The worker cannot answer the update, and dies in it. So does the supervisor.
        shutil.rmtree(launched)
        [worker] = pids(replicas(server))
        os.kill(worker, signal.SIGSTOP)
        with ThreadPoolExecutor() as pool:
            body = {"model_path": str(new), "weight_version": "v1"}
            updating = pool.submit(call, server, "/update_weights_from_disk", **body)
            wait_for(lambda: replicas(server, "updating"), "the update to begin")
            os.kill(worker, signal.SIGKILL)
            wait_for(lambda: replicas(server, "starting"), "a new worker")
            before = [len(stream.tokens) for stream in streams]
            os.kill(server.status()["supervisor"]["pid"], signal.SIGKILL)
            assert updating.result().json()["weight_version"] == "v1"

        scheduler = server.status()["scheduler"]["pid"]
        os.kill(scheduler, signal.SIGKILL)
        wait_for(
            lambda: server.status().get("scheduler", {}).get("pid", scheduler) != scheduler, "it"
        )
        wait_until_ready(server, 1)
        assert server.status()["paused"] == "keep"
        assert [len(stream.tokens) for stream in streams] == before
        call(server, "/resume")
        for stream, adapter, start in zip(streams, adapters.values(), before, strict=True):
            assert_greedy(stream, adapter, (old, 0), (new, start))

        # A grammar needs the tokenizer, which was in the folder that is gone.
        choice = {"structured_outputs": {"choice": ["yes"]}, "return_weight_versions": True}
        [answer] = server.complete(prompt="x", model="second", **choice)["choices"]
        assert (answer["text"], answer["weight_versions"][0]["version"]) == ("yes", "v1")

        # A worker that stays alive loads them in place.
        restored, worker = shutil.copytree(old, tmp_path / "restored"), pids(replicas(server))
        call(server, "/update_weights_from_disk", model_path=str(restored))
        assert_greedy(Stream(server, BODY), None, (old, 0))
        assert pids(replicas(server)) == worker
        assert server.get("/weight_info").json() == {"weight_version": "2"}

        assert server.post("/stop_profile").status_code == 400
        call(server, "/start_profile")
        server.complete(prompt="x", max_tokens=2)
        [profile] = call(server, "/stop_profile").json()["profiles"]
        [trace] = (tmp_path / "profiles").glob("*/replica-0-rank-0/plugins/profile/*/*.json.gz")
        assert profile.endswith(str(trace.parents[3]))
        assert b'"hlo_module"' in gzip.decompress(trace.read_bytes())
