"""Another model takes the place of one that serves, on a Ray cluster with no spare slice."""

import os
import signal

import pytest

from podserve.cluster.runtime.network import free_port
from tests.support import faults
from tests.support.clients import Clients
from tests.support.faults import SEEDED, rigged, wait_for, wait_until_ready
from tests.support.launcher import podserve
from tests.support.models import tiny_model
from tests.support.server import Server

pytestmark = pytest.mark.long

BODIES = [SEEDED | {"seed": seed, "max_tokens": 24, "model": "llm"} for seed in range(4)]
ARGS = faults.SMALL | {"device": "cpu", "tpu": "v6e-1", "served_model_name": "llm"}


@pytest.fixture
def server(cluster):
    """Serve runs, and the test adds hosts to `cluster.hosts`."""
    port, cluster.hosts = free_port(), []
    cluster.start_serve(port)
    yield Server(f"http://127.0.0.1:{port}", "llm")
    cluster.shut_down_serve()
    cluster.wait_until_empty()
    for host in cluster.hosts:
        cluster.remove_node(host)


def start(cluster, server, count):
    cluster.hosts += [cluster.add_tpu_host("v6e-1", f"slice-{n}") for n in range(count)]
    cluster.deploy(ARGS | {"model": str(tiny_model()), "replicas": count})
    wait_for(lambda: cluster.application_status()["status"] == "RUNNING", "the first deployment")
    wait_until_ready(server, count)
    return texts(server)


def texts(server):
    return [stream.text for stream in faults.undisturbed(server, BODIES)]


def models_of(streams, **references):
    """The model that wrote all of each stream's text."""
    assert all(stream.is_complete for stream in streams), [s.error for s in streams if s.error]
    names = {(seed, t): name for name, found in references.items() for seed, t in enumerate(found)}
    assert len(names) == len(references) * len(BODIES), "the models cannot be told apart"
    return [names[stream.body["seed"], stream.text] for stream in streams]


def deployments(server):
    response = server.get("/status")
    return [response.json(), *response.json()["other_deployments"]] if response.ok else []


def num_ready(status):
    return sum(replica["state"] == "ready" for replica in status["replicas"])


def test_one_replica_after_the_other_is_replaced_and_no_request_fails(cluster, server):
    old_texts, other = start(cluster, server, 3), tiny_model("qwen2")
    old, seen = server.status()["deployment"], []

    def look():
        found = {each["deployment"] == old: num_ready(each) for each in deployments(server)}
        seen.append((found.get(True, 0), found.get(False, 0)))
        return seen[-1]

    with rigged(cluster, "slow", "0.05"), Clients(server, BODIES) as clients:
        with rigged(cluster, "bad", str(other)):
            cluster.deploy(ARGS | {"model": str(other), "replicas": 3})
            wait_for(
                lambda: look() and cluster.application_status()["status"] == "DEPLOY_FAILED", ""
            )
            assert "These weights are bad." in cluster.application_status()["details"]
            wait_for(lambda: look() and len(cluster.actors("/supervisor")) == 1, "its end")
            wait_for(lambda: look() == (3, 0), "the old replicas")
        assert server.status()["rollout"]["state"] == "failed"
        assert "These weights are bad." in server.status()["rollout"]["detail"]
        assert min(seen) == (2, 0)
        before = len(clients.streams)

        cluster.deploy(ARGS | {"model": str(other), "replicas": 3, "step_timeout": 61})
        wait_for(lambda: look()[1] and len(deployments(server)) == 2, "both deployments")
        with rigged(cluster, "stuck"):
            served = server.metric("vllm:generation_tokens_total", deployment=old)
            wait_for(
                lambda: server.metric("vllm:generation_tokens_total", deployment=old) > served,
                "the old replicas to serve beside the new one",
            )
            with podserve("status", "--url", server.url) as status:
                status.wait_for_output(f"(?s)It replaces {old}.*{old}: .* replaces it, and has")
        for actor in cluster.actors("/supervisor"):
            os.kill(actor["pid"], signal.SIGKILL)
        wait_for(lambda: look() == (0, 3) and len(deployments(server)) == 1, "the new replicas")

    assert min(map(sum, seen)) == 2
    models = models_of(clients.streams, old=old_texts, new=texts(server))
    assert set(models[:before]) == {"old"} and models[-1] == "new"
    wait_for(lambda: len(cluster.actors("/supervisor")) == 1, "the end of the others")
    assert server.status()["failovers"] == []
    wait_for(lambda: server.status()["rollout"] is None, "the end of the update")


def test_with_one_slice_requests_wait_and_the_old_model_returns_if_the_new_one_fails(
    cluster, server
):
    old_texts, other = start(cluster, server, 1), tiny_model("qwen2")
    old, workers = server.status()["deployment"], faults.pids(faults.replicas(server))

    with rigged(cluster, "slow", "0.05"), Clients(server, BODIES) as clients:
        with rigged(cluster, "bad", str(other)):
            cluster.deploy(ARGS | {"model": str(other)})
            wait_for(lambda: faults.pids(faults.replicas(server, "ready")) - workers, "a rebuild")
        status = server.status()
        assert (status["deployment"], status["rollout"]["state"]) == (old, "failed")
        before = len(clients.streams)
        wait_for(lambda: len(clients.streams) > before + len(BODIES), "answers")

        cluster.deploy(ARGS | {"model": str(other), "max_num_seqs": 3})
        wait_for(lambda: [e["deployment"] == old for e in deployments(server)] == [False], "it")
        wait_until_ready(server, 1)

    models = models_of(clients.streams, old=old_texts, new=texts(server))
    assert set(models[: before + len(BODIES)]) == {"old"} and models[-1] == "new"
    wait_for(lambda: len(cluster.actors("/supervisor")) == 1, "the end of the others")
