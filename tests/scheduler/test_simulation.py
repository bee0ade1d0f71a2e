"""Random traffic and faults. The stand-in workers assert budgets, shapes and page ownership."""

from collections import Counter
from functools import cache
from random import Random

import pytest

from podserve.protos.cache_groups import pages_needed
from podserve.protos.engine_state_pb2 import EngineState
from podserve.protos.priorities import BACKGROUND_PRIORITY
from podserve.protos.scheduler_pb2 import Finish
from podserve.scheduler.config import DraftModelConfig, EncoderConfig, NgramConfig
from podserve.scheduler.requests import token_log
from podserve.scheduler.speculation.ngram import NgramProposer
from tests.support.simulated_autoscaling import SimulatedAutoscaling
from tests.support.simulation import Simulation
from tests.support.standin_model import (
    BROKEN_FILES,
    ENCODER_SUBLAYERS,
    expected_answer,
    make_shapes,
    with_groups,
)
from tests.support.traffic import submit_random


@pytest.fixture(autouse=True)
def short_token_log(monkeypatch):
    """So that these short runs fill it many times."""
    monkeypatch.setattr(token_log, "_STEPS", 3)


def add_random_groups(shapes, random: Random, speculation) -> None:
    """Windows, states or both, in pools that hold from one request to many."""
    window = {"window": random.choice([2, 7, 16, 33]), "num_tables": random.choice([1, 3])}
    states = {"page_size": random.choice([1, 2, 5, shapes.pages_per_slot]), "num_pages": 1}
    choices = [[window], [window | {"num_pages": 1}], [states], [window, states]]
    groups = random.choice(choices[:2] if speculation else choices)
    has_full = "num_pages" in groups[0] or random.random() < 0.6
    with_groups(shapes, *groups, full=has_full or isinstance(speculation, DraftModelConfig))
    for pool, pages in pages_needed(shapes, shapes.max_model_len).items():
        owner = shapes.cache_groups[pool] if pool else shapes
        owner.num_pages = 1 + round(pages * random.choice([1, 1.5, 3, 20]))


def random_deployment(
    seed, replicas, hybrid=False, bidirectional=False, loras=False, **config
) -> Simulation:
    random = Random(seed)
    context, page_size = random.choice([48, 100, 129]), random.choice([1, 3, 4, 16])
    one_request = -(-context // page_size)
    budget, gap = random.choice([5, 16, 48, 93, 317]), random.choice([0, 0, 50])
    seqs = random.choice([1, 3, 8, 21])
    tile = random.choice([2, 6, 17, 33]) if bidirectional else 6
    shapes = make_shapes(
        budget=max(budget, tile + seqs - 1) if bidirectional else budget,
        gap=gap,
        seqs=seqs,
        context=context,
        page_size=page_size,
        pages=round(one_request * random.choice([1, 1.5, 3, 20])),
        cached_tiles=random.choice([1, 2, 3] if bidirectional else [0, 0, 1, 3, 9]),
        tile_tokens=tile,
        bidirectional=bidirectional,
    )
    if loras:
        shapes.max_loras = random.choice([1, 2, 4])
        shapes.max_cpu_loras = shapes.max_loras + random.choice([0, 1, 8])
    if hybrid:
        add_random_groups(shapes, random, config.get("speculation"))
    return Simulation(
        shapes,
        replicas=replicas,
        ingresses=random.choice([1, 3]),
        seed=seed,
        pace=random.choice([0.6, 1.0]),
        num_stages=1 if "speculation" in config else random.choice([1, 1, 1, 2, 3]),
        hosts_per_stage=random.choice([1, 1, 2]),
        async_scheduling=random.random() < 0.8,
        pixel_budget_tiles=random.choice([1, 4, 64]),
        step_overhead=random.choice([12, 128]),
        encoder=EncoderConfig(ENCODER_SUBLAYERS, sublayer_cost=[1, 30, 1000][seed % 3]),
        # Long runs submit more than small replicas can serve, and every request must be answered.
        max_queued_requests=1 << 30,
        **config,
    )


def come_and_go(simulation: Simulation, arrivals: float) -> None:
    random = simulation.random
    for _ in range(int(arrivals + random.random())):
        submit_random(simulation)
    if simulation.open and random.random() < arrivals / 4:
        simulation.cancel(random.choice(list(simulation.open.values())))
    if random.random() < 0.003:
        simulation.kill_ingress(random.randrange(len(simulation.ingresses)))


def disturb(simulation: Simulation, rate: float) -> None:
    random, scheduler = simulation.random, simulation.scheduler
    if not simulation.hosts or random.random() >= rate:
        return
    id = random.choice(list(simulation.hosts))
    hosts, replica = simulation.hosts[id], scheduler.replicas[id]
    kinds = {"kill": 8, "lost node": 3, "hang": 4, "cut": 4, "drain": 3, "scheduler": 1}
    [kind] = random.choices(list(kinds), list(kinds.values()))
    simulation.events[kind] += 1
    match kind:
        case "kill":
            simulation.kill(id)
        case "lost node":
            simulation.kill(id)
            scheduler.report_lost_node(id, hosts.epoch)
        case "hang":
            hosts.hung = True
        case "cut":
            hosts.cut_off = True
        case "drain":
            scheduler.set_draining(replica, not replica.draining, simulation.now)
        case "scheduler":
            simulation.restart_scheduler()


def administer(simulation: Simulation, rate: float) -> None:
    random, state = simulation.random, simulation.state
    if random.random() >= rate * (3 if state.pause else 1):
        return
    match random.choice(["pause", "pause", "reset", "update", "update"]):
        case "pause":
            modes = [EngineState.ABORT, *[EngineState.WAIT, EngineState.KEEP] * 2]
            simulation.change_state(pause=None if state.pause else random.choice(modes))
        case "reset":
            simulation.change_state(cache_generation=state.cache_generation + 1)
        case "update" if not state.HasField("next_weights"):
            simulation.begin_update(random.choice([b"", b"", BROKEN_FILES]))


def run(seed, replicas, ticks, arrivals, faults, changes=0.0, on_start=None, **kind) -> Counter:
    simulation = random_deployment(seed, replicas, **kind)
    if on_start:
        on_start(simulation)
    for _ in range(ticks):
        come_and_go(simulation, arrivals)
        disturb(simulation, faults)
        if changes:
            administer(simulation, changes)
        simulation.advance()
    simulation.change_state(pause=None)
    simulation.finish()
    finishes = [client.finish for client in simulation.clients]
    return simulation.events + Counter(
        sequences=len(finishes),
        preemptions=sum(finish.preemptions for finish in finishes),
        failovers=sum(finish.failovers for finish in finishes),
        cached_tokens=sum(finish.cached_tokens for finish in finishes),
        aborts=sum(finish.reason == Finish.ABORTED for finish in finishes),
        activations=sum(len(step.lora_activations) for _, step in simulation.steps),
        images=len(simulation.transfers),
        drafted=simulation.scheduler.stats.draft_tokens,
        accepted=simulation.scheduler.stats.accepted_tokens,
    )


def run_autoscaled(seed, faults, changes) -> Counter:
    """Bursts of traffic and lulls, beside an attached batch."""
    simulation = random_deployment(
        seed, 2, hybrid=seed % 2, loras=True, rebuild=0.3, leave_timeout=0.2 + seed % 3
    )
    scaling = SimulatedAutoscaling(simulation, 0, 4, delay=0.2)

    def each_tick():
        come_and_go(simulation, 0.3 if simulation.now % 3 < 0.8 else 0.002)
        if simulation.random.random() < 0.03:
            simulation.submit([5, 6], 40, priority=BACKGROUND_PRIORITY)
        disturb(simulation, faults)
        administer(simulation, changes)

    scaling.run_for(7, each_tick)
    simulation.change_state(pause=None)
    scaling.scale_to(4)
    simulation.finish()
    failovers = simulation.scheduler.stats.failovers + simulation.scheduler.stats.resumed_requests
    return simulation.events + Counter(failovers=failovers, zero=scaling.targets.count(0))


def test_scaling_changes_no_answer_and_counts_no_failover():
    seen = sum((run_autoscaled(seed, 0, 0) for seed in range(700, 703)), Counter())
    assert not seen["failovers"]
    assert min(seen[name] for name in ("left", "taken back", "zero")) > 1, seen


def test_scaling_loses_nothing_to_faults_pauses_and_updates():
    seen = sum((run_autoscaled(seed, 0.01, 0.005) for seed in range(710, 715)), Counter())
    assert min(seen[name] for name in ("left", "failovers", "updates")) > 1, seen


def test_every_request_ends_exactly_under_random_arrivals_aborts_and_pools():
    seen = sum((run(seed, 1, 120, 0.25, 0) for seed in range(40)), Counter())
    assert min(seen[name] for name in ("preemptions", "cached_tokens", "images")) > 20


def test_windows_and_states_leak_nothing_and_are_shared_only_where_they_are_equal():
    seen = sum((run(seed, 1, 120, 0.25, 0, hybrid=True) for seed in range(300, 340)), Counter())
    assert min(seen[name] for name in ("preemptions", "cached_tokens", "images")) > 20


def test_windows_and_states_lose_nothing_to_faults():
    runs = (run(seed, 1 + seed % 3, 200, 0.15, 0.02, hybrid=True) for seed in range(400, 425))
    assert sum(runs, Counter())["failovers"] > 30


def test_no_chunk_ends_inside_a_bidirectional_tile_and_every_request_ends():
    runs = (
        run(seed, 1 + seed % 2, 120, 0.25, 0.01, hybrid=seed % 4, bidirectional=True)
        for seed in range(500, 516)
    )
    seen = sum(runs, Counter())
    assert min(seen[name] for name in ("preemptions", "cached_tokens", "images")) > 20


def test_each_token_is_of_its_adapter_and_weights_through_updates_pauses_and_faults():
    runs = (
        run(seed, 1 + seed % 3, 200, 0.2, 0.01, 0.03, hybrid=seed % 2, loras=True)
        for seed in range(600, 630)
    )
    seen = sum(runs, Counter())
    names = ("updates", "failed updates", "aborts", "activations", "failovers", "cached_tokens")
    assert min(seen[name] for name in names) > 10, seen


@pytest.mark.parametrize("method", [NgramConfig(5, 1, 3), DraftModelConfig(5, 0.05)], ids=str)
def test_drafts_change_no_answer_through_preemption_faults_pauses_and_updates(monkeypatch, method):
    """The stand-in's text never repeats itself, so drafts come from its true answer, with flaws."""

    def use_answers(simulation):
        @cache
        def answer(id):
            request = simulation.open[id].request
            return expected_answer(request, simulation.config.shapes.tokens_per_tile).tokens

        def draft(self, running, length):
            sequence = running.sequence
            true = answer(sequence.id)[len(sequence.tokens) - sequence.prompt_length :][:length]
            return [token + (simulation.random.random() < 0.15) for token in true]

        monkeypatch.setattr(NgramProposer, "draft", draft)

    kind = {"on_start": use_answers, "speculation": method, "loras": True}
    runs = (
        run(seed, 1 + seed % 2, 200, 0.1, 0.01, 0.01 * (seed % 3 == 0), hybrid=seed % 2, **kind)
        for seed in range(800, 830)
    )
    seen = sum(runs, Counter())
    assert seen["drafted"] > seen["accepted"] > 500, seen
    assert min(seen[name] for name in ("preemptions", "cached_tokens", "failovers")) > 10, seen


def test_few_replicas_lose_nothing_to_faults():
    seen = sum((run(seed, 1 + seed % 3, 200, 0.15, 0.02) for seed in range(100, 125)), Counter())
    assert seen["failovers"] > 50


def test_64_replicas_lose_nothing_to_faults():
    seen = sum((run(seed, 64, 200, 1.5, 0.25) for seed in (200, 201)), Counter())
    for name in ("kill", "hang", "cut", "drain", "scheduler", "late results", "failovers"):
        assert seen[name], name


@pytest.mark.long
@pytest.mark.parametrize("seed", range(1000, 1016))
def test_64_replicas_lose_nothing_for_long(seed):
    assert run(seed, 64, 1000, 4, 0.15)["failovers"]
    for small in range(seed * 100, seed * 100 + 25):
        run(small, 1 + small % 3, 300, 0.2, 0.015, hybrid=small % 2, bidirectional=small % 5 < 2)
        run(small, 1 + small % 3, 300, 0.2, 0.015, 0.03, hybrid=small % 2, loras=True)
        run_autoscaled(small, 0.01, 0.005)
