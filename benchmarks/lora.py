"""What LoRA costs on the chat workload, and how long new weights take, over HTTP.

One server runs without --enable-lora. A second has 8 adapters of rank 16 on every projection, and
gets the requests once for its base model and once spread over the adapters. The sides take turns.
"""

import argparse
import copy
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.engines import as_run, replies
from benchmarks.reporting import report, spread
from benchmarks.workloads import CHAT, SMOKE, Traffic
from podserve.cluster.bench.client import Target
from podserve.cluster.bench.workload import SampleRequest
from podserve.worker.backend.device import Device
from podserve.worker.files.model_files import ModelFiles
from podserve.worker.weights.loader import load_weights
from tests.support.adapters import adapted_logprobs, save_adapter
from tests.support.engine import engine_config_for
from tests.support.launcher import launch
from tests.support.models import SMOLLM, reference
from tests.support.server import Server
from tests.support.sharded import new_process

ADAPTERS, RANK = [f"adapter-{number}" for number in range(8)], 16
SETTINGS = {"dtype": "float32", "max_model_len": 8192}
ADMIN_KEY = "benchmark"


@dataclass(frozen=True)
class AdapterTarget(Target):
    """Each request names the next adapter."""

    names: Iterator[str] = field(default_factory=lambda: cycle(ADAPTERS))

    def body(self, request: SampleRequest) -> dict[str, Any]:
        return super().body(request) | {"model": next(self.names)}


def write_files(folder: Path) -> None:
    """The model, a second copy to update to, and the adapters."""
    files = ModelFiles.locate(SMOLLM)
    for name in ("model", "update"):
        shutil.copytree(files.small_files(), folder / name)
        shutil.copyfile(files.url("model.safetensors"), folder / name / "model.safetensors")
    for seed, name in enumerate(ADAPTERS):
        save_adapter(copy.deepcopy(reference(SMOLLM)), folder / name, seed, 0.02, r=RANK)


def check_logprobs(server: Server, folder: Path) -> None:
    """An adapter that the server left out would cost nothing."""
    [request] = Traffic((32, 32), (1, 1), at_once=1, count=1).requests()
    ids, name = request.prompt, ADAPTERS[-1]
    reply = server.complete(model=name, prompt=ids, max_tokens=1, logprobs=0, echo=True)
    found = np.array(reply["choices"][0]["logprobs"]["token_logprobs"][1 : len(ids)])
    adapted, base = (
        np.abs(
            adapted_logprobs(SMOLLM, each, ids)[range(len(found)), ids[1:]].numpy() - found
        ).max()
        for each in (folder / name, None)
    )
    print(f"An adapter's logprobs differ by {adapted:.1e} from PEFT's, and {base:.1e} from none.")
    assert adapted < 1e-3 < base


def measure_throughput(plain: Server, with_lora: Server, traffic: Traffic, rounds: int) -> None:
    sides = {
        "base": Target(f"{plain.url}/v1", plain.model),
        "unused": Target(f"{with_lora.url}/v1", with_lora.model),
        "adapters": AdapterTarget(f"{with_lora.url}/v1", with_lora.model),
    }
    warm_up = Traffic((16, 16), (4, 4), at_once=len(ADAPTERS), count=len(ADAPTERS)).requests()
    for target in sides.values():
        replies(target, warm_up, len(warm_up))

    rates: dict[str, list[float]] = {name: [] for name in sides}
    for round in range(rounds):
        for name in list(sides)[:: -1 if round % 2 else 1]:
            requests = traffic.requests()
            seconds = as_run(replies(sides[name], requests, traffic.at_once)).seconds
            rates[name].append(sum(each.max_tokens for each in requests) / seconds)
    for name, title, goal in (
        ("unused", "throughput with LoRA enabled but unused", 0.97),
        ("adapters", f"throughput with {len(ADAPTERS)} adapters of rank {RANK} in one batch", 0.8),
    ):
        detail = f"{spread(rates[name])} against {spread(rates['base'])} output tokens a second"
        ratio = median(rates[name]) / median(rates["base"])
        report(f"{title}, against no --enable-lora", ratio, detail, at_least=goal)


def time_first_load(model: Path) -> float:
    """As a new worker reads its weights. Run it in a process of its own."""
    config = engine_config_for(model, **SETTINGS).worker_config(0)
    device, started = Device(config), time.perf_counter()
    # One device exchanges nothing.
    device.wait([tensor for _, tensor in load_weights(config, device, lambda _, rows: rows)])
    return time.perf_counter() - started


def time_update(server: Server, model: Path, version: str) -> float:
    started = time.perf_counter()
    reply = server.http.post(
        f"{server.url}/update_weights_from_disk",
        json={"model_path": str(model), "weight_version": version},
        headers={"authorization": f"Bearer {ADMIN_KEY}"},
    )
    assert reply.ok, reply.text
    return time.perf_counter() - started


def measure_updates(server: Server, folder: Path, rounds: int) -> None:
    loads, updates = [], []
    for round in range(rounds):
        with new_process() as process:
            loads.append(1000 * process.submit(time_first_load, folder / "model").result())
        model = folder / ("model" if round % 2 else "update")
        updates.append(1000 * time_update(server, model, str(round)))
    assert server.status()["weight_version"] == str(rounds - 1)
    assert server.metric("podserve:compilations_after_warmup_total") == 0
    report(
        "an update with its checks, against a new worker's load of the weights",
        median(updates) / median(loads),
        f"{spread(updates)} against {spread(loads)} ms",
        at_most=1.5,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2, help="of the chat workload on each side")
    parser.add_argument("--updates", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="tiny requests, to see that it runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_files(folder)
        modules = ["--lora-modules", *(f"{each}={folder / each}" for each in ADAPTERS)]
        lora = {"enable_lora": True, "max_loras": len(ADAPTERS), "max_lora_rank": RANK}
        admin = {"enable_admin_api": True, "admin_key": ADMIN_KEY, "allowed_weights_path": folder}
        with (
            launch(folder / "model", **SETTINGS) as plain,
            launch(folder / "model", *modules, **SETTINGS | lora | admin) as with_lora,
        ):
            check_logprobs(with_lora, folder)
            measure_throughput(plain, with_lora, SMOKE if options.quick else CHAT, options.rounds)
            measure_updates(with_lora, folder, options.updates)


if __name__ == "__main__":
    main()
