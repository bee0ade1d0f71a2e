"""Each kind of fault, against one server with real workers on fake TPU hosts."""

import contextlib
import itertools
import json
import os
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import psutil
import pytest

from podserve.protos.handshake import GRPC_OPTIONS, PROTOCOL
from podserve.protos.handshake_pb2 import Hello
from podserve.protos.worker_pb2 import ToWorker
from podserve.protos.worker_pb2_grpc import WorkerStub
from tests.support import faults
from tests.support.dialogues import ChatDialogue, MessagesDialogue, ResponsesDialogue
from tests.support.faults import (
    PATIENCE,
    PLAIN,
    assert_unchanged,
    busiest,
    pids,
    replicas,
    rigged,
    wait_for,
    wait_for_health,
    wait_until_ready,
)
from tests.support.launcher import flags, podserve
from tests.support.models import tiny_model
from tests.support.streams import Stream

STEP_TIMEOUT = 8
MAX_QUEUED = 6


class Deployment:
    """`--replicas auto` on hosts of one chip, so that there is one replica for each host."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.hosts = []
        self._names = (f"slice-{number}" for number in itertools.count())

    def add_host(self):
        self.hosts.append(self.cluster.add_tpu_host("v6e-1", next(self._names)))

    def remove_host(self, host):
        self.hosts.remove(host)
        self.cluster.remove_node(host)

    def with_replicas(self, count):
        while len(self.hosts) < count:
            self.add_host()
        while len(self.hosts) > count:
            self.remove_host(self.hosts[-1])
        wait_until_ready(self.server, count)
        return self.server

    @contextlib.contextmanager
    def streaming(self, references=None):
        """The block runs while the streams are under way. Then they must end as if undisturbed."""
        references = references or self.references
        with rigged(self.cluster, "slow"):
            streams = [Stream(self.server, reference.body) for reference in references]
            for stream in streams:
                stream.wait_until_flowing()
            wait_for(lambda: len(streams[0].arrivals) >= 10, "some tokens")
            assert not any(stream.has_ended for stream in streams)
            yield streams
        assert_unchanged(streams, references)


@pytest.fixture(scope="module")
def deployment(cluster):
    deployment = Deployment(cluster)
    deployment.add_host()
    settings = flags(
        **faults.SMALL,
        tpu="v6e-1",
        device="cpu",
        replicas="auto",
        ingress_replicas=2,
        step_timeout=STEP_TIMEOUT,
        max_queued_requests=MAX_QUEUED,
        port=0,
    )
    with podserve("serve", tiny_model(), *settings, env=cluster.env) as deployment.command:
        server = deployment.server = deployment.command.server()
        deployment.references = faults.undisturbed(server, faults.stateful_requests(server))
        deployment.plain = faults.undisturbed(server, [PLAIN])
        yield deployment
    for host in deployment.hosts:
        cluster.remove_node(host)
    cluster.wait_until_empty()


def has_ended(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def test_the_ingress_and_the_scheduler_stay_off_tpu_hosts(deployment, cluster):
    server = deployment.with_replicas(1)
    assert server.status()["scheduler"]["node"] == cluster.cpu_node
    assert [actor["node"] for actor in cluster.actors("/supervisor")] == [cluster.cpu_node]
    ingresses = cluster.actors("#ingress#")
    assert len(ingresses) == 2
    assert {actor["node"] for actor in ingresses} <= {cluster.head, cluster.cpu_node}


@pytest.mark.parametrize(
    "given", [None, "mine", "", "Z\xfcrich", "x" * 300], ids=lambda x: f"{x!r:.9}"
)
def test_a_reply_has_one_request_id_and_the_terminal_gets_its_line(deployment, given):
    server = deployment.with_replicas(1)
    body, headers = {"prompt": "a", "max_tokens": 1}, {"x-request-id": given}
    response = server.http.post(f"{server.url}/v1/completions", json=body, headers=headers)
    request_id = response.headers["x-request-id"]
    assert response.status_code == 200
    assert request_id == "mine" if given == "mine" else uuid.UUID(request_id)
    wait_for(lambda: request_id in [line["request_id"] for line in server.log_lines()], "it", 60)


def test_streams_wait_for_the_only_replica_and_resume(deployment, cluster):
    server = deployment.with_replicas(1)
    with deployment.streaming() as streams, rigged(cluster, "stuck"):
        os.kill(*pids([busiest(server)]), signal.SIGKILL)
        wait_for_health(server, 503)
        wait_for(lambda: all(stream.keep_alives >= 2 for stream in streams), "keep-alives")
        assert server.get("/health").status_code == 503
        wait_for(lambda: replicas(server)[0]["detail"] == "Loading weights 1/7", "its progress")
    wait_for_health(server, 200)
    deployment.command.wait_for_output(r"Replica 0 is ready, \d+ s after it failed")
    assert replicas(server)[0]["detail"] == ""
    assert [reference.finish_reason for reference in deployment.references[2:]] == ["stop"] * 2


@pytest.mark.slow
def test_the_status_says_why_a_rebuild_was_refused(deployment, cluster):
    server = deployment.with_replicas(1)
    with rigged(cluster, "refusal", "The weights have changed."):
        os.kill(*pids(replicas(server)), signal.SIGKILL)
        wait_for(lambda: "The weights have changed." in replicas(server)[0]["detail"], "the cause")
    wait_until_ready(server, 1)


def test_a_worker_loads_with_all_cores_of_its_host(deployment, cluster):
    (pid,) = pids(replicas(deployment.with_replicas(1)))
    seen = json.loads((cluster.rig / f"{pid}.json").read_text())
    assert seen["threads"] == len(os.sched_getaffinity(0))


def test_a_slice_that_joins_later_is_taken_in(deployment):
    (first,) = replicas(deployment.with_replicas(1))
    both = replicas(deployment.with_replicas(2))
    assert [replica["workers"][0]["node"] for replica in both] == deployment.hosts
    assert both[0]["workers"] == first["workers"]


def test_a_killed_workers_requests_move_and_it_is_rebuilt(deployment, cluster):
    server = deployment.with_replicas(2)
    resumed = server.metric("podserve:resumed_requests_total")
    failovers = server.metric("podserve:failovers_total")
    # The rebuild is held up until the streams have ended, so the other replica finished them.
    with rigged(cluster, "stuck"), deployment.streaming():
        victim = busiest(server)
        os.kill(*pids([victim]), signal.SIGKILL)
    assert server.metric("podserve:resumed_requests_total") == resumed + victim["running"]
    assert server.metric("podserve:failovers_total") == failovers + 1
    rebuilt = next(each for each in wait_until_ready(server, 2) if each["id"] == victim["id"])
    assert rebuilt["epoch"] > victim["epoch"]
    deployment.command.wait_for_output(f"Replica {victim['id']} failed: .*Rebuilding")


@pytest.mark.slow
def test_every_protocol_gives_a_chat_s_answer_through_a_worker_s_death(deployment, cluster):
    server = deployment.with_replicas(1)
    city = {"type": "string", "pattern": "^([a-m]{3}-[n-z]{2}:){40}$"}
    parameters = {"type": "object", "properties": {"city": city}, "required": ["city"]}

    def ask(protocol, stream, calls):
        dialogue = protocol(server, parameters=parameters if calls else None, is_forced=calls)
        return dialogue.say("Go.").ask(stream, max_tokens=300, seed=7, ignore_eos=not calls)

    cases = [(ResponsesDialogue, True, True), (ResponsesDialogue, False, False)]
    cases += [(MessagesDialogue, True, False), (MessagesDialogue, False, True)]
    expected = {calls: ask(ChatDialogue, False, calls) for calls in (False, True)}
    assert expected[False].text and expected[True].finish == "calls"
    resumed = server.metric("podserve:resumed_requests_total")
    with ThreadPoolExecutor(len(cases)) as pool:
        with rigged(cluster, "slow"):
            answers = [pool.submit(ask, *case) for case in cases]
            wait_for(lambda: replicas(server)[0]["running"] == len(cases), "all to run")
            enough = server.metric("vllm:generation_tokens_total") + 10 * len(cases)
            wait_for(lambda: server.metric("vllm:generation_tokens_total") > enough, "some tokens")
            os.kill(*pids(replicas(server)), signal.SIGKILL)
        assert [each.result() for each in answers] == [expected[calls] for *_, calls in cases]
    assert server.metric("podserve:resumed_requests_total") == resumed + len(cases)


@pytest.mark.parametrize("way", ["http", "ray"])
def test_status_shows_replicas_and_hosts(deployment, cluster, way):
    server = deployment.with_replicas(2)
    arguments = ["--url", f"{server.url}/v1"] if way == "http" else []
    with podserve("status", *arguments, env=cluster.env) as command:
        assert command.process.wait(PATIENCE) == 0
        rows = [line.split() for line in command.output().splitlines()]
    status = server.status()
    for replica in status["replicas"]:
        (worker,) = replica["workers"]
        start = [str(replica["id"]), "ready", str(replica["epoch"]), "0/4", "0%"]
        assert [*start, worker["node"][:8], worker["address"], str(worker["pid"])] in rows
    assert sum("ago" in row for row in rows) == len(status["failovers"])


def test_a_hung_worker_is_replaced_after_the_step_timeout(deployment):
    server = deployment.with_replicas(2)
    with deployment.streaming(deployment.plain):
        (victim,) = pids([busiest(server)])
        os.kill(victim, signal.SIGSTOP)
    wait_for(lambda: has_ended(victim), "the hung process to be killed")
    assert f"{STEP_TIMEOUT} s" in server.status()["failovers"][-1]["reason"]


# gRPC gives up on an unanswered ping after a minute.
@pytest.mark.parametrize("seconds", [STEP_TIMEOUT + 1, pytest.param(70, marks=pytest.mark.long)])
def test_a_stall_of_the_scheduler_is_no_hang(deployment, seconds):
    server = deployment.with_replicas(2)
    before = pids(replicas(server))
    with deployment.streaming(deployment.plain):
        scheduler = server.status()["scheduler"]["pid"]
        os.kill(scheduler, signal.SIGSTOP)
        time.sleep(seconds)
        os.kill(scheduler, signal.SIGCONT)
    assert pids(replicas(server, "ready")) == before


def test_a_new_scheduler_takes_over_the_warm_workers(deployment):
    server = deployment.with_replicas(2)
    before = pids(replicas(server))
    with deployment.streaming():
        scheduler = server.status()["scheduler"]["pid"]
        os.kill(scheduler, signal.SIGKILL)
    assert pids(wait_until_ready(server, 2)) == before
    assert server.status()["scheduler"]["pid"] != scheduler
    assert server.metric("podserve:resumed_requests_total") == len(deployment.references)


def test_a_new_supervisor_takes_its_workers_back(deployment, cluster):
    server = deployment.with_replicas(2)
    before, scheduler = replicas(server), server.status()["scheduler"]
    with deployment.streaming(deployment.plain):
        (supervisor,) = cluster.actors("/supervisor")
        assert server.status()["supervisor"] == {key: supervisor[key] for key in ("pid", "node")}
        os.kill(supervisor["pid"], signal.SIGKILL)
        deployment.command.wait_for_output("takes its workers back")
    assert pids(wait_until_ready(server, 2)) == pids(before)
    assert server.status()["scheduler"] == scheduler
    assert len(cluster.actors("/worker-")) == 2
    (successor,) = cluster.actors("/supervisor")
    wait_for(lambda: server.status()["supervisor"]["pid"] == successor["pid"], "its status")


def test_a_killed_ingress_drops_only_its_own_connections(deployment, cluster):
    server = deployment.with_replicas(2)
    wait_for(lambda: len(cluster.actors("#ingress#")) == 2, "both ingress replicas")
    with rigged(cluster, "slow"):
        # Serve gives each request to the replica that has fewer.
        streams = [Stream(server, PLAIN).wait_until_flowing() for _ in range(4)]
        victim, _ = cluster.actors("#ingress#")
        os.kill(victim["pid"], signal.SIGKILL)

        def only_the_survivors_run():
            response = server.get("/status")
            left = sum(not stream.has_ended for stream in streams)
            return left < 4 and response.ok and response.json()["running"] == left

        wait_for(only_the_survivors_run, "the dropped requests to be cancelled")
        survivors = [stream for stream in streams if not stream.has_ended]
    assert survivors
    assert_unchanged(survivors, deployment.plain * len(survivors))
    wait_for(lambda: server.metric("vllm:kv_cache_usage_perc") == 0, "free pages")
    wait_for(lambda: len(cluster.actors("#ingress#")) == 2, "a new ingress replica")


def test_overload_gets_429_while_health_and_metrics_answer(deployment, cluster):
    server = deployment.with_replicas(2)
    room = 2 * faults.SMALL["max_num_seqs"] + MAX_QUEUED
    references = faults.undisturbed(server, [PLAIN | {"max_tokens": 80}])
    with rigged(cluster, "slow"):
        streams = [Stream(server, references[0].body) for _ in range(room + 10)]
        wait_for(lambda: sum(stream.has_ended for stream in streams) >= 10, "the refusals")
        assert server.get("/health").status_code == server.get("/metrics").status_code == 200
    refused = [stream for stream in streams if stream.join().status == 429]
    assert 10 <= len(refused) <= len(streams) - MAX_QUEUED
    assert all(int(stream.error["headers"]["Retry-After"]) > 0 for stream in refused)
    served = [stream for stream in streams if stream not in refused]
    assert_unchanged(served, references * len(served))


def test_a_call_without_the_secret_is_refused(deployment):
    server = deployment.with_replicas(2)
    before = replicas(server)
    address = before[0]["workers"][0]["address"]
    with grpc.insecure_channel(address, GRPC_OPTIONS) as channel:
        call = WorkerStub(channel).Run(iter([ToWorker(hello=Hello(protocol=PROTOCOL))]))
        with pytest.raises(grpc.RpcError, match="lacks this cluster's secret"):
            next(call)
    assert pids(replicas(server, "ready")) == pids(before)


def test_a_request_that_crashes_workers_is_refused(deployment, cluster):
    server = deployment.with_replicas(2)
    poison = [101, 102, 103, 104, 105]
    request = {"model": server.model, "prompt": poison, "max_tokens": 4}
    with rigged(cluster, "poison", json.dumps(poison)):
        with deployment.streaming(deployment.plain):
            poisoned = Stream(server, request)
            wait_for(lambda: len(replicas(server, "ready")) < 2, "the first crash")
        error = poisoned.join().error
        assert "crashed the workers" in str(error)
        before = pids(wait_until_ready(server, 2))
        with pytest.raises(openai.BadRequestError, match="crashed the workers"):
            server.client.completions.create(**request)
    assert pids(replicas(server, "ready")) == before
    assert server.metric("podserve:poison_requests_total") == 1


def test_a_vanished_nodes_requests_move_and_none_is_quarantined(deployment):
    server = deployment.with_replicas(2)
    denied = server.metric("podserve:poison_requests_total")
    with deployment.streaming():
        deployment.remove_host(busiest(server)["workers"][0]["node"])
    (left,) = wait_until_ready(server, 1)
    assert [left["workers"][0]["node"]] == deployment.hosts
    assert server.metric("podserve:poison_requests_total") == denied
    assert server.status()["suspects"] == 0


def test_a_drained_nodes_requests_move_while_it_still_runs(deployment, cluster):
    server = deployment.with_replicas(2)
    with deployment.streaming(deployment.plain) as (stream,):
        node = busiest(server)["workers"][0]["node"]
        cluster.drain_node(node)
        (left,) = wait_until_ready(server, 1)
        assert not stream.has_ended
    assert left["workers"][0]["node"] != node
    last = server.status()["failovers"][-1]
    assert (last["reason"], last["requests"]) == ("its node is draining", 1)
    deployment.remove_host(node)


def test_sigterm_finishes_open_requests_then_frees_the_cluster(deployment, cluster):
    """It ends the module's server, so it comes last."""
    server, command = deployment.with_replicas(1), deployment.command
    with deployment.streaming(deployment.plain):
        command.process.terminate()
        wait_for_health(server, 503)
        assert server.post("/v1/completions", **PLAIN).status_code == 503
        assert command.process.poll() is None
    assert command.process.wait(PATIENCE) == 0
    cluster.wait_until_empty()
    assert "Traceback" not in command.output()
    assert "ERROR" not in command.output().partition("Stopping once")[2]
