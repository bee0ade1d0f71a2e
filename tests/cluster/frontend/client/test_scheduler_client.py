"""What a client sees when the scheduler refuses, dies or stays away, and when it leaves itself."""

import asyncio
import json
import logging
import socket

import pytest
import pytest_asyncio

from podserve.cluster.api.http import responses
from podserve.cluster.api.serving import Serving
from podserve.cluster.config.settings import DEFAULT_MODEL
from podserve.cluster.frontend import frontend as frontend_module
from podserve.cluster.frontend import request_log
from podserve.cluster.frontend.client.scheduler_client import SchedulerClient
from podserve.cluster.frontend.errors import ApiError
from podserve.protos.engine_state_pb2 import EngineState
from podserve.protos.handshake_pb2 import Hello
from podserve.protos.priorities import BACKGROUND_PRIORITY
from podserve.protos.scheduler_pb2 import Finish, PromptLogprobs
from tests.support.scripted_scheduler import events_of, score, scripted_ingress, until

pytestmark = pytest.mark.asyncio(loop_scope="module")
ASK = {"prompt": [5, 6, 7, 8], "max_tokens": 50}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared():
    async with scripted_ingress(DEFAULT_MODEL, max_model_len=8192) as ingress:
        yield ingress


@pytest_asyncio.fixture(loop_scope="module")
async def ingress(shared):
    """Every test must leave nothing open."""
    await until(lambda: shared.frontend.client.serving)
    shared.scheduler.forget_requests()
    yield shared
    await until(lambda: not shared.frontend.open_requests)
    await until(lambda: not shared.frontend.client.accepted_requests)
    assert shared.scheduler.submissions.empty()


@pytest.fixture
def log():
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(json.loads(record.getMessage()))
    request_log.logger.addHandler(handler)
    yield lines
    request_log.logger.removeHandler(handler)


async def ids(ingress, text):
    return ingress.frontend.vocabulary.encode(text, True).ids


async def replace_scheduler(ingress):
    await ingress.scheduler.stop()
    await ingress.scheduler.start()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("reason", "status"),
    [(Finish.OVERLOADED, 429), (Finish.UNAVAILABLE, 503), (Finish.REJECTED, 400)],
)
async def test_a_refusal_is_a_status_code(ingress, stream, reason, status):
    asking = ingress.post(**ASK, n=2, stream=stream)
    for request in await ingress.scheduler.submission():
        ingress.scheduler.finish(request, reason, message="the cause")
    response = await asking
    assert response.status == status
    assert ("retry-after" in response.headers) == (status != 400)
    assert (await response.json())["error"]["message"] == "the cause"


async def test_a_failure_in_a_stream_is_an_event_after_the_text_so_far(ingress):
    asking = ingress.post(**ASK, n=2, stream=True)
    first, second = await ingress.scheduler.accept()
    response = await asking
    ingress.scheduler.emit(first, await ids(ingress, "so far"))
    ingress.scheduler.finish(first, Finish.REJECTED, message="it crashes workers")
    chunk, error, done = [event async for event in events_of(response)]
    assert chunk["choices"][0]["text"] == "so far"
    assert (error["error"]["code"], done) == ("rejected", "data: [DONE]")
    assert [c.id for c in await until(lambda: ingress.scheduler.cancels)] == [second.id]


async def test_a_stream_resumes_on_a_new_scheduler_with_its_held_text_and_scores(ingress, log):
    scheduler = ingress.scheduler
    tokens = await ids(ingress, "one two 🙂 three")
    cut = len(await ids(ingress, "one two")) + 1
    asking = ingress.post(**ASK, stream=True, logprobs=0, stop="two 🙂 X", temperature=1)
    [before] = await scheduler.accept()
    events = events_of(await asking)
    scheduler.emit(before, tokens[:cut], [score(-i) for i in range(cut)])
    chunks = [await anext(events)]
    assert chunks[0]["choices"][0]["text"] == "one "

    await replace_scheduler(ingress)
    [after] = await scheduler.accept()
    assert (after.resumed, list(after.output)) == (True, tokens[:cut])
    assert (after.sampling, after.prompt) == (before.sampling, before.prompt)
    scheduler.emit(after, tokens[cut:], [score(-i) for i in range(cut, len(tokens))])
    scheduler.finish(after)
    choices = [c["choices"][0] for c in chunks + [e async for e in events] if isinstance(c, dict)]
    assert "".join(choice["text"] for choice in choices) == "one two 🙂 three"
    logprobs = [x for c in choices if c["logprobs"] for x in c["logprobs"]["token_logprobs"]]
    assert logprobs == [-i for i in range(len(tokens))]
    assert (await until(lambda: log))[-1]["failovers"] == 1


async def test_only_what_is_missing_is_asked_of_a_new_scheduler(ingress):
    scheduler = ingress.scheduler
    prompts = [[5, 6], [5, 6, 7, 8]]
    asking = ingress.post(prompt=prompts, max_tokens=1, echo=True, logprobs=0, stream=True)
    short, long = await scheduler.accept()
    events = events_of(await asking)
    parts = [PromptLogprobs(id=r.id, first_position=1, logprobs=[score(-1)]) for r in (short, long)]
    # The first has its last token, and the scheduler dies before it says so.
    scheduler.send(
        prompt_logprobs=parts, ids=[short.id], tokens=[40], logprob_rows=[0], logprobs=[score(-9)]
    )
    await anext(events)

    await replace_scheduler(ingress)
    [again] = await scheduler.accept()
    assert (list(again.prompt), again.prompt_logprobs_start) == (prompts[1], 2)
    repeated = [score(-1), score(-2), score(-3)]
    scheduler.send(
        prompt_logprobs=[PromptLogprobs(id=again.id, first_position=1, logprobs=repeated)]
    )
    scheduler.emit(again, [41], [score(-4)])
    scheduler.finish(again)
    choices = [event["choices"][0] async for event in events if isinstance(event, dict)]
    assert {c["index"] for c in choices if c["finish_reason"] == "length"} == {0, 1}
    scored = next(choice for choice in choices if choice["index"] == 1)
    assert scored["logprobs"]["token_logprobs"] == [None, -1, -2, -3, -4]


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_prompts_logprobs_are_all_of_one_version(ingress, restarts):
    scheduler, before = ingress.scheduler, ingress.scheduler.state
    asking = ingress.post(prompt=[5, 6, 7], max_tokens=0, echo=True, logprobs=0)
    [request] = await scheduler.accept()
    part = PromptLogprobs(id=request.id, first_position=1, logprobs=[score(-1)])
    scheduler.state = EngineState(revision=before.revision + 2, weights={"id": before.revision})
    scheduler.send(
        prompt_logprobs=[part],
        state=EngineState(revision=before.revision + 1, weights=before.weights),
    )
    await until(lambda: scheduler.confirmed_revision == before.revision + 1)
    if restarts:
        await replace_scheduler(ingress)
        [request] = await scheduler.accept()
        assert request.prompt_logprobs_start == 1
    new = [score(-2), score(float("-inf"))]
    part = PromptLogprobs(id=request.id, first_position=1, logprobs=new)
    scheduler.send(state=scheduler.state, prompt_logprobs=[part])
    scheduler.finish(request)
    [choice] = (await (await asking).json())["choices"]
    assert choice["logprobs"]["token_logprobs"] == [None, -2, -9999]


async def test_a_grammar_goes_once_to_each_scheduler(ingress):
    scheduler = ingress.scheduler
    choices = [f"{number:0100d}" for number in range(1000)]
    scheduler.message_sizes.clear()
    asking = ingress.post(prompt=[[5], [6]], n=128, structured_outputs={"choice": choices})
    await scheduler.accept()
    await replace_scheduler(ingress)
    requests = await scheduler.accept()
    assert [request.prompt[0] for request in requests] == [5] * 128 + [6] * 128
    assert all(choices[-1] in request.sampling.grammar for request in requests)
    assert sum(scheduler.message_sizes) < 3 * len(requests[0].sampling.grammar)
    scheduler.send(finishes=[Finish(id=request.id) for request in requests])
    assert (await asking).status == 200


async def test_a_request_that_arrives_between_schedulers_waits_for_the_next(ingress):
    await ingress.scheduler.stop()
    await until(lambda: not ingress.frontend.client.serving)
    for path in ("/health", "/status", "/metrics"):
        assert (await ingress.http.get(path)).status == 503
    asking = ingress.post(**ASK)
    await until(lambda: ingress.frontend.open_requests)
    await ingress.scheduler.start()
    [request] = await ingress.scheduler.accept()
    assert not request.resumed
    ingress.scheduler.finish(request)
    assert (await asking).status == 200
    assert (await ingress.http.get("/health")).status == 200


async def test_a_stream_is_kept_alive_while_no_replica_serves(ingress):
    asking = ingress.post(**ASK, stream=True)
    [request] = await ingress.scheduler.accept()
    events = events_of(await asking)
    ingress.scheduler.send(serving=False)
    assert [await anext(events), await anext(events)] == [": keep-alive"] * 2
    assert (await ingress.http.get("/health")).status == 503
    assert (await ingress.http.get("/metrics")).status == 200
    ingress.scheduler.send(serving=True)
    ingress.scheduler.finish(request)
    assert [event async for event in events][-1] == "data: [DONE]"


async def test_requests_end_at_the_deadline_when_the_scheduler_stays_away():
    async with scripted_ingress(DEFAULT_MODEL, recovery_timeout=1) as ingress:
        streamed = ingress.post(**ASK, stream=True)
        await ingress.scheduler.accept()
        events = events_of(await streamed)
        whole = ingress.post(**ASK)
        await ingress.scheduler.stop()
        *_, error, _ = [event async for event in events]
        assert "no scheduler is running" in error["error"]["message"]
        assert (await whole).status == 503
        with pytest.raises(ApiError) as failure:
            await Serving(ingress.frontend).complete("/v1/completions", ASK, "direct")
        assert failure.value.retryable


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("accepted", [False, True])
async def test_a_client_that_leaves_cancels_all_its_sequences(ingress, log, stream, accepted):
    asking = ingress.post(**ASK, n=3, stream=stream)
    requests = await (ingress.scheduler.accept() if accepted else ingress.scheduler.submission())
    if stream and accepted:
        (await asking).close()
    else:
        asking.cancel()
    await until(lambda: len(ingress.scheduler.cancels) == 3)
    assert [(c.id, c.stopped) for c in ingress.scheduler.cancels] == [
        (request.id, False) for request in requests
    ]
    assert [line["status"] for line in await until(lambda: log)] == [499]


async def test_a_client_that_never_reads_is_dropped(ingress, monkeypatch):
    monkeypatch.setattr(responses, "STALL_SECONDS", 0.1)
    body = json.dumps({"prompt": [5], "max_tokens": 8000, "logprobs": 20, "stream": True, "n": 8})
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect(("127.0.0.1", ingress.port))
        head = f"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        requests = await ingress.scheduler.accept()
        scores = [score(-1.1, dict.fromkeys(range(9000, 9020), -1.1))] * 100
        for request in requests * 80:
            if ingress.scheduler.cancels:
                break
            ingress.scheduler.emit(request, [9000] * 100, scores)
            await asyncio.sleep(0.002)
        await until(lambda: len(ingress.scheduler.cancels) == 8)


async def test_requests_outside_the_scheduler_are_bounded(monkeypatch):
    monkeypatch.setattr(frontend_module, "_MIN_OUTSIDE_SCHEDULER", 0)
    async with scripted_ingress(DEFAULT_MODEL, max_queued_requests=3) as ingress:
        await ingress.scheduler.stop()
        waiting = [ingress.post(**ASK) for _ in range(3)]
        await until(lambda: ingress.frontend.open_requests == 3)
        response = await ingress.post(**ASK, stream=True)
        assert (response.status, response.headers["retry-after"]) == (429, "1")
        for task in waiting:
            task.cancel()
        await until(lambda: not ingress.frontend.open_requests)


async def test_a_direct_call_takes_a_priority_and_can_be_cancelled(ingress):
    body = {**ASK, "priority": -3}
    call = Serving(ingress.frontend).complete(
        "/v1/completions", body, "direct", base_priority=BACKGROUND_PRIORITY
    )
    task = asyncio.create_task(call)
    [request] = await ingress.scheduler.accept()
    assert request.priority == BACKGROUND_PRIORITY - 3
    task.cancel()
    assert [c.id for c in await until(lambda: ingress.scheduler.cancels)] == [request.id]


@pytest.mark.parametrize(
    ("url", "body", "param"),
    [
        ("/v1/moderations", ASK, "url"),
        ("/v1/completions", {**ASK, "stream": True}, "stream"),
        ("/v1/completions", {**ASK, "stop": {"a set"}}, "stop"),
    ],
)
async def test_a_direct_call_that_is_wrong_is_final(ingress, url, body, param):
    with pytest.raises(ApiError) as failure:
        await Serving(ingress.frontend).complete(url, body, "direct")
    assert (failure.value.param, failure.value.retryable) == (param, False)


async def test_draining_lets_open_requests_finish_and_refuses_new_ones():
    async with scripted_ingress(DEFAULT_MODEL) as ingress:
        asking = ingress.post(**ASK)
        [request] = await ingress.scheduler.accept()
        assert not await ingress.frontend.drain(0.01)
        draining = asyncio.create_task(ingress.frontend.drain(120))
        assert (await ingress.post(**ASK)).status == 503
        assert (await ingress.http.get("/health")).status == 503
        assert not draining.done()
        ingress.scheduler.finish(request)
        assert (await asking).status == 200
        assert await draining


@pytest.mark.parametrize("turns", range(8))
async def test_a_link_closes_at_any_moment_of_its_start(turns):
    async def locate():
        raise LookupError("the scheduler is restarting")

    client = SchedulerClient(Hello(), locate)
    client.start()
    for _ in range(turns):
        await asyncio.sleep(0)
    done, _ = await asyncio.wait([asyncio.create_task(client.close())], timeout=30)
    assert done
