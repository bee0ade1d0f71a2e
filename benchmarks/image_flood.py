"""Chat streams' gaps between tokens, and each process's memory, during a flood of image requests.

Starts `podserve serve`, times some streams alone, then sends many different photos at once and
times the same streams again. Image requests that still wait at the end are cancelled.
"""

import argparse
import asyncio
import json
import shlex
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from itertools import count, pairwise
from pathlib import Path

import aiohttp
import numpy as np
from PIL import Image

from benchmarks.reporting import report
from tests.support.launcher import Command, podserve, with_defaults
from tests.support.pictures import chat, draw, saved
from tests.support.server import Server
from tests.support.vision_models import SMOLVLM, tiny_idefics3

# The parts of podserve, by a word in their processes' titles.
PARTS = ("ingress", "scheduler", "worker", "supervisor", "proxy")
HEADERS = {"content-type": "application/json"}


def main() -> None:
    options = parse_options()
    bodies = [image_request(seed) for seed in range(options.requests)]
    defaults = {"--port": "0", "--max-model-len": "2048", "--max-num-seqs": "8"}
    with podserve(
        "serve", options.model, *with_defaults(shlex.split(options.flags), defaults)
    ) as command:
        asyncio.run(measure(command, command.server(), bodies, options))


def image_request(seed: int) -> bytes:
    """A JPEG with the grain, and so about the size, of a small photo."""
    grain = np.random.default_rng(seed).integers(0, 256, (480, 640, 3), np.uint8)
    photo = Image.blend(draw(seed, (640, 480)), Image.fromarray(grain), 0.1)
    messages = chat(saved(photo, "JPEG", quality=90), "What is in this picture?")
    return json.dumps({"messages": messages, "max_tokens": 4}).encode()


async def measure(
    command: Command, server: Server, bodies: list[bytes], options: argparse.Namespace
) -> None:
    url, replies = f"{server.url}/v1/chat/completions", Counter[int]()
    connector, patient = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=patient) as session:

        async def send(body: bytes) -> None:
            async with session.post(url, data=body, headers=HEADERS) as response:
                await response.read()
                replies[response.status] += 1

        # The gaps mean nothing unless images are answered, and the first one pays for imports.
        await send(image_request(len(bodies)))
        if not replies.pop(200, 0):
            raise SystemExit(f"An image request got the status {next(iter(replies))}.")
        tiles = server.metric("podserve:encoded_tiles_total")

        arrivals: list[list[float]] = [[] for _ in range(options.streams)]
        tasks = [asyncio.create_task(stream(session, url, times)) for times in arrivals]
        while not all(arrivals):
            await asyncio.wait(tasks, timeout=0.1)
            raise_failures(tasks)
        start = time.monotonic()
        quiet = await peak_memory(command, options.seconds / 4)
        middle = time.monotonic()
        tasks += [asyncio.create_task(send(body)) for body in bodies]
        flooded = await peak_memory(command, options.seconds)
        end = time.monotonic()
        waiting = (await asyncio.to_thread(server.status))["waiting"]
        raise_failures(tasks)
        for task in tasks:
            task.cancel()

    print(f"{len(bodies)} image requests of {sum(map(len, bodies)) / 2**20:.0f} MiB in all")
    print(
        f"After {end - middle:.0f} s: {replies[200]} answered, {replies.total() - replies[200]} "
        f"refused, {waiting} in the scheduler's queue, "
        f"{server.metric('podserve:encoded_tiles_total') - tiles:.0f} tiles encoded\n"
    )
    report_gaps(gaps(arrivals, start, middle), gaps(arrivals, middle, end))
    report_memory(quiet, flooded)


async def stream(session: aiohttp.ClientSession, url: str, times: list[float]) -> None:
    """One chat that runs to the end of the context, again and again. NaN parts the replies."""
    for turn in count():
        messages = [{"role": "user", "content": f"Tell me story number {turn}."}]
        body = {"messages": messages, "stream": True, "ignore_eos": True, "return_token_ids": True}
        async with session.post(url, json=body, raise_for_status=True) as response:
            async for line in response.content:
                if line.startswith(b"data: {"):
                    tokens = json.loads(line[6:])["choices"][0].get("token_ids") or ()
                    times += [time.monotonic()] * len(tokens)
        times.append(np.nan)


def raise_failures(tasks: Iterable[asyncio.Task[None]]) -> None:
    for task in tasks:
        if task.done():
            task.result()


async def peak_memory(command: Command, seconds: float) -> Counter[str]:
    peaks, deadline = Counter[str](), time.monotonic() + seconds
    while time.monotonic() < deadline:
        peaks |= await asyncio.to_thread(memory, command)
        await asyncio.sleep(0.5)
    return peaks


def memory(command: Command) -> Counter[str]:
    """Resident MiB by part."""
    found = Counter[str]()
    for pid in command.family():
        with suppress(OSError, IndexError):
            title = Path(f"/proc/{pid}/cmdline").read_text().split("\0")[0].lower()
            named = (part for part in PARTS if title.startswith("ray::") and part in title)
            kib = Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]
            found[next(named, "the rest")] += int(kib) // 1024
    return found


def gaps(arrivals: list[list[float]], start: float, end: float) -> np.ndarray:
    """In ms. A stream that has gone silent counts with its silence so far."""
    pairs = (pair for times in arrivals for pair in pairwise([*times, np.inf]))
    return np.array([1000 * (min(b, end) - a) for a, b in pairs if b > start and a < end])


def report_gaps(quiet: np.ndarray, flooded: np.ndarray) -> None:
    print(f"{'Gap between tokens, ms':<24}{'alone':>10}{'flooded':>10}{'ratio':>10}")
    for name, percentile in (("median", 50), ("90%", 90), ("99%", 99), ("longest", 100)):
        before, during = np.percentile(quiet, percentile), np.percentile(flooded, percentile)
        print(f"{name:<24}{before:>10.1f}{during:>10.1f}{during / max(before, 0.1):>10.1f}")
    print(f"{'gaps counted':<24}{len(quiet):>10}{len(flooded):>10}\n")
    before, during = np.percentile(quiet, 99), np.percentile(flooded, 99)
    detail = f"{during:.0f} against {before:.0f} ms\n"
    report("The P99 gap under the flood, against none", during / before, detail, at_most=10)


def report_memory(quiet: Counter[str], flooded: Counter[str]) -> None:
    print(f"{'Peak resident MiB':<24}{'alone':>10}{'flooded':>10}{'growth':>10}")
    for part in sorted(flooded):
        print(f"{part:<24}{quiet[part]:>10}{flooded[part]:>10}{flooded[part] - quiet[part]:>+10}")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model", default=SMOLVLM)
    add("--requests", type=int, default=1000, help="image requests, all sent at once")
    add("--streams", type=int, default=4, help="chat streams beside them")
    add("--seconds", type=float, default=60, help="how long to watch the flood")
    add("--flags", default="", help='more flags for podserve, as --flags="--max-num-seqs 16"')
    add("--quick", action="store_true", help="a tiny model, to see that the benchmark runs")
    options = parser.parse_args()
    if options.quick:
        options.model, options.requests, options.seconds = tiny_idefics3(), 50, 8
    return options


if __name__ == "__main__":
    main()
