"""What the scheduler reports as its load."""

from statistics import mean

import pytest

from podserve.protos.engine_state_pb2 import EngineState
from podserve.protos.priorities import BACKGROUND_PRIORITY
from podserve.scheduler.policy.autoscaler import Load
from tests.support.simulation import TICK, Simulation
from tests.support.standin_model import make_shapes, with_groups


def measured(shapes, **config):
    simulation = Simulation(shapes, **config)
    assert simulation.scheduler.measure_load(simulation.now - 60) is None
    return simulation


def load_of(simulation):
    return simulation.scheduler.measure_load(simulation.now)


def decode(simulation, number, length=4, **fields):
    clients = [simulation.submit([name + 1] * length, 60, **fields) for name in range(number)]
    simulation.run_until(lambda: all(len(client.tokens) > 2 for client in clients))


@pytest.mark.parametrize("stages", [1, 2])
def test_full_slots_are_one_replica_and_those_that_wait_count_by_their_slots(stages):
    simulation = measured(make_shapes(seqs=8), replicas=2, num_stages=stages)
    decode(simulation, 16)
    for _ in range(4):
        simulation.submit([9])
    assert load_of(simulation) == Load(2, 0.5, False)


def test_long_sequences_count_by_their_pages():
    simulation = measured(make_shapes(seqs=8, page_size=4, pages=64))
    decode(simulation, 1, length=190)
    simulation.submit([9] * 128)
    load = load_of(simulation)
    assert 0.75 < load.running < 0.85 and load.waiting == 0.5


def test_prompts_fill_a_replica_whose_slots_and_pages_are_nearly_free():
    simulation, loads = measured(make_shapes(budget=64, seqs=32)), []
    for tick in range(60):
        if not simulation.scheduler.num_waiting:
            simulation.submit([tick] * 200, 1)
        simulation.advance()
        loads.append(load_of(simulation).running)
        assert simulation.scheduler.num_running <= 3
    assert mean(loads[10:]) > 0.9


def test_a_request_between_two_reports_is_seen():
    simulation = measured(make_shapes())
    simulation.submit([1], 1)
    simulation.finish()
    assert [load_of(simulation).is_idle for _ in range(2)] == [False, True]


@pytest.mark.parametrize("groups", [[], [{"window": 16}]])
def test_an_attached_batch_is_no_load_and_adds_none_to_live_traffic(groups):
    shapes = make_shapes(seqs=8, pages=400)
    with_groups(shapes, *groups)
    alone, shared = measured(shapes), measured(shapes)
    for name in range(20):
        shared.submit([name + 30] * 100, 100, priority=BACKGROUND_PRIORITY - 5)
    shared.run_for(20 * TICK)
    assert load_of(shared) == Load(0, 0, True)
    for simulation in (alone, shared):
        decode(simulation, 2)
    scheduler = shared.scheduler
    assert (scheduler.num_running, scheduler.num_waiting) == (2, 0)
    assert scheduler.num_background_running + scheduler.num_background_waiting == 20
    # Two tokens and a quarter of the overhead, in a step of 2 or of 8 tokens and an overhead of 12.
    assert (load_of(alone).running, load_of(shared).running) == (5 / 14, 5 / 20)


@pytest.mark.parametrize("cause", ["pause", "update"])
def test_neither_a_pause_nor_its_backlog_is_reported(cause):
    simulation = measured(make_shapes(seqs=2))
    if cause == "pause":
        simulation.change_state(pause=EngineState.KEEP)
    else:
        simulation.hosts[0].hung = True
        simulation.begin_update()
    for name in range(8):
        simulation.submit([name], 4)
    simulation.run_for(0.5)
    assert load_of(simulation) is None
    simulation.hosts[0].hung = False
    simulation.change_state(pause=None)
    while simulation.scheduler.num_waiting:
        assert load_of(simulation) is None
        simulation.advance()
    assert load_of(simulation).waiting == 0


def test_pauses_do_not_hide_a_backlog_that_was_there_before():
    simulation = measured(make_shapes(seqs=2))
    for name in range(8):
        simulation.submit([name], 50)
    simulation.run_for(0.1)
    simulation.change_state(pause=EngineState.KEEP)
    simulation.run_for(0.5)
    simulation.change_state(pause=None)
    assert load_of(simulation).waiting == 3
