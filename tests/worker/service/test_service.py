"""A real worker behind its gRPC service, with the test as its scheduler."""

import queue
from contextlib import contextmanager
from dataclasses import replace

import grpc
import pytest
from tokenizers import Tokenizer

from podserve.protos.handshake import GRPC_OPTIONS
from podserve.protos.worker_pb2 import Activations, PixelPart, Step, ToWorker
from podserve.protos.worker_pb2_grpc import WorkerStub
from podserve.worker.files.serialization import serialize_files
from podserve.worker.service.server import WorkerServer
from tests.support.engine import engine_config_for, random_ids
from tests.support.models import greedy, tiny_model

EPOCH = 3
PROMPT = random_ids(9)


@pytest.fixture
def engine_config():
    return engine_config_for(tiny_model())


@pytest.fixture
def stub(engine_config):
    server = WorkerServer(
        engine_config.worker_config(0), engine_config.hello("s"), EPOCH, "127.0.0.1"
    )
    server.load(lambda *progress: None)
    with grpc.insecure_channel(server.address, GRPC_OPTIONS) as channel:
        yield WorkerStub(channel)
    server.stop()


@contextmanager
def stream(stub, hello, *steps):
    outbox = queue.SimpleQueue()
    for message in (ToWorker(hello=hello), *(ToWorker(step=step) for step in steps)):
        outbox.put(message)
    call = stub.Run(iter(outbox.get, None), timeout=300)
    try:
        yield call
    finally:
        call.cancel()
        outbox.put(None)


def take(call, kind, count=1):
    found = (getattr(message, kind) for message in call if message.HasField(kind))
    return [next(found) for _ in range(count)]


def prefill(number, epoch=EPOCH):
    step = Step(epoch=epoch, number=number, reset=True, token_bucket=16, row_bucket=1)
    step.admissions.add(slot=1, tokens=PROMPT, prompt_length=len(PROMPT), pages=[2])
    step.chunk_slots.append(1)
    step.chunk_lengths.append(len(PROMPT))
    return step


def decode(number):
    return Step(epoch=EPOCH, number=number, decode_slots=[1], token_bucket=1, row_bucket=1)


def test_steps_in_flight_feed_on_samples_that_never_left_the_device(stub, engine_config):
    with stream(stub, engine_config.hello("s"), prefill(1), *map(decode, range(2, 6))) as call:
        results = take(call, "result", 5)
    assert [result.number for result in results] == [1, 2, 3, 4, 5]
    assert [result.tokens[0] for result in results] == greedy(tiny_model(), PROMPT, 5)


@pytest.mark.parametrize(
    ("shared", "text"),
    [({"grammar": 'start: "x"'}, "x"), ({"logit_bias": {77: 100}}, None)],
    ids=["grammar", "biases"],
)
def test_a_slot_takes_what_its_request_shares_from_another(stub, engine_config, shared, text):
    admit = Step(epoch=EPOCH, number=1, reset=True)
    fields = {"tokens": PROMPT, "prompt_length": len(PROMPT)}
    admit.admissions.add(slot=1, pages=[2], sampling=shared, **fields)
    admit.admissions.add(slot=0, pages=[3], shared_from=1, **fields)
    run = Step(epoch=EPOCH, number=2, released_slots=[1], token_bucket=16, row_bucket=1)
    run.MergeFrom(Step(chunk_slots=[0], chunk_lengths=[len(PROMPT)]))
    with stream(stub, engine_config.hello("s"), admit) as call:
        take(call, "grammar_ready" if text else "result", 2 if text else 1)
    with stream(stub, engine_config.hello("s"), run) as call:
        results = (message.result for message in call if message.HasField("result"))
        (token,) = next(result for result in results if result.number == 2).tokens
    tokenizer = Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))
    assert (
        token == (tokenizer.token_to_id(text) if text else 77) != greedy(tiny_model(), PROMPT, 1)[0]
    )


def test_a_new_scheduler_learns_the_last_steps_and_displaces_the_old(stub, engine_config):
    with stream(stub, engine_config.hello("s"), prefill(1), decode(2)) as old:
        first, _ = take(old, "result", 2)
        with stream(stub, engine_config.hello("s"), prefill(3)) as new:
            (welcome,) = take(new, "welcome")
            (again,) = take(new, "result")
        assert not any(message.HasField("result") for message in old)
    assert list(welcome.recent_steps) == [prefill(1), decode(2)]
    assert (again.number, again.tokens) == (3, first.tokens)


def test_a_compile_is_announced_so_that_it_is_not_taken_for_a_hang(stub, engine_config):
    with stream(stub, engine_config.hello("s"), prefill(1)) as call:
        seen = next(m for m in call if m.heartbeat.compiling or m.HasField("result"))
    assert seen.heartbeat.compiling


def test_loading_weights_is_announced_and_a_failure_leaves_the_worker_alive(stub, engine_config):
    files = replace(engine_config.files, location=f"{tiny_model()}-gone")
    updates = (
        Step(epoch=EPOCH, number=number, weights={"id": id, "files": serialize_files(each)})
        for number, id, each in ((1, 1, files), (2, 0, engine_config.files))
    )
    with stream(stub, engine_config.hello("s"), *updates, prefill(3)) as call:
        seen = next(m for m in call if m.heartbeat.loading or m.HasField("result"))
        failed, restored, sampled = take(call, "result", 3)
    assert seen.heartbeat.loading
    assert "There is no folder" in failed.weights_error and not restored.weights_error
    assert sampled.tokens == greedy(tiny_model(), PROMPT, 1)


@pytest.mark.parametrize("step", [prefill(2), prefill(1, EPOCH - 1)], ids=["gap", "epoch"])
def test_a_step_out_of_turn_is_a_fault_and_is_not_run(stub, engine_config, step):
    with stream(stub, engine_config.hello("s"), step) as call:
        answer = next(m for m in call if m.WhichOneof("kind") in ("fault", "result"))
    assert f"step 1 of epoch {EPOCH} was due" in answer.fault


@pytest.mark.parametrize("cause", ["secret", "shapes", "serves"])
def test_every_call_needs_the_secret_the_model_and_the_shapes(stub, engine_config, cause):
    hello = engine_config.hello("wrong" if cause == "secret" else "s")
    hello.shapes.num_pages += cause == "shapes"
    hello.model += "x" * (cause == "serves")
    calls = [
        lambda: next(stub.Run(iter([ToWorker(hello=hello)]))),
        lambda: stub.PutPixels(iter([PixelPart(hello=hello)])),
        lambda: stub.PutActivations(iter([Activations(hello=hello, epoch=EPOCH)])),
    ]
    for call in calls:
        with pytest.raises(grpc.RpcError, match=cause) as raised:
            call()
        assert raised.value.code() == grpc.StatusCode.PERMISSION_DENIED
