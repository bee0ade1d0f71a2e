"""When a deployment gives up its replicas for the one that replaces it."""

from collections import Counter
from dataclasses import replace

import pytest

from podserve.cluster.config.parallel import make_parallel_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.runtime.placement.node_info import TPU_TYPE, NodeInfo
from podserve.cluster.runtime.placement.policy import worker_resources
from podserve.cluster.runtime.supervisor.rollout import SETTLE_SECONDS, Rollout
from podserve.cluster.runtime.supervisor.status import DeploymentStatus
from podserve.cluster.scheduler_service.replica_info import ReplicaInfo


def deployment(replicas: str, tpu="v6e-8", chips=8, **changes):
    """Each word is a replica: its state, and after an @ its host."""
    settings = parse_settings({"device": "cpu", "tpu": tpu, "tensor_parallel_size": chips})
    infos = tuple(
        ReplicaInfo(id, 1, state, nodes=tuple(host))
        for id, (state, _, host) in enumerate(word.partition("@") for word in replicas.split())
    )
    has_served = any(info.state == "ready" for info in infos)
    config = make_parallel_config(settings)
    status = DeploymentStatus("name", config, infos, len(infos), {}, None, has_served, True)
    return replace(status, **changes)


def nodes_under(*deployments, hosts="abc"):
    used = Counter()
    for each in deployments:
        for node in (node for info in each.replicas for node in info.nodes):
            used[node] += worker_resources(each.parallel_config)["TPU"]
    labels = {TPU_TYPE: deployment("").parallel_config.tpu.ray_type}
    return {host: NodeInfo(host, labels, {"TPU": 8}, {"TPU": 8 - used[host]}) for host in hosts}


def settled_limit(old, new, hosts="abc", limit=None):
    rollout = Rollout(old.parallel_config, limit)
    for now in (0, SETTLE_SECONDS):
        rollout.follow(new, old, nodes_under(old, new, hosts=hosts), now)
    return rollout.limit


@pytest.mark.parametrize(
    ("old", "new", "limit"),
    [
        ("ready@a ready@b ready@c", "waiting waiting waiting", 2),
        ("ready@a ready@b", "starting@c waiting waiting", 2),
        ("ready@a ready@b", "failed@c waiting waiting", 2),
        ("ready@a ready@b", "ready@c waiting waiting", 1),
        ("ready@a", "ready@c ready@b waiting", 0),
        # A host is free, which the new deployment has yet to take.
        ("ready@a ready@b", "waiting waiting waiting", 2),
        ("ready@a ready@b", "ready@c", 0),
        # The old one would compete for the hosts that it frees.
        ("ready@a ready@b waiting", "starting@c waiting", 2),
    ],
)
def test_a_replica_goes_only_when_all_new_ones_are_warm_and_the_next_needs_its_host(
    old, new, limit
):
    assert settled_limit(deployment(old), deployment(new)) == limit


def test_as_many_small_replicas_go_as_a_large_one_needs_and_all_from_one_host():
    old = deployment("ready@a ready@a ready@b ready@b", chips=4)
    assert settled_limit(old, deployment("waiting waiting"), hosts="ab") == 2


def test_no_replica_goes_for_a_deployment_that_could_not_use_its_host():
    old = deployment("ready@a ready@b ready@c")
    assert settled_limit(old, deployment("waiting", tpu="v5e-8")) == 3


def test_replicas_auto_takes_one_host_after_the_other():
    old, new = deployment("ready@a ready@b"), deployment("ready@c", target=None)
    assert settled_limit(old, new) == 1


def test_no_further_replica_goes_while_one_leaves_or_its_host_still_looks_busy():
    old, new = deployment("ready@a ready@b ready@c"), deployment("waiting waiting waiting")
    assert settled_limit(old, new, limit=2) == 2

    rollout, left = Rollout(old.parallel_config, 2), deployment("ready@a ready@b")
    rollout.follow(new, left, nodes_under(old), 0)
    rollout.follow(new, left, nodes_under(left), 1)
    rollout.follow(new, left, nodes_under(old), SETTLE_SECONDS + 1)
    assert rollout.limit == 2


def test_a_deployment_that_never_served_gives_up_everything():
    assert settled_limit(deployment("starting@a"), deployment("starting@b")) == 0


def test_the_limit_is_lifted_and_the_cause_kept_when_the_successor_fails():
    rollout = Rollout(deployment("").parallel_config, 0)
    rollout.set_failed("new", "The weights are cut.")
    rollout.set_failed("new", None)
    assert rollout.limit is None and rollout.info.detail.endswith("The weights are cut.")
