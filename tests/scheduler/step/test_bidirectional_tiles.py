"""Tiles that no chunk may end inside. The stand-in model asserts that rule in every step."""

from podserve.protos.cache_groups import pages_needed
from podserve.protos.scheduler_pb2 import Finish
from tests.support.simulation import Simulation
from tests.support.standin_model import make_shapes, with_groups
from tests.support.traffic import with_images


def shapes_for(tile, **sizes):
    return make_shapes(cached_tiles=4, tile_tokens=tile, bidirectional=True, **sizes)


def test_a_tile_just_past_a_bucket_is_not_starved_by_the_prompts_behind_it():
    simulation = Simulation(shapes_for(33, budget=40), step_overhead=1)
    client = simulation.submit(max_tokens=1, **with_images(simulation, (b"a", 1), [1]))
    for tick in range(30):
        simulation.submit([tick, *range(60)], 1)
        simulation.advance()
    assert client.finish
    simulation.finish()


def test_a_tile_runs_beside_a_decoding_token_of_every_other_slot():
    simulation = Simulation(shapes_for(20, budget=23, seqs=4))
    others = [simulation.submit([name], 200) for name in range(3)]
    simulation.run_until(lambda: all(each.tokens for each in others))
    client = simulation.submit(**with_images(simulation, [5, 6], (b"a", 2), [1]))
    simulation.run_until(lambda: client.finish)
    assert not any(each.finish for each in others)
    simulation.finish()


def test_the_least_pool_holds_a_window_and_a_tile_at_any_offset():
    shapes = with_groups(shapes_for(30, context=128), {"window": 5}, full=False)
    shapes.num_pages = 1 + pages_needed(shapes, shapes.max_model_len)[0]
    simulation = Simulation(shapes)
    for offset in range(8, 12):
        simulation.submit(**with_images(simulation, [offset] * offset, (b"a", 3), [1]))
    simulation.finish()


def test_a_prefix_hit_may_end_inside_a_tile():
    simulation = Simulation(shapes_for(20, page_size=16))
    for last in (1, 2):
        client = simulation.submit(**with_images(simulation, [5], (b"a", 1), [last]))
        simulation.finish()
    assert client.finish.cached_tokens == 16


def test_a_prompt_that_ends_with_a_tile_is_refused():
    simulation = Simulation(shapes_for(6))
    client = simulation.submit(**with_images(simulation, [5], (b"a", 1)))
    simulation.finish(client)
    assert client.finish.reason == Finish.REJECTED
    assert "ends with an image's tile" in client.finish.message
