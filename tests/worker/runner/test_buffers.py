"""What a runner keeps is updated in place, and is declared, so that the tests can poison it."""

import jax
import numpy as np
import pytest
import torch

from podserve.protos.worker_pb2 import Step
from podserve.worker.backend.device import Device
from podserve.worker.runner.pixels import Pixels
from tests.support.engine import Engine, Job, engine_config_for, random_ids
from tests.support.models import tiny_model
from tests.support.vision_models import tiny_idefics3


def arrays_in(owner, path, seen):
    """Every array and tensor that podserve's objects and plain containers hold, by its path."""
    if id(owner) in seen:
        return
    seen.add(id(owner))
    if isinstance(owner, np.ndarray | torch.Tensor | jax.Array):
        yield path, owner
    elif isinstance(owner, dict | list | tuple):
        for value in owner.values() if isinstance(owner, dict) else owner:
            yield from arrays_in(value, path, seen)
    elif type(owner).__module__.startswith("podserve.worker"):
        for name, value in vars(owner).items():
            yield from arrays_in(value, f"{path}.{name}", seen)


@pytest.mark.parametrize("model", [tiny_model, tiny_idefics3])
def test_a_runner_keeps_no_buffer_and_no_state_that_it_has_not_declared(model):
    engine = Engine(model())
    engine.generate(Job(random_ids(5, vocab_size=200), 2, {"logprobs": 0}))
    runner, graphs = engine.runner, engine.programs.graphs
    assert engine.programs.resident.keys() == {*graphs.weights(), *graphs.state()}

    declared = {id(each) for each in (*runner.host_buffers.arrays, engine.programs.resident)}
    # The input batch holds live requests, and the table is a constant.
    assert {path for path, _ in arrays_in(runner, "runner", declared)} == {
        "runner.input_batch.columns",
        "runner.input_batch.block_tables",
        "runner.input_batch.tokens",
        "runner.decoder._layer_inputs._rotary_tables",
    }


def test_all_state_is_updated_in_place_from_the_first_step_on():
    engine = Engine(tiny_idefics3())
    resident, state = engine.programs.resident, engine.programs.graphs.state()

    def addresses():
        return {name: resident[name].unsafe_buffer_pointer() for name in state}

    arrays, first, seen = dict(resident), addresses(), []
    tile = bytearray(3 * engine.config.spec.vision.tile_size**2)
    engine.pixels.put(1, Pixels(tile, (1, 1, 1), (0, 0, 0)))
    engine.run(Step(encodes=[{"ticket": 1, "cache_tiles": [1], "tile_bucket": 1}]))
    sampling = {"temperature": 1, "frequency_penalty": 1, "logit_bias": {9: 2}}
    job = Job(random_ids(5, vocab_size=200), 4, sampling)
    engine.generate(job, before_step=lambda *_: seen.append(addresses()))
    assert {name for name, array in arrays.items() if array.is_deleted()} == state.keys()
    assert [*seen, addresses()] == [first] * 5


def test_a_host_buffer_may_be_overwritten_as_soon_as_it_is_uploaded():
    device = Device(engine_config_for(tiny_model()).worker_config(0))
    # Whether the client borrows memory depends on its size and its alignment.
    for size in (16, 1 << 16):
        memory = np.zeros(size + 16, np.int32)
        for offset in range(16):
            memory[:] = offset
            uploaded = device.upload(memory[offset : offset + size])
            memory[:] = -1
            assert (device.download(uploaded) == offset).all()
