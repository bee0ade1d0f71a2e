"""A scheduler that says what a test tells it to, behind the real link, frontend and routes."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass

import aiohttp
import grpc
import orjson
import uvicorn

from podserve.cluster.api.app import build_app
from podserve.cluster.api.deployments import Deployment, DeploymentRouter
from podserve.cluster.config.engine import build_engine_config
from podserve.cluster.config.parsing import parse_settings
from podserve.cluster.frontend.client.scheduler_client import SchedulerClient
from podserve.cluster.frontend.frontend import Frontend
from podserve.protos import scheduler_pb2_grpc
from podserve.protos.engine_state_pb2 import EngineState
from podserve.protos.handshake import GRPC_OPTIONS, refusal
from podserve.protos.sampling_pb2 import TokenLogprobs
from podserve.protos.scheduler_pb2 import (
    Cancel,
    Description,
    Finish,
    Request,
    Submission,
    ToIngress,
)
from tests.support.server import route_of

PATIENCE = 120


async def until(condition: Callable[[], object]):
    async with asyncio.timeout(PATIENCE):
        while not (value := condition()):
            await asyncio.sleep(0.005)
    return value


def score(logprob: float, top: dict[int, float] | None = None) -> TokenLogprobs:
    top = top or {}
    return TokenLogprobs(logprob=logprob, rank=1, top_tokens=top, top_logprobs=top.values())


def _whole_requests(parts: list[Submission]) -> list[Request]:
    """Each with its own copy of what the submission holds once."""
    requests = [request for part in parts for request in part.requests]
    for index, request in enumerate(requests):
        request.sampling.MergeFrom(parts[0].shared)
        if request.repeats_prompt:
            request.prompt.extend(requests[index - 1].prompt)
            request.images.extend(requests[index - 1].images)
    return requests


class ScriptedScheduler(scheduler_pb2_grpc.SchedulerServicer):
    def __init__(self, hello):
        self.hello = hello
        self.address = ""
        # What a new stream is told first.
        self.state: EngineState | None = EngineState(revision=1, weights={"version": "default"})
        self.confirmed_revision = 0
        self.cancels: list[Cancel] = []
        self.message_sizes: list[int] = []
        self.submissions: asyncio.Queue[list[Request]] = asyncio.Queue()
        self._outbox: asyncio.Queue[ToIngress] = asyncio.Queue()
        self._submitted: set[int] = set()
        self._forgotten: set[int] = set()

    async def start(self) -> None:
        self._outbox = asyncio.Queue()
        self._server = grpc.aio.server(options=GRPC_OPTIONS)
        scheduler_pb2_grpc.add_SchedulerServicer_to_server(self, self._server)
        port = self._server.add_insecure_port("127.0.0.1:0")
        await self._server.start()
        self.address = f"127.0.0.1:{port}"

    async def stop(self) -> None:
        self.address = ""
        await self._server.stop(None)

    def forget_requests(self) -> None:
        """Keeps those so far out of `cancels`, even if a cancel is still on its way."""
        self._forgotten |= self._submitted
        self.cancels.clear()

    async def locate(self) -> str:
        if not self.address:
            raise LookupError("no scheduler is running")
        return self.address

    async def submission(self) -> list[Request]:
        return await asyncio.wait_for(self.submissions.get(), PATIENCE)

    async def accept(self) -> list[Request]:
        requests = await self.submission()
        self.send(accepted=[requests[0].id])
        return requests

    def send(self, **fields) -> None:
        self._outbox.put_nowait(ToIngress(**fields))

    def emit(
        self, request: Request, tokens: Iterable[int], scores: Iterable[TokenLogprobs] = ()
    ) -> None:
        tokens, scores = list(tokens), list(scores)
        ids = [request.id] * len(tokens)
        self.send(ids=ids, tokens=tokens, logprob_rows=range(len(scores)), logprobs=scores)

    def finish(self, request: Request, reason=Finish.LENGTH, **fields) -> None:
        self.send(finishes=[Finish(id=request.id, reason=reason, **fields)])

    async def Describe(self, request, context):
        return Description(status_json='{"serving": true}', metrics_text="up 1\n")

    async def Generate(self, request_iterator, context):
        if reason := refusal(self.hello, (await context.read()).hello):
            await context.abort(grpc.StatusCode.PERMISSION_DENIED, reason)
        outbox = self._outbox
        reader = asyncio.create_task(self._read(context))
        try:
            yield ToIngress(serving=True, state=self.state)
            while True:
                yield await outbox.get()
        finally:
            reader.cancel()

    async def _read(self, context) -> None:
        parts: dict[int, list[Submission]] = {}
        while (message := await context.read()) is not grpc.aio.EOF:
            self.message_sizes.append(message.ByteSize())
            self.confirmed_revision = message.state_revision or self.confirmed_revision
            for part in message.submissions:
                parts.setdefault(part.id, []).append(part)
                if not part.has_more:
                    requests = _whole_requests(parts.pop(part.id))
                    self._submitted.update(request.id for request in requests)
                    self.submissions.put_nowait(requests)
            for cancel in message.cancels:
                if cancel.id not in self._forgotten:
                    self.cancels.append(cancel)
                reason = Finish.STOP if cancel.stopped else Finish.CANCELLED
                self.send(finishes=[Finish(id=cancel.id, reason=reason)])


@dataclass
class Ingress:
    scheduler: ScriptedScheduler
    frontend: Frontend
    http: aiohttp.ClientSession
    port: int

    def post(self, **body) -> "asyncio.Task[aiohttp.ClientResponse]":
        """Starts a request. The task ends when the reply's headers are here."""
        return asyncio.ensure_future(self.http.post(route_of(body), json=body))


async def events_of(response: aiohttp.ClientResponse) -> AsyncIterator[dict | str]:
    """Chunks as dicts, and comments and [DONE] as their lines."""
    async for line in response.content:
        if line.startswith(b"data: {"):
            yield orjson.loads(line[6:])
        elif line.strip():
            yield line.decode().strip()


@contextlib.asynccontextmanager
async def scripted_ingress(model, **settings) -> AsyncIterator[Ingress]:
    engine_config = build_engine_config(parse_settings({"model": str(model), **settings}))
    scheduler = ScriptedScheduler(engine_config.hello("secret"))
    frontend = Frontend(engine_config, SchedulerClient(scheduler.hello, scheduler.locate))
    await scheduler.start()
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    port = listener.getsockname()[1]
    # A test that holds the loop past the keep-alive would see its next request's connection close.
    timeouts = {"timeout_graceful_shutdown": 1, "timeout_keep_alive": 3600}
    config = uvicorn.Config(
        build_app(DeploymentRouter(Deployment(frontend))), log_config=None, **timeouts
    )
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    try:
        await asyncio.wait_for(frontend.client.wait_until_serving(), PATIENCE)
        connector = aiohttp.TCPConnector(limit=0)
        url = f"http://127.0.0.1:{port}"
        async with aiohttp.ClientSession(url, connector=connector, read_bufsize=1 << 22) as http:
            yield Ingress(scheduler, frontend, http, port)
    finally:
        server.should_exit = True
        await serving
        await scheduler.stop()
