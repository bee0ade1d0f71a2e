"""Load adds and removes replicas on a Ray cluster, and no client can tell."""

import pytest

from tests.support import faults
from tests.support.clients import Clients
from tests.support.faults import SEEDED, replicas, restart, rigged, wait_for, wait_until_ready
from tests.support.launcher import flags, podserve
from tests.support.models import tiny_model
from tests.support.streams import Stream

pytestmark = pytest.mark.long

BODIES = [SEEDED | {"seed": seed, "max_tokens": 24} for seed in range(16)]


def test_load_takes_it_from_1_to_3_replicas_and_back_and_from_0(cluster):
    hosts = [cluster.add_tpu_host("v6e-1", name) for name in "abc"]
    settings = faults.SMALL | {"device": "cpu", "tpu": "v6e-1", "port": 0, "shutdown_timeout": 2}
    settings |= {"min_replicas": 0, "max_replicas": 3, "scale_down_delay": 15}
    with podserve("serve", tiny_model(), *flags(**settings), env=cluster.env) as command:
        server = command.server()
        long_body = SEEDED | {"max_tokens": 400}
        references = [faults.undisturbed(server, [body])[0] for body in BODIES]
        (long_reference,) = faults.undisturbed(server, [long_body])
        assert len(replicas(server)) == 1

        with rigged(cluster, "slow"):
            with Clients(server, BODIES) as clients:
                wait_until_ready(server, 3)
                wait_for(lambda: all(each["running"] for each in replicas(server)), "three at work")
                workers = faults.pids(replicas(server))
                restart(server, "supervisor")
                assert faults.pids(wait_until_ready(server, 3)) == workers
            # They run on two replicas and outlast the delay, so one is handed over.
            streams = [Stream(server, long_body).wait_until_flowing() for _ in range(2)]
            assert sorted(each["running"] for each in replicas(server))[-2:] == [1, 1]
            wait_for(lambda: [each["running"] for each in replicas(server)] == [2], "one replica")
        faults.assert_unchanged(streams, [long_reference] * 2)
        expected = [references[stream.body["seed"]] for stream in clients.streams]
        faults.assert_unchanged(clients.streams, expected)

        wait_for(lambda: server.status()["replicas"] == [], "no replica")
        wait_for(lambda: not cluster.actors("/worker-"), "no worker")
        assert not [group for group in cluster.reserved() if "TPU" in group[0]]
        assert server.get("/health").ok
        for name in ("failovers_total", "resumed_requests_total", "request_failure_total"):
            assert server.metric(f"podserve:{name}") == 0

        restart(server, "scheduler")
        faults.wait_for_health(server, 200)
        with podserve("status", "--url", server.url) as status:
            status.wait_for_output("(?s)on standby.*Autoscaling from 0 to 3 replicas.*target 0")
        with rigged(cluster, "stuck"):
            stream = Stream(server, BODIES[0])
            wait_for(lambda: stream.keep_alives and replicas(server, "starting"), "a keep-alive")
            assert server.get("/health").ok
        faults.assert_unchanged([stream], references[:1])
        assert server.status()["failovers"] == []
        assert "Scaling from 0 to 1 replicas" in command.output()
        assert "failed" not in command.output()
    for host in hosts:
        cluster.remove_node(host)
