import random
from collections import Counter
from dataclasses import replace

import pytest

from podserve.cluster.config.parallel import make_parallel_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.config.tpus import SLICES, find_slice
from podserve.cluster.runtime.placement.node_info import HOST_INDEX, SLICE_NAME, TPU_TYPE, NodeInfo
from podserve.cluster.runtime.placement.policy import choose_nodes, describe_shortage


def parallel_config(**settings):
    return make_parallel_config(parse_settings(settings))


def hosts(tpu, name):
    kind = find_slice(tpu)
    chips = {"TPU": kind.chips_per_host, "CPU": 100}
    return [
        NodeInfo(
            f"{name}{i}",
            {TPU_TYPE: kind.ray_type, SLICE_NAME: name, HOST_INDEX: str(i)},
            chips,
            chips,
        )
        for i in range(kind.hosts)
    ]


def cpu_node(name, cpus, head=False):
    total = {"CPU": cpus} | ({"node:__internal_head__": 1} if head else {})
    return NodeInfo(name, {}, total, total)


def fill(config, nodes, **options):
    """Places replicas until there is no room, on a snapshot whose free counts never catch up."""
    placed = []
    while chosen := choose_nodes(config, nodes, [n for each in placed for n in each], **options):
        placed.append(chosen)
    return placed


@pytest.mark.parametrize("tpu", [each.name for each in SLICES])
def test_a_replica_takes_one_whole_slice_in_host_order(tpu):
    nodes = hosts(tpu, "a") + hosts(tpu, "b")
    random.Random(0).shuffle(nodes)
    count = find_slice(tpu).hosts
    expected = [tuple(f"{name}{i}" for i in range(count)) for name in "ab"]
    assert sorted(fill(parallel_config(tpu=tpu), nodes)) == expected


def test_two_broken_slices_never_make_a_whole_one():
    nodes = hosts("v6e-16", "a")[:2] + hosts("v6e-16", "b")[2:]
    assert fill(parallel_config(tpu="v6e-16"), nodes) == []
    assert describe_shortage(parallel_config(tpu="v6e-16"), nodes) == (
        "a free v6e-16 slice (a has 2 of 4 hosts, b has 2 of 4 hosts)"
    )


@pytest.mark.parametrize("change", [{"draining": True}, {"free": {"TPU": 3}}])
def test_one_unusable_host_rules_its_slice_out(change):
    nodes = hosts("v6e-16", "a") + hosts("v6e-16", "b")
    nodes[2] = replace(nodes[2], **change)
    assert fill(parallel_config(tpu="v6e-16"), nodes) == [("b0", "b1", "b2", "b3")]


def test_a_recreated_host_replaces_its_draining_namesake():
    nodes = hosts("v5p-16", "a")
    nodes += [replace(nodes[1], id="z", draining=True), replace(nodes[0], id="0", draining=True)]
    assert fill(parallel_config(tpu="v5p-16"), nodes) == [("a0", "a1")]


def test_slices_of_another_type_are_left_alone_and_named():
    nodes = [*hosts("v5e-16", "a"), *hosts("v6e-32", "b"), cpu_node("c", 8)]
    assert fill(parallel_config(tpu="v6e-16"), nodes) == []
    assert "(the cluster has 4 hosts of v5litepod-16, 8 hosts of v6e-32)" in describe_shortage(
        parallel_config(tpu="v6e-16"), nodes
    )
    assert "has no TPUs" in describe_shortage(parallel_config(tpu="v6e-16"), nodes[-1:])


def test_small_replicas_split_a_host_and_fill_it_before_the_next():
    placed = fill(
        parallel_config(tpu="v6e-8", tensor_parallel_size=1),
        hosts("v6e-8", "a") + hosts("v6e-8", "b"),
    )
    assert placed == [("a0",)] * 8 + [("b0",)] * 8


@pytest.mark.parametrize(("devices", "replicas"), [(1, 4), (2, 4), (4, 2), (8, 1)])
def test_replicas_take_whole_chips_of_a_tpu7x_host(devices, replicas):
    config = parallel_config(tpu="tpu7x-16", tensor_parallel_size=devices)
    assert fill(config, hosts("tpu7x-16", "a")) == [("a0",)] * replicas + [("a1",)] * replicas


def test_a_node_that_counts_devices_for_chips_is_left_alone_and_named():
    nodes = [replace(node, total={"TPU": 8}, free={"TPU": 8}) for node in hosts("tpu7x-8", "a")]
    config = parallel_config(tpu="tpu7x-8")
    assert fill(config, nodes) == []
    assert describe_shortage(config, nodes).endswith(
        """(node a0 counts 8 TPUs for its 4 chips: start it with --resources '{"TPU": 4}')"""
    )


def test_pipeline_stages_take_neighbouring_hosts_of_one_slice():
    config = parallel_config(tpu="v6e-16", tensor_parallel_size=4, pipeline_parallel_size=2)
    assert fill(config, hosts("v6e-16", "a")) == [("a0", "a1"), ("a2", "a3")]
    config = parallel_config(tpu="v6e-16", tensor_parallel_size=2, pipeline_parallel_size=3)
    assert fill(config, hosts("v6e-16", "a")) == [("a0", "a0", "a1"), ("a1", "a2", "a2")]


def test_cpu_workers_spread_and_keep_off_tpu_hosts_and_the_head():
    nodes = [
        cpu_node("head", 2, head=True),
        cpu_node("x", 2),
        cpu_node("y", 1),
        *hosts("v6e-4", "t"),
    ]
    placed = fill(parallel_config(device="cpu"), nodes)
    assert placed[:3] == [("x",), ("y",), ("head",)]
    assert Counter(placed) == {("head",): 2, ("x",): 2, ("y",): 1}
    assert fill(parallel_config(device="cpu"), nodes, share_cpus=False) == placed[:3]
    assert fill(parallel_config(device="cpu", pipeline_parallel_size=2), nodes)[0] == ("x", "y")
