"""Pooling sequences under random traffic and faults, with workers that hash what they read."""

from collections import Counter

import pytest

from podserve.protos.scheduler_pb2 import LAST_TOKEN, MEAN, Finish
from tests.scheduler.test_simulation import disturb, random_deployment
from tests.support import simulated_hosts
from tests.support.simulation import Simulation
from tests.support.standin_model import VOCABULARY, StandInModel


class PoolingModel(StandInModel):
    def _sample(self, slot, result, position):
        """A hash of all the sequence's KV, and how many of its tokens this slot did not compute."""
        result.pooled.append(b"%d %d" % (slot.history[position], slot.cached))


def check_output(simulation, client):
    if client.cancelled and client.finish.reason == Finish.CANCELLED:
        assert not client.finish.pooled
        return
    kv = [0]
    for token in client.request.prompt:
        kv.append(hash((kv[-1], token)))
    state, skipped = map(int, client.finish.pooled.split())
    assert (client.finish.reason, client.tokens, state) == (Finish.STOP, [], kv[-1])
    assert not (skipped and client.request.pooling == MEAN)


def run(seed, pooling):
    simulation = random_deployment(seed, 1 + seed % 3)
    random, limit = simulation.random, simulation.config.shapes.max_model_len
    for _ in range(120):
        if random.random() < 0.4:
            own = random.choices(range(VOCABULARY), k=random.choice([1, 5, 30, limit]))
            prompt = [*range(random.choice([0, 17, 32])), *own][:limit]
            ingress = random.randrange(len(simulation.ingresses))
            simulation.submit(prompt, 0, ingress, pooling=pooling, priority=random.randrange(3))
        if simulation.open and random.random() < 0.05:
            simulation.cancel(random.choice(list(simulation.open.values())))
        disturb(simulation, 0.02)
        simulation.advance()
    simulation.finish()
    finishes = [client.finish for client in simulation.clients]
    names = ("preemptions", "failovers", "cached_tokens")
    return simulation.events + Counter({n: sum(getattr(f, n) for f in finishes) for n in names})


@pytest.mark.parametrize("pooling", [LAST_TOKEN, MEAN])
def test_every_sequence_gets_its_own_output_once(pooling, monkeypatch):
    monkeypatch.setattr(simulated_hosts, "StandInModel", PoolingModel)
    monkeypatch.setattr(Simulation, "_check_answer", check_output)
    seen = sum((run(seed, pooling) for seed in range(20)), Counter())
    assert min(seen["preemptions"], seen["failovers"]) > 10 and seen["scheduler"]
    assert (seen["cached_tokens"] > 0) == (pooling == LAST_TOKEN)
