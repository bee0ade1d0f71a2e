"""Images: fetching pixels, the encoder's share of a step, and the cache of tiles."""

import pytest

from podserve.protos.scheduler_pb2 import Finish
from podserve.scheduler.config import EncoderConfig
from tests.support.simulation import Simulation
from tests.support.standin_model import ENCODER_SUBLAYERS, make_shapes
from tests.support.traffic import with_images


def encoded_tiles(simulation):
    return sum(len(encode.cache_tiles) for _, step in simulation.steps for encode in step.encodes)


def test_the_prefix_cache_tells_images_apart():
    simulation = Simulation(make_shapes(cached_tiles=8))
    for colour in (b"red", b"blue", b"red"):
        simulation.submit(**with_images(simulation, [1] * 7, (colour, 2), [2, 3]))
        simulation.finish()
    assert [client.finish.cached_tokens for client in simulation.clients] == [0, 4, 20]


def test_an_image_is_fetched_and_encoded_once():
    simulation = Simulation(make_shapes(budget=16, cached_tiles=8))
    for texts in ([1, 2], [3]):
        for text in texts:
            simulation.submit(**with_images(simulation, [text], (b"red", 5), [2]))
        simulation.finish()
    assert (len(simulation.transfers), encoded_tiles(simulation)) == (1, 5)


def test_streams_decode_in_every_step_of_a_large_image():
    simulation = Simulation(make_shapes(cached_tiles=17))
    stream = simulation.submit([1, 2, 3], max_tokens=100)
    simulation.run_until(lambda: stream.tokens)
    simulation.submit(**with_images(simulation, (b"large", 17), [2]))
    simulation.finish()
    encoding = [step for _, step in simulation.steps if step.encodes]
    assert len(encoding) == 9
    assert all(step.decode_slots for step in encoding)


@pytest.mark.parametrize(("has_stream", "most"), [(True, 1), (False, ENCODER_SUBLAYERS)])
def test_a_costly_encoder_runs_a_sublayer_a_step_only_beside_a_stream(has_stream, most):
    encoder = EncoderConfig(ENCODER_SUBLAYERS, sublayer_cost=100)
    simulation = Simulation(make_shapes(cached_tiles=8), encoder=encoder)
    if has_stream:
        stream = simulation.submit([1, 2, 3], max_tokens=100)
        simulation.run_until(lambda: stream.tokens)
    simulation.submit(**with_images(simulation, (b"large", 6), [2]))
    simulation.finish()
    sublayers = [
        sum(ENCODER_SUBLAYERS - x.sublayers_before - x.sublayers_after for x in step.encodes)
        for _, step in simulation.steps
    ]
    assert (max(sublayers), sum(sublayers)) == (most, 3 * ENCODER_SUBLAYERS)


def test_prompts_with_more_tiles_than_the_cache_do_not_deadlock():
    simulation = Simulation(make_shapes(budget=16, cached_tiles=3))
    images = [(bytes([name]), 2) for name in range(4)]
    simulation.submit(**with_images(simulation, *images))
    simulation.submit(**with_images(simulation, *reversed(images)))
    simulation.finish()
    assert encoded_tiles(simulation) >= 8


def test_a_flood_keeps_to_the_pixel_budget_and_lets_text_pass():
    simulation = Simulation(make_shapes(cached_tiles=40), pixel_budget_tiles=4)
    simulation.delivers_pixels = False
    for name in range(50):
        simulation.submit(**with_images(simulation, (bytes([name]), 2), [2]))
    text = simulation.submit([1, 2, 3])
    simulation.run_until(lambda: text.finish)
    assert len(simulation.transfers) == 2
    simulation.delivers_pixels = True
    while simulation.open:
        simulation.advance()
        assert len(simulation.hosts[0].workers[0].model.pixels) <= 2
    simulation.finish()


def test_pixels_are_fetched_from_another_ingress_when_their_source_leaves():
    simulation = Simulation(make_shapes(cached_tiles=8), ingresses=2)
    simulation.delivers_pixels = False
    first, second = [
        simulation.submit(**with_images(simulation, [index], (b"red", 2)), ingress=index)
        for index in range(2)
    ]
    simulation.run_for(0.2)
    simulation.kill_ingress(0)
    simulation.run_for(0.2)
    assert [transfer.id for transfer in simulation.transfers] == [
        first.request.id,
        second.request.id,
    ]
    simulation.delivers_pixels = True
    simulation.finish()


def test_a_request_whose_pixels_never_come_ends():
    simulation = Simulation(make_shapes(cached_tiles=8))
    simulation.delivers_pixels = False
    client = simulation.submit(**with_images(simulation, [1], (b"red", 2)))
    simulation.finish(client)
    assert client.finish.reason == Finish.UNAVAILABLE
    assert len({transfer.ticket for transfer in simulation.transfers}) == 3
    assert not simulation.failures
