"""The spans that a receiver gets for requests whose times and tokens a test dictates."""

import asyncio
import time

import pytest
import pytest_asyncio
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from podserve.protos.scheduler_pb2 import Finish
from tests.support.models import tiny_model
from tests.support.otlp_receiver import attributes_of, otlp_receiver
from tests.support.scripted_scheduler import scripted_ingress, until

pytestmark = pytest.mark.asyncio(loop_scope="module")
PRIVATE = "a private matter"
CHAT = [{"role": "user", "content": PRIVATE}]
BODIES = {
    "/v1/completions": {"prompt": PRIVATE, "max_tokens": 9},
    "/v1/chat/completions": {"messages": CHAT, "max_tokens": 9},
    "/v1/responses": {"input": PRIVATE, "max_output_tokens": 9},
    "/v1/messages": {"messages": CHAT, "max_tokens": 9},
}
TIMES = {"queued_seconds": 100, "prefill_seconds": 200, "decode_seconds": 400}
TRACE, PARENT = "4b" * 16, "0f" * 8


@pytest.fixture(scope="module")
def receiver():
    with otlp_receiver() as receiver, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
        yield receiver


def traced_ingress(receiver, **settings):
    settings |= {"served_model_name": "tiny", "disable_log_requests": True}
    return scripted_ingress(tiny_model(), otlp_traces_endpoint=receiver.urls["grpc"], **settings)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def ingress(receiver):
    async with traced_ingress(receiver) as ingress:
        yield ingress


def post(ingress, route, body, **headers):
    async def send():
        async with ingress.http.post(route, json=body, headers=headers) as response:
            return await response.text()

    return asyncio.create_task(send())


async def next_span(receiver):
    (span,) = await until(lambda: receiver.spans)
    assert b"private" not in receiver.exports.pop().SerializeToString()
    return span


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", BODIES)
async def test_a_request_is_one_span_with_vllms_names_and_no_text(ingress, receiver, route, stream):
    body = BODIES[route] | {"temperature": 0.7, "top_p": 0.9, "stream": stream, PRIVATE: 1}
    before = time.time_ns()
    reply = post(ingress, route, body, traceparent=f"00-{TRACE}-{PARENT}-01", tracestate="a=b")
    (request,) = await ingress.scheduler.accept()
    accepted = time.time_ns()
    output = ingress.frontend.vocabulary.encode("private", False).ids
    ingress.scheduler.emit(request, output)
    ingress.scheduler.finish(request, replica=3, failovers=1, cached_tokens=2, **TIMES)
    text, span = await reply, await next_span(receiver)

    assert (span.name, span.kind, span.status.code) == ("llm_request", Span.SPAN_KIND_SERVER, 0)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert span.trace_state == "a=b"
    assert before < span.start_time_unix_nano < accepted < span.end_time_unix_nano < time.time_ns()
    found = attributes_of(span)
    seconds = (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9
    assert f'"{found["gen_ai.request.id"]}"' in text
    assert 300 < found["gen_ai.latency.time_to_first_token"] < 300 + seconds
    expected = {
        "gen_ai.request.model": "tiny",
        "gen_ai.request.max_tokens": 9,
        "gen_ai.request.n": 1,
        "gen_ai.request.temperature": 0.7,
        "gen_ai.request.top_p": 0.9,
        "gen_ai.usage.prompt_tokens": len(request.prompt),
        "gen_ai.usage.completion_tokens": len(output),
        "gen_ai.latency.e2e": pytest.approx(seconds),
        "gen_ai.latency.time_in_queue": 100,
        "gen_ai.latency.time_in_model_prefill": 200,
        "gen_ai.latency.time_in_model_decode": 400,
        "gen_ai.latency.time_in_model_inference": 600,
        "http.route": route,
        "podserve.status": 200,
        "podserve.stream": stream,
        "podserve.replica": 3,
        "podserve.failovers": 1,
        "podserve.cached_tokens": 2,
    }
    assert {name: found[name] for name in expected} == expected


async def test_an_embedding_has_a_span_without_sampling(receiver):
    async with traced_ingress(receiver, runner="pooling") as ingress:
        reply = post(ingress, "/v1/embeddings", {"input": PRIVATE})
        (request,) = await ingress.scheduler.accept()
        ingress.scheduler.finish(request, Finish.STOP, pooled=bytes(16), **TIMES)
        await reply
        found = attributes_of(await next_span(receiver))
    assert (found["podserve.status"], found["gen_ai.latency.time_in_queue"]) == (200, 100)
    assert found["gen_ai.usage.prompt_tokens"] == len(request.prompt)
    assert "gen_ai.request.temperature" not in found


async def test_a_refusal_has_a_span_and_a_bad_traceparent_starts_a_new_trace(ingress, receiver):
    body = {"prompt": "a", "logit_bias": {PRIVATE: PRIVATE}}
    await post(ingress, "/v1/completions", body, traceparent="00-wrong")
    span = await next_span(receiver)
    assert (attributes_of(span)["podserve.status"], span.status.code) == (400, 0)
    assert not span.parent_span_id


async def test_a_failure_of_the_server_marks_the_span(ingress, receiver):
    reply = post(ingress, "/v1/completions", {"prompt": "a", "n": 2})
    for request in await ingress.scheduler.accept():
        ingress.scheduler.finish(request, Finish.UNAVAILABLE, message=PRIVATE)
    await reply
    span = await next_span(receiver)
    found = attributes_of(span)
    assert (span.status.code, found["error.type"]) == (Status.STATUS_CODE_ERROR, "unavailable")
    assert found["gen_ai.request.n"] == 2
    assert "gen_ai.latency.time_to_first_token" not in found


async def test_a_client_that_leaves_has_a_span(ingress, receiver):
    reply = post(ingress, "/v1/completions", {"prompt": "a"})
    await ingress.scheduler.accept()
    reply.cancel()
    assert attributes_of(await next_span(receiver))["podserve.status"] == 499


async def test_a_trace_that_the_caller_does_not_sample_gets_no_span(ingress, receiver):
    await post(ingress, "/v1/completions", {}, traceparent=f"00-{TRACE}-{PARENT}-00")
    await post(ingress, "/v1/messages", {})
    assert attributes_of(await next_span(receiver))["http.route"] == "/v1/messages"
