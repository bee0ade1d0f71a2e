"""What the fault tests share: requests that use every kind of state, and views of the status."""

import contextlib
import os
import signal
import time

import pytest

from tests.support import server as server_support
from tests.support.models import greedy, logprobs
from tests.support.server import Server
from tests.support.streams import Stream

# Few shapes, each compiled when it is first used: every rebuild pays for them again.
SMALL = {
    "enforce_eager": True,
    "check_recompilation": True,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 16,
    "max_model_len": 512,
}
PLAIN = {"prompt": "a plain one", "temperature": 0, "max_tokens": 300, "ignore_eos": True}
SEEDED = PLAIN | {"prompt": "a seeded one", "temperature": 1, "seed": 7}
PATIENCE = 600


def wait_for(condition, what: str, seconds: float = PATIENCE):
    """Polls seldom: each look is a call through several processes, on the workers' own cores."""
    return server_support.wait_for(lambda: condition() or time.sleep(0.25), what, seconds)


def stateful_requests(server: Server) -> list[dict]:
    """Between them: random draws, logprobs, penalties, a grammar and text held for a stop."""
    penalties = {"frequency_penalty": 0.7, "presence_penalty": 0.3, "repetition_penalty": 1.2}
    letters = {"structured_outputs": {"regex": "([a-m]{3}-[n-z]{2}:){40}"}, "ignore_eos": False}
    # The stop string is the 120 characters after the first 12, so they are held while it grows.
    text = server.complete(**SEEDED | {"seed": 9})["choices"][0]["text"]
    return [
        SEEDED | {"logprobs": 2},
        SEEDED | {"seed": 8} | penalties,
        SEEDED | letters,
        SEEDED | {"seed": 9, "stop": [text[12:132]]},
    ]


def undisturbed(server: Server, bodies: list[dict]) -> list[Stream]:
    streams = [stream.join() for stream in [Stream(server, body) for body in bodies]]
    assert all(stream.is_complete and stream.text for stream in streams), [s.error for s in streams]
    return streams


def assert_unchanged(streams: list[Stream], references: list[Stream]) -> None:
    for stream, reference in zip(streams, references, strict=True):
        assert stream.join().is_complete, stream.error
        assert (stream.text, stream.finish_reason) == (reference.text, reference.finish_reason)
        assert stream.logprobs == pytest.approx(reference.logprobs, abs=1e-3)


def greedy_body(prompt: list[int], tokens: int) -> dict:
    return PLAIN | {"prompt": prompt, "max_tokens": tokens, "logprobs": 0}


def assert_equals_transformers(server: Server, model, stream: Stream) -> None:
    """For a stream of a `greedy_body`."""
    assert stream.join().is_complete, stream.error
    prompt, count = stream.body["prompt"], stream.body["max_tokens"]
    tokens = greedy(model, prompt, count)
    assert stream.text == server.post("/detokenize", tokens=tokens).json()["prompt"]
    expected = logprobs(model, prompt + tokens[:-1])[-count:].amax(1).tolist()
    assert stream.logprobs == pytest.approx(expected, abs=1e-3)


@contextlib.contextmanager
def rigged(cluster, name: str, content: str = ""):
    (cluster.rig / name).write_text(content)
    try:
        yield
    finally:
        (cluster.rig / name).unlink()


def replicas(server: Server, state: str | None = None) -> list[dict]:
    """None are known while the scheduler is away."""
    response = server.get("/status")
    found = response.json()["replicas"] if response.status_code == 200 else []
    return [replica for replica in found if state in (None, replica["state"])]


def wait_until_ready(server: Server, count: int) -> list[dict]:
    def settled():
        found = replicas(server)
        return [replica["state"] for replica in found] == ["ready"] * count and found

    return wait_for(settled, f"{count} ready replicas")


def wait_for_health(server: Server, code: int) -> None:
    wait_for(lambda: server.get("/health").status_code == code, f"/health to be {code}")


def restart(server: Server, part: str) -> None:
    """Kills the scheduler or the supervisor, and waits until the new one is in touch."""
    pid = server.status()[part]["pid"]
    os.kill(pid, signal.SIGKILL)

    def is_back():
        response = server.get("/status")
        return response.ok and (response.json()["supervisor"] and response.json()[part]["pid"])

    wait_for(lambda: is_back() not in (pid, None, False), f"a new {part}")


def busiest(server: Server) -> dict:
    replica = max(replicas(server, "ready"), key=lambda replica: replica["running"])
    assert replica["running"]
    return replica


def pids(found: list[dict]) -> set[int]:
    return {worker["pid"] for replica in found for worker in replica["workers"]}
