"""One replica whose layers are split over two CPU nodes, through the faults of either."""

import contextlib
import os
import re
import signal

import pytest

from tests.support import faults
from tests.support.batches import read_rows, request, write_lines
from tests.support.engine import random_ids
from tests.support.faults import PATIENCE, pids, rigged, wait_for, wait_until_ready
from tests.support.launcher import flags, podserve
from tests.support.models import tiny_model
from tests.support.pictures import chat, draw
from tests.support.ray_cluster import ray_cluster
from tests.support.streams import Stream
from tests.support.vision_models import reference_answer, tiny_idefics3

pytestmark = pytest.mark.long

STEP_TIMEOUT = 8
DECODING, PREFILLING = random_ids(9), random_ids(400)


@pytest.fixture(scope="module")
def cluster():
    """The workers' nodes come last, so that no other part goes with them."""
    with ray_cluster() as cluster:
        cluster.add_cpu_node(0)
        yield cluster


@pytest.fixture(scope="module")
def running(cluster):
    """In the first start, one host dies while the two warm up."""
    changes = {"enforce_eager": False, "max_num_seqs": 2, "enable_prefix_caching": False}
    settings = flags(**faults.SMALL | changes, nnodes=2, step_timeout=STEP_TIMEOUT, port=0)
    (cluster.rig / "doomed").write_text("model")
    with podserve("serve", tiny_model(), *settings, env=cluster.env) as command:
        command.wait_for_output("Replica 0 waits for 2 free CPUs")
        wait_for(lambda: cluster.actors("#ingress#"), "the ingress")
        for _ in range(2):
            cluster.add_cpu_node(1)
        yield command, command.server()


@contextlib.contextmanager
def streaming(cluster, server):
    """The block runs while one stream decodes and another's prompt is half computed."""
    bodies = [faults.greedy_body(DECODING, 60), faults.greedy_body(PREFILLING, 4)]
    with rigged(cluster, "slow"):
        streams = [Stream(server, bodies[0]).wait_until_flowing(), Stream(server, bodies[1])]
        wait_for(lambda: faults.busiest(server)["running"] == 2, "the second request")
        count = len(streams[0].arrivals)
        wait_for(lambda: len(streams[0].arrivals) > count + 1, "a chunk of its prompt")
        assert not streams[1].arrivals and not streams[0].has_ended
        yield
    for stream in streams:
        faults.assert_equals_transformers(server, tiny_model(), stream)


@contextlib.contextmanager
def one_failover(cluster, server):
    """Gives the workers. The replica then fails once, blames no request and compiles nothing."""
    (before,) = wait_until_ready(server, 1)
    failovers = server.metric("podserve:failovers_total")
    compiled = server.metric("podserve:programs_total", source="compiled")
    loaded = server.metric("podserve:programs_total", source="loaded")
    with streaming(cluster, server):
        yield before["workers"]
    (after,) = wait_until_ready(server, 1)
    assert not pids([before]) & pids([after])
    assert {actor["pid"] for actor in cluster.actors("/worker-")} == pids([after])
    assert server.metric("podserve:failovers_total") == failovers + 1
    assert server.metric("podserve:programs_total", source="compiled") == compiled
    assert server.metric("podserve:programs_total", source="loaded") > loaded
    assert server.metric("podserve:compilations_after_warmup_total") == 0
    assert server.metric("podserve:poison_requests_total") == server.status()["suspects"] == 0


def test_a_death_in_the_first_warm_up_is_named_and_the_start_is_tried_again(running):
    command, server = running
    (failure,) = re.findall("podserve: Replica 0 failed.*", command.output())
    assert "died. Rebuilding it" in failure
    (replica,) = wait_until_ready(server, 1)
    assert len({worker["node"] for worker in replica["workers"]}) == 2


@pytest.mark.parametrize("rank", [0, 1])
def test_streams_outlive_a_worker_s_process(cluster, running, rank):
    with one_failover(cluster, running[1]) as workers:
        os.kill(workers[rank]["pid"], signal.SIGKILL)


def test_streams_outlive_a_stopped_host(cluster, running):
    """The replica serves for long enough here to end its back-off, which shortens later tests."""
    _, server = running
    with one_failover(cluster, server) as workers:
        os.kill(workers[1]["pid"], signal.SIGSTOP)
    assert f"{STEP_TIMEOUT} s" in server.status()["failovers"][-1]["reason"]


@pytest.mark.parametrize("rank", [0, 1])
def test_streams_outlive_a_worker_s_node(cluster, running, rank):
    with one_failover(cluster, running[1]) as workers:
        cluster.remove_node(workers[rank]["node"])
        cluster.add_cpu_node(1)


def test_the_terminal_has_one_line_for_each_failure_and_nothing_of_gloo_or_xla(running):
    lines = [line for line in running[0].output().splitlines() if line.startswith("podserve: ")]
    expected = ("Computing in", "Replica 0", "A step failed")
    assert [line for line in lines if not any(text in line for text in expected)] == []
    assert sum("A step failed" in line for line in lines) <= sum("Rebuilding" in x for x in lines)
    assert not any(text in running[0].output() for text in ("[Gloo]", "Traceback", "pid="))


@pytest.mark.parametrize("actor", ["/supervisor", "/scheduler"])
def test_the_hosts_stay_joined_through_a_restart_of(cluster, running, actor):
    _, server = running
    before = pids(wait_until_ready(server, 1))
    with streaming(cluster, server):
        (victim,) = cluster.actors(actor)
        os.kill(victim["pid"], signal.SIGKILL)
    wait_for(lambda: cluster.actors(actor) not in ([], [victim]), "its successor")
    assert pids(wait_until_ready(server, 1)) == before


def test_a_batch_of_images_runs_on_two_stages_of_two_hosts_of_a_private_ray(tmp_path):
    model, output = tiny_idefics3(), tmp_path / "output.jsonl"
    chats = [chat(f"{n}.", draw(n, (64, 64)), "What is this?") for n in range(3)]
    body = {"max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    lines = [
        request(str(n), "/v1/chat/completions", messages=c, **body) for n, c in enumerate(chats)
    ]
    files = ["-i", write_lines(tmp_path / "input.jsonl", lines), "-o", output]
    settings = flags(**faults.SMALL, nnodes=4, pipeline_parallel_size=2)
    with podserve("batch", model, *files, *settings) as command:
        assert command.process.wait(PATIENCE) == 0
    rows = sorted(read_rows(output), key=lambda row: row["custom_id"])
    found = [row["response"]["body"]["choices"][0]["token_ids"] for row in rows]
    assert found == [reference_answer(model, messages, 8).tokens for messages in chats]
