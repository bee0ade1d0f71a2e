"""Adapters in the scheduler. The stand-in workers check slots, and that no prefix is mixed up."""

from podserve.protos.scheduler_pb2 import Finish
from tests.support.simulation import Simulation
from tests.support.standin_model import BROKEN_FILES, make_shapes
from tests.support.traffic import adapter

PROMPT = list(range(20))


def test_adapters_and_the_base_model_share_a_step_but_no_prefix():
    simulation = Simulation(make_shapes(loras=2))
    loras = (None, adapter("a"), adapter("b"))
    first = [simulation.submit(PROMPT, 40, lora=lora) for lora in loras]
    simulation.finish()
    again = [simulation.submit(PROMPT, 1, lora=lora) for lora in loras]
    simulation.finish()
    assert len({tuple(client.tokens) for client in first}) == 3
    assert max(len(step.decode_slots) for _, step in simulation.steps) == 3
    assert [client.finish.cached_tokens for client in first + again] == [0, 0, 0, 16, 16, 16]


def test_a_slow_load_holds_up_no_other_request():
    simulation = Simulation(make_shapes(loras=2))
    simulation.submit(PROMPT, lora=adapter("a"))
    simulation.finish()
    simulation.hosts[0].reads_loras = False
    slow = simulation.submit(PROMPT, lora=adapter("b"))
    others = [simulation.submit(PROMPT, lora=lora) for lora in (None, adapter("a"))]
    simulation.run_until(lambda: all(client.finish for client in others))
    assert not slow.tokens
    simulation.hosts[0].reads_loras = True
    simulation.finish()


def test_steady_traffic_on_one_adapter_does_not_starve_another():
    simulation = Simulation(make_shapes(loras=1, cpu_loras=2))
    simulation.submit(PROMPT, 30, lora=adapter("a"))
    simulation.run_until(lambda: simulation.scheduler.num_running)
    rare = simulation.submit(PROMPT, 5, lora=adapter("b"))
    for _ in range(20):
        simulation.submit(PROMPT, 30, lora=adapter("a"))
        simulation.run_for(0.2)
    assert rare.finish
    simulation.finish()


def test_waiting_requests_of_one_adapter_run_together():
    simulation = Simulation(make_shapes(loras=1, cpu_loras=2))
    for name in "abababab":
        simulation.submit(PROMPT, 30, lora=adapter(name))
    simulation.finish()
    assert sum(len(step.lora_activations) for _, step in simulation.steps) == 2


def test_an_adapter_that_cannot_be_read_ends_only_its_own_requests():
    simulation = Simulation(make_shapes(loras=1))
    broken = simulation.submit(PROMPT, lora=adapter("x", BROKEN_FILES))
    simulation.submit(PROMPT, lora=adapter("a"))
    simulation.finish()
    assert broken.finish.reason == Finish.REJECTED
    assert broken.finish.message == "the adapter 'x' could not be loaded: it is broken"
    assert not simulation.failures


def test_a_replica_that_cannot_read_an_adapter_leaves_it_to_one_that_has_it():
    simulation = Simulation(make_shapes(seqs=1, loras=1), replicas=2)
    lora = adapter("a", b"deleted")
    first = simulation.submit(PROMPT, 100, lora=lora)
    simulation.run_until(lambda: first.tokens)
    for hosts in simulation.hosts.values():
        hosts.workers[0].model.unreadable.add(lora.files)
    second = simulation.submit(PROMPT, lora=lora)
    simulation.finish()
    assert second.finish.replica == first.finish.replica


def test_an_adapter_s_traffic_spreads_over_the_replicas():
    simulation = Simulation(make_shapes(loras=1), replicas=3)
    for seed in range(9):
        simulation.submit([seed, *PROMPT], 150, lora=adapter("a"))
        simulation.run_for(0.3)
    simulation.finish()
    assert {client.finish.replica for client in simulation.clients} == {0, 1, 2}


def test_a_request_for_an_adapter_preempts_a_less_important_one():
    simulation = Simulation(make_shapes(seqs=1, loras=1))
    batch = simulation.submit(PROMPT, 200, priority=5)
    simulation.run_until(lambda: batch.tokens)
    live = simulation.submit(PROMPT, lora=adapter("a"))
    simulation.finish()
    assert live.finished_at < batch.finished_at and batch.finish.preemptions == 1


def test_an_adapter_is_refused_without_slots():
    simulation = Simulation(make_shapes())
    client = simulation.submit(PROMPT, lora=adapter("a"))
    simulation.finish(client)
    assert client.finish.message == "an adapter needs --enable-lora"


def test_a_queued_sequence_does_not_evict_the_adapter_that_a_suspect_waits_for():
    simulation = Simulation(make_shapes(budget=16, loras=1))
    suspect = simulation.submit(list(range(100)), lora=adapter("a"))
    simulation.run_until(lambda: any(step.chunk_slots for _, step in simulation.steps))
    simulation.kill(0)
    assert simulation.scheduler.num_suspects == 1
    simulation.submit([1, 2], lora=adapter("b"))
    simulation.run_until(lambda: suspect.finish, seconds=10)
    simulation.finish()
