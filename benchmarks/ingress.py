"""Streamed tokens a second through the real ingress, against a bare Serve app of constant chunks.

Both run on one Ray Serve, with the same options and the same client, in turns. Behind the ingress
are the real scheduler and a stand-in worker, which share the machine's cores with it. The ingress
merges the tokens that pile up into one chunk, so chunks a second are reported too.
"""

import argparse
import asyncio
import time
from collections.abc import AsyncIterator
from statistics import median
from typing import Any

import aiohttp
import orjson
from starlette.requests import Request
from starlette.responses import StreamingResponse

from benchmarks.reporting import report, spread
from benchmarks.stand_in_engine import SECRET, engine_config_for, stand_in_engine
from podserve.cluster.runtime.launcher.ray_session import RaySession
from podserve.cluster.runtime.network import free_port
from tests.support.server import ROOT

_CHUNK = (
    b'data: {"id":"chatcmpl-00000000000000000000000000000000","object":"chat.completion.chunk",'
    b'"created":1700000000,"model":"HuggingFaceTB/SmolLM2-135M-Instruct","choices":[{"index":0,'
    b'"delta":{"content":" word"},"logprobs":null,"finish_reason":null}],"usage":null}\n\n'
)
_DONE = b"data: [DONE]\n\n"


class Bare:
    async def __call__(self, request: Request) -> StreamingResponse:
        count = (await request.json())["max_tokens"]

        async def chunks() -> AsyncIterator[bytes]:
            for _ in range(count):
                yield _CHUNK
                # Streams take turns, as they do when tokens come step by step.
                await asyncio.sleep(0)
            yield b'data: {"usage":{"completion_tokens":%d}}\n\n' % count + _DONE

        return StreamingResponse(chunks(), media_type="text/event-stream")


class Real:
    def __init__(self, streams: int, address: str) -> None:
        from podserve.cluster.runtime.actors.logs import publish_logs

        publish_logs()
        self._engine_config, self._address = engine_config_for(streams), address

    async def __serve_build_asgi_app__(self) -> Any:
        from podserve.cluster.api.app import build_app
        from podserve.cluster.api.deployments import Deployment, DeploymentRouter
        from podserve.cluster.frontend.client.scheduler_client import SchedulerClient
        from podserve.cluster.frontend.frontend import Frontend

        client = SchedulerClient(self._engine_config.hello(SECRET), self._locate)
        return build_app(DeploymentRouter(Deployment(Frontend(self._engine_config, client))))

    async def _locate(self) -> str:
        return self._address


def deploy(streams: int, address: str) -> str:
    from ray import serve

    port = free_port()
    quiet = {"enable_access_log": False, "log_level": "WARNING"}
    serve.start(http_options={"host": "127.0.0.1", "port": port}, logging_config=quiet)
    deployment = serve.deployment(
        max_ongoing_requests=100_000,
        ray_actor_options={"num_cpus": 0, "runtime_env": {"env_vars": {"PYTHONPATH": str(ROOT)}}},
        logging_config=quiet,
    )
    real = deployment(serve.ingress()(Real)).bind(streams, address)
    serve.run_many(
        [
            serve.RunTarget(real, name="real", route_prefix="/real"),
            serve.RunTarget(deployment(Bare).bind(), name="bare", route_prefix="/bare"),
        ]
    )
    return f"http://127.0.0.1:{port}"


async def stream(http: aiohttp.ClientSession, url: str, number: int, tokens: int) -> int:
    """Returns the number of chunks, having checked that they held all the tokens."""
    body = {
        "messages": [{"role": "user", "content": f"Tell me story number {number}."}],
        "max_tokens": tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with http.post(url + "/v1/chat/completions", json=body) as response:
        response.raise_for_status()
        *chunks, usage, done, _ = (await response.read()).split(b"\n\n")
    assert done + b"\n\n" == _DONE
    assert orjson.loads(usage[6:])["usage"]["completion_tokens"] == tokens
    return len(chunks)


async def rates(url: str, streams: int, tokens: int) -> tuple[float, float]:
    """Tokens and chunks a second."""
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        started = time.perf_counter()
        chunks = await asyncio.gather(*(stream(http, url, i, tokens) for i in range(streams)))
        seconds = time.perf_counter() - started
    return streams * tokens / seconds, sum(chunks) / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=256, help="of each stream, at most 320")
    parser.add_argument("--step-ms", type=float, default=5, help="the stand-in's time for a step")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="see that the benchmark runs")
    options = parser.parse_args()
    if options.quick:
        options.streams, options.tokens, options.rounds = 16, 32, 1

    with RaySession() as ray, stand_in_engine(options.streams, options.step_ms / 1000) as address:
        ray.connect()
        url = deploy(options.streams, address)
        found: dict[str, list[tuple[float, float]]] = {"real": [], "bare": []}
        for name in found:
            asyncio.run(rates(f"{url}/{name}", options.streams, 8))
        for _ in range(options.rounds):
            for name, rounds in found.items():
                rounds.append(asyncio.run(rates(f"{url}/{name}", options.streams, options.tokens)))

    (tokens, chunks), (bare, _) = (zip(*rounds, strict=True) for rounds in found.values())
    report(
        "Streamed tokens a second, the ingress against a bare Serve app",
        median(tokens) / median(bare),
        f"{options.streams} streams: {spread(tokens)} tokens in {spread(chunks)} chunks a second, "
        f"against {spread(bare)} chunks of one token",
        at_least=0.7,
    )


if __name__ == "__main__":
    main()
