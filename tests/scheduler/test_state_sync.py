"""Pauses and new weights. The simulation checks each token against the weights that it is of."""

import pytest

from podserve.protos.engine_state_pb2 import EngineState, Weights
from podserve.protos.scheduler_pb2 import Finish
from tests.support.simulation import Simulation
from tests.support.standin_model import BROKEN_FILES, make_shapes

PROMPT = list(range(20))


def streaming(replicas=1, **shapes):
    simulation = Simulation(make_shapes(**shapes), replicas=replicas)
    clients = [simulation.submit([seed, *PROMPT], 100) for seed in range(2 * replicas)]
    simulation.run_until(lambda: all(client.tokens for client in clients))
    return simulation, clients


def pause(simulation, mode):
    simulation.change_state(pause=mode)
    simulation.run_until(simulation.is_applied)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "mode, reason",
    [
        (EngineState.ABORT, Finish.ABORTED),
        (EngineState.WAIT, Finish.LENGTH),
        (EngineState.KEEP, None),
    ],
)
def test_a_pause_ends_finishes_or_freezes_open_requests_and_holds_new_ones(mode, reason, restart):
    simulation, clients = streaming()
    pause(simulation, mode)
    assert [client.finish and client.finish.reason for client in clients] == [reason] * 2
    clients.append(simulation.submit(PROMPT))
    lengths = [len(client.tokens) for client in clients]
    if restart:
        simulation.restart_scheduler()
    simulation.run_for(5)
    assert [len(client.tokens) for client in clients] == lengths
    pause(simulation, EngineState.RUNNING)
    simulation.finish()
    assert clients[-1].finish.reason == Finish.LENGTH and not simulation.failures


def test_a_pause_that_waits_also_waits_for_preempted_sequences():
    simulation, clients = streaming(pages=32)
    pause(simulation, EngineState.WAIT)
    assert all(client.finish for client in clients)
    assert any(client.finish.preemptions for client in clients)


def test_streams_go_on_with_new_weights_and_find_no_prefix_of_the_old():
    simulation, clients = streaming(replicas=2)
    simulation.begin_update()
    simulation.run_until(lambda: simulation.events["updates"])
    simulation.finish()
    for client in clients:
        assert client.weights == sorted(client.weights) and set(client.weights) == {0, 1}


def test_one_replica_s_failure_to_load_puts_all_back():
    simulation, clients = streaming(replicas=2)
    simulation.hosts[1].workers[0].model.unreadable.add(b"new")
    simulation.begin_update(b"new")
    simulation.finish()
    assert simulation.events["failed updates"] == 1 and not simulation.failures
    assert [step.weights.id for id, step in simulation.steps if step.weights.id] == [1, 1]
    assert all(set(client.weights) == {0} for client in clients)


def test_an_update_waits_for_the_only_replica_to_be_rebuilt():
    simulation, clients = streaming()
    simulation.begin_update()
    simulation.kill(0)
    simulation.run_for(simulation.rebuild_seconds / 2)
    assert not simulation.events["updates"]
    simulation.finish()
    assert all(client.weights[-1] == 1 for client in clients)


def test_a_replica_that_cannot_have_the_current_weights_never_serves():
    simulation, _ = streaming()
    simulation.change_state(weights=Weights(id=7, files=BROKEN_FILES))
    simulation.run_until(lambda: simulation.failures)
    assert simulation.failures == [(0, "worker 0 could not load the weights: they are broken")]


def test_a_reset_leaves_no_cached_prefix():
    simulation = Simulation(make_shapes())
    for generation in (0, 0, 1):
        simulation.change_state(cache_generation=generation)
        simulation.submit(PROMPT)
        simulation.finish()
    assert [client.finish.cached_tokens for client in simulation.clients] == [0, 16, 0]
