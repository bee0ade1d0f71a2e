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
    assert len(cluster.actors("/supervisor")) == 1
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
