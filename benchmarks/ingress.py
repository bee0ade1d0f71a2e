"""Streamed tokens a second through the real ingress, against a bare Serve app and a release's.

They take turns under the same client. Behind an ingress are the real scheduler and a stand-in
worker, which share the machine's cores with it. The bare app sends constant chunks. An ingress
merges the tokens that pile up into one chunk, so chunks a second are reported too.
"""

import argparse
import asyncio
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import orjson
from starlette.requests import Request
from starlette.responses import StreamingResponse

from benchmarks.reporting import report, spread
from benchmarks.stand_in_engine import SECRET, engine_config_for, stand_in_engine
from podserve.cluster.runtime.launcher.ray_session import RaySession  # noqa: F401
from podserve.cluster.runtime.network import free_port
from tests.support.server import ROOT

# It runs in this checkout and in a release's, whose module has the same names.
_SERVE = """
import sys
from benchmarks.ingress import RaySession, deploy, stand_in_engine
slots, step_seconds = int(sys.argv[1]), float(sys.argv[2])
with RaySession() as ray, stand_in_engine(slots, step_seconds) as address:
    ray.connect()
    print("Serving at", deploy(slots, address), flush=True)
    sys.stdin.read()
"""
# The same application under uvicorn alone, which shows what Serve's proxy costs.
_WITHOUT_SERVE = """
import sys
from benchmarks.ingress import serve_directly
serve_directly(int(sys.argv[1]), float(sys.argv[2]))
"""
# The stand-in has pages for 384 tokens a slot, and a context of 1,024.
_SLOTS_PER_STREAM = 3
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


def serve_directly(slots: int, step_seconds: float) -> None:
    import uvicorn

    async def serve(address: str) -> None:
        app, port = await Real(slots, address).__serve_build_asgi_app__(), free_port()
        server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, log_level="warning"))
        serving = asyncio.create_task(server.serve())
        while not server.started:
            await asyncio.sleep(0.1)
        print(f"Serving at http://127.0.0.1:{port}", flush=True)
        await asyncio.to_thread(sys.stdin.read)
        server.should_exit = True
        await serving

    with stand_in_engine(slots, step_seconds) as address:
        asyncio.run(serve(address))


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


@contextmanager
def serving(code: str, checkout: Path, options: argparse.Namespace) -> Iterator[str]:
    """The URL at which the code serves, in that checkout."""
    python = sys.executable if checkout == ROOT else checkout / ".venv/bin/python"
    sizes = (options.streams * _SLOTS_PER_STREAM, options.step_ms / 1000)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [python, "-c", code, *map(str, sizes)]
    with subprocess.Popen(command, cwd=checkout, text=True, **pipes) as child:
        url = next((x.split()[-1] for x in child.stdout if x.startswith("Serving at")), None)
        assert url, f"the ingress of {checkout} did not start"
        yield url
        child.communicate()


def compare(urls: dict[str, str], tokens: int, options: argparse.Namespace) -> None:
    found: dict[str, list[tuple[float, float]]] = {name: [] for name in urls}
    for _ in range(options.rounds):
        for name, url in urls.items():
            found[name].append(asyncio.run(rates(url, options.streams, tokens)))
    ours, our_chunks = zip(*found.pop("ours"), strict=True)
    for name, rounds in found.items():
        theirs, their_chunks = zip(*rounds, strict=True)
        report(
            f"Streamed tokens a second in answers of {tokens}, the ingress against {name}",
            median(ours) / median(theirs),
            f"{options.streams} streams: {spread(ours)} tokens in {median(our_chunks):.0f} chunks "
            f"a second, against {spread(theirs)} in {median(their_chunks):.0f}",
            at_least={"a bare Serve app": 0.7, "the release's": 2}.get(name),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--streams", type=int, default=256)
    add("--tokens", type=int, nargs="+", default=[256, 960], help="of each stream, at most 960")
    add("--step-ms", type=float, default=1, help="the stand-in's time for a step")
    add("--rounds", type=int, default=5)
    add("--release", type=Path, help="a checkout of a release, installed in its own .venv")
    add("--quick", action="store_true", help="see that the benchmark runs")
    options = parser.parse_args()
    if options.quick:
        options.streams, options.tokens, options.rounds = 16, [32], 1

    with ExitStack() as stack:
        url = stack.enter_context(serving(_SERVE, ROOT, options))
        urls = {"ours": f"{url}/real", "a bare Serve app": f"{url}/bare"}
        urls["itself without Serve"] = stack.enter_context(serving(_WITHOUT_SERVE, ROOT, options))
        if release := options.release:
            url = stack.enter_context(serving(_SERVE, release, options))
            urls["the release's"] = f"{url}/real"
        for url in urls.values():
            asyncio.run(rates(url, options.streams, 8))
        for tokens in options.tokens:
            compare(urls, tokens, options)


if __name__ == "__main__":
    main()
