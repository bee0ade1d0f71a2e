"""Replicas that leave, and a deployment with none."""

from podserve.protos.engine_state_pb2 import EngineState
from podserve.protos.priorities import BACKGROUND_PRIORITY
from podserve.protos.scheduler_pb2 import Finish
from tests.support.simulated_autoscaling import SimulatedAutoscaling
from tests.support.simulation import TICK, Simulation
from tests.support.standin_model import make_shapes


def one_of_two_leaves(**config):
    """Returns the simulation, the replica that leaves, and its one client."""
    simulation = Simulation(make_shapes(seqs=2), replicas=2, **config)
    clients = [simulation.submit([name] * 20, 100) for name in range(2)]
    simulation.run_until(lambda: all(client.tokens for client in clients))
    replica = simulation.scheduler.replicas[1]
    simulation.scheduler.set_leaving(replica, True, simulation.now)
    (running,) = replica.slots.running.values()
    return simulation, replica, simulation.open[running.sequence.id]


def assert_no_failover(simulation):
    stats = simulation.scheduler.stats
    assert (stats.failovers, stats.resumed_requests, list(stats.recent_failovers)) == (0, 0, [])
    assert not any(client.finish.failovers for client in simulation.clients)


def scaled_to_zero(**config):
    simulation = Simulation(make_shapes(), **config)
    scaling = SimulatedAutoscaling(simulation, 0, 2, delay=0.2)
    scaling.run_for(0.5)
    assert not simulation.hosts
    return simulation, scaling


def test_a_replica_that_leaves_admits_nothing_and_finishes_what_it_has():
    simulation, replica, client = one_of_two_leaves()
    later = [simulation.submit([7], 10, priority=-1) for _ in range(4)]
    simulation.run_until(lambda: replica.has_left)
    simulation.remove(1)
    simulation.finish()
    assert (client.finish.replica, client.finish.preemptions) == (1, 0)
    assert {each.finish.replica for each in later} == {0}
    assert_no_failover(simulation)


def test_after_its_deadline_it_hands_over():
    simulation, replica, client = one_of_two_leaves(leave_timeout=0.3)
    simulation.run_until(lambda: replica.has_left)
    simulation.remove(1)
    simulation.finish()
    assert (client.finish.replica, client.finish.preemptions) == (0, 0)
    assert_no_failover(simulation)


def test_one_that_is_taken_back_admits_again_and_has_no_deadline():
    simulation, replica, client = one_of_two_leaves(leave_timeout=0.3)
    simulation.scheduler.set_leaving(replica, False, simulation.now)
    later = [simulation.submit([7 + name], 10) for name in range(2)]
    simulation.finish()
    assert (client.finish.replica, {each.finish.replica for each in later}) == (1, {0, 1})


def test_a_crash_while_it_leaves_is_a_failover():
    simulation, _, client = one_of_two_leaves()
    simulation.kill(1)
    simulation.finish()
    assert (client.finish.failovers, simulation.scheduler.stats.failovers) == (1, 1)


def test_load_takes_it_up_and_down_to_zero_and_a_request_brings_it_back():
    simulation = Simulation(make_shapes(seqs=2), rebuild=0.3)
    scaling = SimulatedAutoscaling(simulation, 0, 3, delay=1)

    def keep_busy():
        while len(simulation.open) < 8:
            simulation.submit([len(simulation.clients) % 50], 20)

    scaling.run_for(4, keep_busy)
    assert len(simulation.hosts) == 3
    scaling.run_for(3)
    assert not simulation.hosts and simulation.scheduler.availability.healthy
    simulation.submit([1, 2])
    health = set()
    scaling.run_for(0.8, lambda: health.add(simulation.scheduler.availability.healthy))
    assert health == {True}
    simulation.finish()
    assert scaling.targets[:3] == [1, 2, 3] and scaling.targets[-2:] == [0, 1]
    assert_no_failover(simulation)


def test_at_zero_an_attached_batch_waits_with_no_deadline_and_starts_nothing():
    simulation, scaling = scaled_to_zero(recovery_timeout=0.6, rebuild=0.1)
    batch = simulation.submit([1, 2], priority=BACKGROUND_PRIORITY)
    scaling.run_for(2)
    assert (scaling.targets, batch.finish) == ([1, 0], None)
    simulation.submit([3], 20)
    scaling.run_for(0.4)
    simulation.finish()
    stats = simulation.scheduler.stats
    assert stats.finishes == stats.background_finishes == {Finish.LENGTH: 1}
    assert sum(stats.first_token.counts) == sum(stats.end_to_end.counts) == 1


def test_a_start_from_zero_that_outlasts_the_recovery_timeout_is_an_outage():
    simulation, scaling = scaled_to_zero(recovery_timeout=1, rebuild=60)
    scaling.run_for(2)
    client = simulation.submit([1, 2])
    scaling.run_for(0.9)
    assert simulation.scheduler.availability.healthy and client.finish is None
    simulation.run_for(0.5)
    assert not simulation.scheduler.availability.healthy
    assert client.finish.reason == Finish.UNAVAILABLE


def test_at_zero_changes_apply_at_once_and_the_next_replica_has_the_new_weights():
    simulation, scaling = scaled_to_zero(rebuild=0.1)
    simulation.change_state(pause=EngineState.WAIT)
    client = simulation.submit([1, 2], 30)
    simulation.begin_update()
    scaling.run_for(10 * TICK)
    assert simulation.events["updates"] == 1 and simulation.is_applied()
    assert scaling.targets == [1, 0]
    simulation.change_state(pause=None)
    scaling.run_for(0.4)
    simulation.finish()
    assert set(client.weights) == {simulation.state.weights.id} != {0}
