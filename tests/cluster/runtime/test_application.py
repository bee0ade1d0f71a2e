"""The Serve application that `serve deploy` and KubeRay build, through an upgrade and its end."""

import os
import signal

import pytest

from podserve.cluster.runtime.network import free_port
from tests.support import faults
from tests.support.faults import PLAIN, pids, rigged, wait_for, wait_until_ready
from tests.support.models import greedy, tiny_model
from tests.support.server import Server
from tests.support.streams import Stream


def wait_until_serving(cluster, server, name):
    def serves():
        status = cluster.application_status()
        assert status["status"] != "DEPLOY_FAILED", status["details"]
        return (
            status["status"] == "RUNNING"
            and server.get("/v1/models").json()["data"][0]["id"] == name
        )

    wait_for(serves, f"{name} to be served")


@pytest.mark.slow
def test_a_proxy_on_a_public_address_needs_a_key_whatever_the_arguments_say(cluster):
    # 0.0.0.0 would be open to this machine's network. To podserve, this spelling is public too.
    cluster.start_serve(free_port(), "127.1")
    cluster.deploy({"model": "/no/such/model", "device": "cpu", "host": "127.0.0.1"})
    wait_for(lambda: cluster.application_status()["status"] == "DEPLOY_FAILED", "the refusal")
    assert "anyone who can reach 127.1 " in cluster.application_status()["details"]
    cluster.shut_down_serve()
    cluster.wait_until_empty()


@pytest.mark.long
def test_changed_flags_get_new_workers_even_without_a_spare_slice(cluster):
    hosts = [cluster.add_tpu_host("v5p-16", "only", index) for index in range(2)]
    port, prompt = free_port(), list(range(10, 50))
    server = Server(f"http://127.0.0.1:{port}", "")
    args = faults.SMALL | {"model": str(tiny_model()), "device": "cpu", "tpu": "v5p-16"}
    cluster.start_serve(port)

    cluster.deploy(args | {"served-model-name": "old", "tensor-parallel-size": 4})
    wait_until_serving(cluster, server, "old")
    # Serve calls it running only after the warm-up.
    assert server.get("/health").ok
    old = pids(wait_until_ready(server, 1))

    changes = {"served-model-name": "new", "pipeline-parallel-size": 2, "recovery-timeout": 3}
    with rigged(cluster, "slow"):
        stream = Stream(server, PLAIN).wait_until_flowing()
        cluster.deploy(args | changes)
        wait_for(lambda: len(cluster.actors("/supervisor")) == 2, "a second supervisor")
    assert stream.join().is_complete
    wait_until_serving(cluster, server, "new")
    (replica,) = wait_until_ready(server, 1)
    assert [worker["node"] for worker in replica["workers"]] == hosts
    assert not old & pids([replica])
    wait_for(lambda: len(cluster.actors("/supervisor")) == 1, "the old deployment's end")
    text = server.complete(**PLAIN | {"prompt": prompt, "max_tokens": 8})["choices"][0]["text"]
    expected = server.post("/detokenize", tokens=greedy(tiny_model(), prompt, 8)).json()
    assert text == expected["prompt"]

    # With no replica left, a stream ends with an error event at --recovery-timeout.
    with rigged(cluster, "slow"), rigged(cluster, "stuck"):
        stream = Stream(server, PLAIN).wait_until_flowing()
        os.kill(replica["workers"][0]["pid"], signal.SIGKILL)
        assert "--recovery-timeout" in stream.join().error["message"]

        cluster.shut_down_serve()
        cluster.wait_until_empty()
    for host in hosts:
        cluster.remove_node(host)


@pytest.mark.long
def test_settings_that_shape_no_worker_restart_none(cluster, tmp_path):
    port = free_port()
    server = Server(f"http://127.0.0.1:{port}", "", api_key="sesame")
    args = faults.SMALL | {"model": str(tiny_model()), "device": "cpu", "max_num_seqs": 1}
    cluster.start_serve(port)
    cluster.deploy(args | {"served_model_name": "old"})
    wait_until_serving(cluster, server, "old")
    first, scheduler = pids(wait_until_ready(server, 1)), server.status()["scheduler"]
    references = faults.undisturbed(server, [faults.SEEDED])

    (tmp_path / "keys").write_text("sesame")
    args |= {"served_model_name": "new", "api_key_file": str(tmp_path / "keys")}
    args |= {"chat_template": "Q: {{ messages[0].content }}", "tool_call_parser": "hermes"}
    args |= {"max_queued_requests": 1, "step_timeout": 45, "recovery_timeout": 800}
    with rigged(cluster, "slow"):
        stream = Stream(server, faults.SEEDED).wait_until_flowing()
        cluster.deploy(args | {"replicas": 2})
        wait_until_serving(cluster, server, "new")
    faults.assert_unchanged([stream], references)
    both = pids(wait_until_ready(server, 2))
    assert first < both and server.status()["scheduler"] == scheduler
    assert server.http.get(f"{server.url}/status", headers={"authorization": ""}).status_code == 401
    tokens = server.post("/tokenize", messages=[{"role": "user", "content": "Hi"}]).json()["tokens"]
    assert server.post("/detokenize", tokens=tokens).json()["prompt"] == "Q: Hi"

    def check_settings():
        assert (pids(wait_until_ready(server, 2)), server.status()["model"]) == (both, "new")
        with rigged(cluster, "slow"):
            streams = [Stream(server, PLAIN).wait_until_flowing() for _ in range(2)]
            streams.append(Stream(server, PLAIN))
            wait_for(lambda: server.status()["waiting"], "a full queue")
            assert "--max-queued-requests is 1" in server.post("/v1/completions", **PLAIN).text
        assert all(stream.join().is_complete for stream in streams)

    check_settings()
    faults.restart(server, "supervisor")
    faults.restart(server, "scheduler")
    check_settings()

    cluster.deploy(args | {"served_model_name": "last"})
    wait_until_serving(cluster, server, "last")
    assert pids(wait_until_ready(server, 1)) == first
    assert server.status()["failovers"] == []
    cluster.shut_down_serve()
    cluster.wait_until_empty()
