import pytest

from podserve.cluster.config.parallel import make_parallel_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.runtime.supervisor.scale_down import choose_surplus
from podserve.cluster.scheduler_service.replica_info import ReplicaInfo


def removal_order(infos, **flags):
    config, order = make_parallel_config(parse_settings(flags)), []
    for target in reversed(range(len(infos))):
        (next_one,) = choose_surplus(infos, target, config) - set(order)
        order.append(next_one)
    return order


def test_those_that_are_not_up_go_first_and_then_those_that_leave_already():
    states = ["starting", "waiting", "ready", "failed", "ready", "ready"]
    infos = [ReplicaInfo(id, 1, state, leaving=id == 2) for id, state in enumerate(states)]
    assert removal_order(infos, device="cpu") == [1, 3, 0, 2, 5, 4]


@pytest.mark.parametrize("tpu", ["v6e-8", "v6e-16"])
def test_whole_slices_come_free_as_early_as_they_can(tpu):
    def info(id, place):
        node, name = (place, "same") if tpu == "v6e-8" else (f"host {id}", place)
        return ReplicaInfo(id, 1, "ready", nodes=(node,), slice_name=name)

    places = "cababcc"
    infos = [info(id, place) for id, place in enumerate(places)]
    order = removal_order(infos, tpu=tpu, tensor_parallel_size=2)
    assert "".join(places[id] for id in order) == "bbaaccc"
