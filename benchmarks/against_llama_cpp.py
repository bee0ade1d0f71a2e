"""podserve against llama.cpp's server with SmolLM2-135M, both in float32 and in 8 bits, over HTTP.

The four engines take turns with the same token ids, and only one is up at a time. Each line with a
star is a ratio of medians.
"""

import argparse
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from statistics import median

import requests as http

from benchmarks.engines import CORES, as_run, replies
from benchmarks.reporting import report, spread
from benchmarks.workloads import CHAT, LONG_PROMPTS, ONE_STREAM, SMOKE, Traffic
from podserve.cluster.bench.client import Target
from podserve.cluster.bench.load import Load
from podserve.cluster.bench.stream import RequestResult
from podserve.cluster.bench.summary import summarize
from podserve.cluster.runtime.network import free_port
from tests.support.launcher import launch
from tests.support.models import SMOLLM
from tests.support.server import wait_for

FLOAT32, W8A8 = "podserve, float32", "podserve, w8a8"
LLAMA_FLOAT32, LLAMA_Q8 = "llama.cpp, float32", "llama.cpp, Q8_0"
ONE, FOUR = "one stream", "four streams"
TRAFFIC = {
    ONE: ONE_STREAM,
    FOUR: replace(ONE_STREAM, at_once=4, count=4),
    "chat": CHAT,
    "long prompts": LONG_PROMPTS,
}
GOALS = {
    (FLOAT32, LLAMA_FLOAT32): {"chat": 1.2, "long prompts": 1.2, ONE: 0.9},
    (W8A8, LLAMA_Q8): {"chat": 1.3, "long prompts": 1.3, ONE: 0.7},
    (W8A8, FLOAT32): {"chat": 2.0, "long prompts": None, ONE: None},
}
# Rounding may tip a close call between two tokens, after which two greedy texts part for good.
# llama.cpp rounds more, and its `ignore_eos` bans the token where podserve writes it and goes on.
_AGREEING_CHARACTERS, _AGREEING_SHARE = 32, 0.8

# By engine and traffic: the replies of each round.
Rounds = dict[tuple[str, str], list[list[RequestResult]]]


@contextmanager
def llama_cpp(binary: Path, gguf: Path, traffic: Traffic) -> Iterator[str]:
    """The URL of llama.cpp's server, with a slot for each stream of `traffic`.

    It keeps its defaults of flash attention and a float16 KV cache, which is half the bytes.
    """
    port = free_port()
    slot = -(-(traffic.input_len[1] + traffic.output_len[1] + 1) // 256) * 256
    options = (
        f"--host 127.0.0.1 --port {port} --offline --no-webui --log-verbosity 1 --threads {CORES} "
        f"--parallel {traffic.at_once} --ctx-size {slot * traffic.at_once} "
        # No prompt comes twice, so saving old ones would only cost it time.
        "--cache-ram 0"
    )
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile("w+") as log:
        command = [binary, "--model", gguf, *options.split()]
        server = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            wait_for(lambda: server.poll() is not None or _is_healthy(url), "llama.cpp")
            log.seek(0)
            assert server.poll() is None, f"llama.cpp did not start:\n{log.read()}"
            yield url
        finally:
            server.kill()
            server.wait()


def _is_healthy(url: str) -> bool:
    with suppress(http.ConnectionError), http.Session() as session:
        session.trust_env = False
        return session.get(f"{url}/health", timeout=60).ok
    return False


def run_turn(options: argparse.Namespace, is_full: bool, rounds: Rounds) -> None:
    """The two single streams, which follow the memory's speed most closely, are run in a row."""
    counts = {name: options.rounds if name in (ONE, FOUR) else int(is_full) for name in TRAFFIC}
    requests = {name: [TRAFFIC[name].requests() for _ in range(counts[name])] for name in TRAFFIC}

    def run(engine: str, url: str, name: str) -> None:
        target = Target(f"{url}/v1", SMOLLM, timeout=1800)
        replies(target, SMOKE.requests(), SMOKE.at_once)
        for each in requests[name]:
            rounds[engine, name].append(replies(target, each, TRAFFIC[name].at_once))
        print(f"{engine}, {name}: {spread(rates(rounds, engine, name))} output tokens/s so far")

    for ours, theirs, gguf in (
        (FLOAT32, LLAMA_FLOAT32, options.float32),
        (W8A8, LLAMA_Q8, options.q8_0),
    ):
        for name in filter(counts.get, ("long prompts", "chat", ONE)):
            with llama_cpp(options.llama_server, gguf, TRAFFIC[name]) as url:
                run(theirs, url, name)
        flags = {"quantization": "w8a8"} if ours == W8A8 else {}
        with launch(SMOLLM, dtype="float32", max_model_len=8192, **flags) as server:
            for name in filter(counts.get, TRAFFIC):
                run(ours, server.url, name)
            assert not server.metric("podserve:compilations_after_warmup_total")


def rates(rounds: Rounds, engine: str, traffic: str) -> list[float]:
    found = rounds[engine, traffic]
    return [sum(each.completion_tokens for each in got) / as_run(got).seconds for got in found]


def compare(rounds: Rounds) -> None:
    for (ours, theirs), goals in GOALS.items():
        for traffic, goal in goals.items():
            a, b = rates(rounds, ours, traffic), rates(rounds, theirs, traffic)
            detail = f"{spread(a)} against {spread(b)} output tokens/s"
            report(f"{traffic}: {ours} against {theirs}", median(a) / median(b), detail, goal)
    for engine, goal in ((FLOAT32, 1.3), (W8A8, None)):
        one, four = (
            [summarize(got, Load()).time_per_token_ms.median for got in rounds[engine, traffic]]
            for traffic in (ONE, FOUR)
        )
        name = f"a step of four streams against one stream's: {engine}"
        detail = f"{spread(four)} against {spread(one)} ms"
        report(name, median(four) / median(one), detail, at_most=goal)


def texts_agree(rounds: Rounds) -> bool:
    ours, theirs = (
        [reply.text for name in GOALS[W8A8, LLAMA_Q8] for got in rounds[e, name] for reply in got]
        for e in (FLOAT32, LLAMA_FLOAT32)
    )
    starts = slice(_AGREEING_CHARACTERS)
    agreeing = sum(a[starts] == b[starts] for a, b in zip(ours, theirs, strict=True))
    print(f"In float32, {agreeing} of {len(ours)} texts begin as llama.cpp's do.")
    return agreeing >= _AGREEING_SHARE * len(ours)


def plot(rounds: Rounds, path: Path) -> None:
    from matplotlib.figure import Figure

    colors = {FLOAT32: "#6baed6", LLAMA_FLOAT32: "#bdbdbd", W8A8: "#08519c", LLAMA_Q8: "#636363"}
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    panels = figure.subplots(1, 3, sharey=True)
    for axes, traffic in zip(panels, (ONE, "chat", "long prompts"), strict=True):
        values = [median(rates(rounds, engine, traffic)) for engine in colors]
        axes.bar_label(
            axes.barh(list(colors), values, color=colors.values()), fmt="%.0f", padding=3
        )
        axes.set(title=traffic.capitalize(), xlabel="Output tokens a second")
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("llama_server", type=Path, help="llama.cpp's server, built for this machine")
    add("float32", type=Path, help="the model, converted with --outtype f32")
    add("q8_0", type=Path, help="the same with --outtype q8_0")
    add("--turns", type=int, default=3)
    add("--full-turns", type=int, default=3, help="those with a round of chat and of long prompts")
    add("--rounds", type=int, default=5, help="of one stream and of four, in each turn")
    add("--plot", type=Path, help="a PNG file to draw the medians in")
    options = parser.parse_args()
    for path in (options.llama_server, options.float32, options.q8_0):
        if not path.is_file():
            parser.error(f"there is no file {path}")
    sys.stdout.reconfigure(line_buffering=True)
    rounds: Rounds = defaultdict(list)
    for turn in range(options.turns):
        run_turn(options, turn < options.full_turns, rounds)
    compare(rounds)
    if options.plot:
        plot(rounds, options.plot)
    if not texts_agree(rounds):
        sys.exit("The texts disagree, so the ratios count for nothing.")


if __name__ == "__main__":
    main()
