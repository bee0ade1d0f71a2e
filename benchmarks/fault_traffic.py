"""The requests of the fault run: every kind of state, in every protocol."""

import json
import random
import threading
import time
from dataclasses import dataclass, field
from typing import Any

import requests

from tests.support.pictures import chat, draw
from tests.support.server import Server

MODEL, ADAPTER = "llm", "adapter"
# Longer than the server's own --recovery-timeout, so that its error comes first.
_SILENCE_SECONDS = 1200
_ENDS = (b"data: [DONE]", b"event: response.completed", b"event: response.incomplete")


@dataclass(frozen=True)
class Kind:
    route: str
    body: dict[str, Any]


@dataclass
class Reply:
    kind: str
    started: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    # By choice.
    texts: dict[int, str] = field(default_factory=dict)
    logprobs: list[float] = field(default_factory=list)
    error: str | None = "it was cut off"

    def equals(self, other: "Reply") -> bool:
        if self.texts != other.texts or len(self.logprobs) != len(other.logprobs):
            return False
        return all(abs(a - b) < 1e-3 for a, b in zip(self.logprobs, other.logprobs, strict=True))


def request_kinds(server: Server, tokens: int) -> dict[str, Kind]:
    base = {"model": MODEL, "stream": True, "max_tokens": tokens}
    seeded = base | {"temperature": 1, "seed": 7, "ignore_eos": True}
    prompt = seeded | {"prompt": "a seeded one"}
    question = [{"role": "user", "content": "a question"}]
    text = server.complete(**prompt | {"stream": False, "seed": 9})["choices"][0]["text"]
    completions = {
        "greedy": {"temperature": 0},
        "logprobs": {"logprobs": 2, "top_p": 0.9, "top_k": 40},
        "prompt logprobs": {"prompt": list(range(20, 60)), "echo": True, "logprobs": 0},
        "penalties": {"frequency_penalty": 0.7, "repetition_penalty": 1.2, "logit_bias": {30: 2}},
        "grammar": {
            "structured_outputs": {"regex": "([a-m]{3}-[n-z]{2}:){40}"},
            "ignore_eos": False,
        },
        # The text is held back while the stop string grows.
        "stop string": {"seed": 9, "stop": [text[len(text) // 4 : -2]]},
        "two choices": {"n": 2},
        "adapter": {"model": ADAPTER},
        "not streamed": {"stream": False},
    }
    responses = {"model": MODEL, "stream": True, "max_output_tokens": tokens, "temperature": 0}
    return {name: Kind("/v1/completions", prompt | body) for name, body in completions.items()} | {
        "chat": Kind("/v1/chat/completions", seeded | {"messages": question}),
        "image": Kind("/v1/chat/completions", seeded | {"messages": chat(draw(), "a picture")}),
        "responses": Kind("/v1/responses", responses | {"input": question}),
        "messages": Kind("/v1/messages", base | {"messages": question, "temperature": 0}),
    }


def send(server: Server, name: str, kind: Kind) -> Reply:
    reply = Reply(name)
    try:
        with requests.Session() as http:
            http.trust_env = False
            url = server.url + kind.route
            response = http.post(url, json=kind.body, stream=True, timeout=_SILENCE_SECONDS)
            if not response.ok:
                reply.error = f"{response.status_code} {response.text}"
            elif kind.body["stream"]:
                _read_stream(response, reply)
            else:
                _take_event(response.json(), reply)
                reply.error = None
    except (requests.RequestException, ValueError) as error:
        reply.error = repr(error)
    reply.ended = time.monotonic()
    return reply


def _read_stream(response: requests.Response, reply: Reply) -> None:
    for line in response.iter_lines(chunk_size=None):
        if line in (*_ENDS, b"event: message_stop"):
            reply.error = None
        elif line.startswith(b"data: {"):
            _take_event(json.loads(line[6:]), reply)


def _take_event(event: dict[str, Any], reply: Reply) -> None:
    if event.get("error") or event.get("type") in ("error", "response.failed"):
        raise ValueError(json.dumps(event))
    pieces = {}
    for choice in event.get("choices", ()):
        pieces[choice["index"]] = choice.get("text") or choice.get("delta", {}).get("content")
        scores = (choice.get("logprobs") or {}).get("token_logprobs", ())
        reply.logprobs += [score for score in scores if score is not None]
    if event.get("type") == "response.output_text.delta":
        pieces[0] = event["delta"]
    elif event.get("type") == "content_block_delta":
        pieces[0] = event["delta"]["text"]
    for index, piece in pieces.items():
        reply.texts[index] = reply.texts.get(index, "") + (piece or "")


class Traffic:
    """`active` of the clients send one request after the other, each of a random kind."""

    def __init__(self, server: Server, kinds: dict[str, Kind], clients: int, seed: int) -> None:
        self.active = clients
        self.replies: list[Reply] = []
        self._server, self._kinds, self._stop = server, kinds, threading.Event()
        self._threads = [
            threading.Thread(target=self._run, args=(n, random.Random(f"{seed}/{n}")), daemon=True)
            for n in range(clients)
        ]
        for thread in self._threads:
            thread.start()

    def finish(self) -> None:
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _run(self, number: int, rng: random.Random) -> None:
        while not self._stop.wait(0.05 if number < self.active else 1):
            if number < self.active:
                name = rng.choice(list(self._kinds))
                self.replies.append(send(self._server, name, self._kinds[name]))
