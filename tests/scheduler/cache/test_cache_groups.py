"""What windows and recurrent states hold, and how much of a prefix they let a request reuse."""

import pytest

from podserve.protos.shapes_pb2 import Shapes
from tests.support.engine import random_ids
from tests.support.simulation import Simulation
from tests.support.standin_model import VOCABULARY, make_shapes, with_groups

PAGE, INTERVAL = 16, 256
STATES = {"page_size": INTERVAL // PAGE, "num_pages": 9}
WINDOW = {"window": 100, "num_tables": 2}


def shapes_with(*groups, budget=512, pages=1000, full=True) -> Shapes:
    shapes = make_shapes(budget=budget, context=4096, page_size=PAGE, pages=pages)
    return with_groups(shapes, *groups, full=full)


def text(length, seed=0):
    return random_ids(length, seed, VOCABULARY)


def answered(simulation, prompt, max_tokens=4):
    client = simulation.submit(prompt, max_tokens)
    simulation.finish()
    return client


def test_a_window_runs_a_context_far_larger_than_its_pool():
    simulation = Simulation(shapes_with({"window": 100}, pages=9, full=False))
    assert answered(simulation, text(3000), 200).finish.preemptions == 0


def test_a_decoding_sequence_holds_its_window_and_no_more():
    simulation = Simulation(shapes_with(WINDOW))
    client, pool = simulation.submit(text(1000), 100), simulation.scheduler.replicas[0].kv_cache
    simulation.run_until(lambda: len(client.tokens) > 40)
    pool = pool.main_pool
    whole = -(-(1000 + len(client.tokens) + 1) // PAGE)
    assert pool.capacity - pool.num_available - whole <= 2 * 8


@pytest.mark.parametrize(("prompt", "reply"), [(1990, 10), (1700, 300), (900, 1100)])
@pytest.mark.parametrize(("group", "interval"), [(STATES, INTERVAL), (WINDOW, PAGE)])
def test_a_second_turn_recomputes_at_most_one_interval(group, interval, prompt, reply):
    simulation = Simulation(shapes_with(group, budget=2048))
    history = text(prompt) + answered(simulation, text(prompt), reply).tokens
    assert 2000 - answered(simulation, history + text(30)).finish.cached_tokens <= interval


@pytest.mark.parametrize("prompt", [1792, 1794, 2000])
def test_so_does_one_that_drops_the_reply_and_the_end_of_the_prompt(prompt):
    simulation = Simulation(shapes_with(STATES, budget=2048))
    answered(simulation, text(prompt), 2000)
    second = answered(simulation, text(prompt)[:-3] + text(30))
    assert prompt - 3 - second.finish.cached_tokens <= INTERVAL


def test_a_shared_prefix_gets_a_snapshot_where_two_prompts_part():
    simulation = Simulation(shapes_with(STATES, budget=4096))
    prompts = (text(600) + text(1000, seed) for seed in range(3))
    assert [answered(simulation, each).finish.cached_tokens for each in prompts] == [0, 0, 512]


@pytest.mark.parametrize(("group", "cached"), [(STATES, 768), (WINDOW, 992)])
def test_the_choices_of_a_request_compute_their_prompt_once(group, cached):
    simulation = Simulation(shapes_with(group))
    simulation.submit(text(1000), n=3)
    simulation.finish()
    assert [client.finish.cached_tokens for client in simulation.clients] == [0, cached, cached]
