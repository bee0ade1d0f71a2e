"""Pauses, adapters and updates, also while the supervisor or the scheduler restarts."""

import asyncio
import json

import anthropic.types
import openai.types.responses
import pytest

from podserve.cluster.api.serving import Serving
from podserve.cluster.frontend.errors import ApiError
from podserve.protos.engine_state_pb2 import EngineState
from tests.support.admin import BASE_TOKEN
from tests.support.scripted_scheduler import until

pytestmark = pytest.mark.asyncio

LONG = {"prompt": "x", "max_tokens": 200, "return_token_ids": True, "return_weight_versions": True}
SHORT = {"prompt": "x", "max_tokens": 1}
HELLO = [{"role": "user", "content": "Hello"}]


def outputs(deployment):
    return [sequence.output for sequence, _ in deployment.frontend.client._open.values()]


async def begin(deployment, route="/v1/completions", body=LONG):
    """Returns the request's task once it has some tokens."""
    count = len(outputs(deployment))
    task = deployment.post(route, **body)
    await until(lambda: len(found := outputs(deployment)) > count and len(found[-1]) > 2)
    return task


async def choice(task):
    return (await task).json()["choices"][0]


def update(deployment, allowed, **body):
    return deployment.post("/update_weights_from_disk", model_path=f"{allowed}/checkpoint", **body)


def load(deployment, name, path, **body):
    return deployment.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **body)


def assert_spans_match_tokens(answer, ids):
    """`ids` has the id of each version, in the order in which they must have sampled."""
    spans = answer["weight_versions"]
    assert [span["version"] for span in spans] == list(ids)
    assert [span["start"] for span in spans] == [0, *(span["end"] for span in spans[:-1])]
    expected = [BASE_TOKEN + ids[s["version"]] for s in spans for _ in range(s["start"], s["end"])]
    assert answer["token_ids"] == expected


async def test_keep_freezes_a_request_through_an_update_and_a_restart(deployment, allowed):
    running = await begin(deployment)
    assert (await deployment.post("/pause?mode=keep")).json() == {"status": "paused"}
    frozen = len(outputs(deployment)[0])
    assert (await update(deployment, allowed, weight_version="v1")).json()["success"]
    deployment.start_supervisor()
    await deployment.restart_scheduler()
    assert await deployment.get("/is_paused") == {"is_paused": True}
    assert await deployment.get("/weight_info") == {"weight_version": "v1"}
    assert (await deployment.post("/resume")).json() == {"status": "resumed"}
    answer = await choice(running)
    assert_spans_match_tokens(answer, {"default": 0, "v1": 1})
    assert answer["weight_versions"][0]["end"] == frozen


async def test_a_stream_has_its_spans_in_its_last_chunk_alone(deployment, allowed):
    running = await begin(deployment, body=LONG | {"stream": True})
    assert (await update(deployment, allowed)).json()["weight_version"] == "1"
    lines = (await running).text.splitlines()
    *others, last = [json.loads(x[6:])["choices"][0] for x in lines if x.startswith("data: {")]
    assert not any("weight_versions" in each for each in others)
    tokens = [token for each in (*others, last) for token in each["token_ids"]]
    assert_spans_match_tokens(last | {"token_ids": tokens}, {"default": 0, "1": 1})
    assert "weight_versions" not in await choice(deployment.post("/v1/completions", **SHORT))


async def test_abort_ends_open_requests_in_each_protocols_words(deployment):
    completion = await begin(deployment)
    message = await begin(deployment, "/v1/messages", {"messages": HELLO, "max_tokens": 900})
    response = await begin(deployment, "/v1/responses", {"input": "Hello"})
    in_batch = asyncio.create_task(
        Serving(deployment.frontend).complete("/v1/completions", LONG, "")
    )
    await until(lambda: len(outputs(deployment)) == 4 and all(outputs(deployment)))
    await deployment.post("/pause")
    answer = await choice(completion)
    assert answer["finish_reason"] == "abort"
    assert_spans_match_tokens(answer, {"default": 0})
    assert anthropic.types.Message(**(await message).json()).stop_reason == "pause_turn"
    assert openai.types.responses.Response(**(await response).json()).status == "incomplete"
    with pytest.raises(ApiError) as failure:
        await in_batch
    assert failure.value.retryable

    later = deployment.post("/v1/completions", **SHORT)
    await until(lambda: deployment.frontend.client.accepted_requests)
    await deployment.post("/resume")
    assert (await choice(later))["finish_reason"] == "length"


async def test_an_update_behind_a_waiting_pause_lets_open_requests_finish(deployment, allowed):
    running = await begin(deployment)
    pausing = deployment.post("/pause?mode=wait")
    await until(lambda: deployment.manager.state.pause)
    assert (await update(deployment, allowed)).status_code == (await pausing).status_code == 200
    assert_spans_match_tokens(await choice(running), {"default": 0})


async def test_a_resume_does_not_wait_for_a_waiting_pause(deployment):
    running = await begin(deployment)
    deployment.worker.running.clear()
    pausing = deployment.post("/pause?mode=wait")
    await until(lambda: deployment.manager.state.pause)
    assert (await deployment.post("/resume")).status_code == 200
    assert "resumed before" in (await pausing).json()["error"]["message"]
    deployment.worker.running.set()
    assert (await choice(running))["finish_reason"] == "length"


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("killed", ["nothing", "supervisor", "scheduler"])
async def test_an_update_ends_all_new_or_all_old_and_says_which(deployment, allowed, killed, fails):
    deployment.worker.model.weights_errors = {"v1": "a file is cut"} if fails else {}
    running = await begin(deployment)
    deployment.worker.running.clear()
    updating = update(deployment, allowed, weight_version="v1")
    await until(lambda: deployment.manager.state.HasField("next_weights"))
    if killed == "supervisor":
        deployment.start_supervisor()
    elif killed == "scheduler":
        await deployment.restart_scheduler()
    deployment.worker.running.set()
    reply = await updating
    assert (reply.status_code, reply.json()["success"]) == ((400, False) if fails else (200, True))
    assert ("a file is cut" in reply.json()["message"]) == fails
    assert await deployment.get("/weight_info") == {"weight_version": "default" if fails else "v1"}
    ids = {"default": 0} if fails else {"default": 0, "v1": 1}
    assert_spans_match_tokens(await choice(running), ids)
    assert deployment.saved.last_weights_id == 1


async def test_updates_take_turns(deployment, allowed):
    replies = await asyncio.gather(*(update(deployment, allowed) for _ in range(3)))
    assert sorted(reply.json()["weight_version"] for reply in replies) == ["1", "2", "3"]


@pytest.mark.parametrize(("failures", "is_final"), [(1, True), (3, False)])
async def test_weights_on_which_no_worker_starts_are_dropped(
    deployment, allowed, failures, is_final
):
    deployment.worker.running.clear()
    updating = update(deployment, allowed)
    await until(lambda: deployment.manager.wanted_weights.id == 1)
    for _ in range(failures):
        assert deployment.manager.wanted_weights.id == 1
        deployment.manager.on_replica_failure(0, "worker 0 died", is_final)
    assert deployment.manager.wanted_weights.id == 0
    deployment.worker.running.set()
    assert "stay at the version default" in (await updating).json()["message"]


async def test_a_load_that_ray_repeats_is_no_second_load(deployment, allowed, monkeypatch):
    applied = asyncio.Event()
    monkeypatch.setattr(deployment, "wait_until_applied", lambda _: _after(applied))
    loading = load(deployment, "a", allowed / "one")
    await until(lambda: deployment.saved.state.loras)
    deployment.start_supervisor()
    applied.set()
    assert (await loading).status_code == 200
    assert deployment.saved.state.revision == 2


async def _after(event):
    await event.wait()


async def test_a_name_means_its_latest_adapter_on_every_protocol(deployment, allowed):
    async def ask_all():
        bodies = {
            "/v1/completions": SHORT,
            "/v1/chat/completions": {"messages": HELLO, "max_tokens": 1},
            "/v1/messages": {"messages": HELLO, "max_tokens": 1},
            "/v1/responses": {"input": "Hello", "max_output_tokens": 1},
        }
        return [await deployment.post(route, model="a", **body) for route, body in bodies.items()]

    expected = []
    for folder in ("one", "two"):
        assert (await load(deployment, "a", allowed / folder, load_inplace=True)).is_success
        assert [reply.json()["model"] for reply in await ask_all()] == ["a"] * 4
        expected += [deployment.saved.state.loras[0].digest] * 4
    await deployment.post("/v1/completions", model="base", **SHORT)
    assert deployment.worker.model.admitted == [*expected, None]
    assert len(set(expected)) == 2
    cards = (await deployment.get("/v1/models"))["data"]
    assert [(card["id"], card["parent"]) for card in cards] == [("base", None), ("a", "base")]

    running = await begin(deployment, body=LONG | {"model": "a"})
    assert (await deployment.post("/v1/unload_lora_adapter", lora_name="a")).is_success
    assert [reply.status_code for reply in await ask_all()] == [404] * 4
    await deployment.restart_scheduler()
    assert (await choice(running))["finish_reason"] == "length"
    assert deployment.worker.model.admitted[-1] == expected[-1]


async def test_an_ingress_that_missed_a_change_never_uses_the_old_adapter(deployment, allowed):
    await load(deployment, "a", allowed / "two")
    new = deployment.saved.state.loras[0]
    for name in ("a", "gone"):
        await load(deployment, name, allowed / "one", load_inplace=True)
    await deployment.scheduler.stop()
    await until(lambda: not deployment.frontend.client.serving)
    asking = [deployment.post("/v1/completions", model=name, **SHORT) for name in ("a", "gone")]
    await until(lambda: len(outputs(deployment)) == 2)
    deployment.saved.state = EngineState(revision=9, loras=[new])
    deployment.start_supervisor()
    await deployment.start_scheduler()
    assert [(await each).status_code for each in asking] == [200, 404]
    assert deployment.worker.model.admitted == [new.digest]


async def test_a_reset_empties_the_prefix_cache(deployment):
    async def cached():
        reply = await deployment.post("/v1/completions", prompt=[9] * 40, max_tokens=1)
        return reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [await cached(), await cached()] == [0, 32]
    await deployment.post("/pause?mode=keep&clear_cache=false")
    await deployment.post("/resume")
    assert await cached() == 32
    await deployment.post("/reset_prefix_cache")
    assert await cached() == 0
