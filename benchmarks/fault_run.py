"""Kills and stops workers, schedulers and supervisors at random, on a Ray cluster of three hosts.

Meanwhile the load swings, so that replicas come and go, and two tiny models replace each other in
rolling updates. Every reply must equal the undisturbed reply of one of the two.
"""

import argparse
import copy
import itertools
import random
import sys
import tempfile
import threading
import time
from bisect import bisect
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import requests

from benchmarks.fault_traffic import ADAPTER, MODEL, Kind, Reply, Traffic, request_kinds, send
from podserve.cluster.runtime.network import free_port
from tests.support.adapters import PROJECTIONS, save_adapter
from tests.support.faults import SMALL, rigged, wait_for
from tests.support.ray_cluster import RayCluster, ray_cluster
from tests.support.server import Server
from tests.support.vision_models import PARTS_TEMPLATE, reference_model, tiny_llava

HOSTS, STEP_TIMEOUT = 3, 10
# The share of the faults that strike two processes at once, and of those that stop one first.
PAIRS, STOPS = 0.25, 0.12
PARTS = ("worker", "scheduler", "supervisor")
# The clients of a high and of a low load. A replica has four slots.
MANY_CLIENTS, FEW_CLIENTS = 14, 1
# The stages of a cycle. Each ends when its work is done, or after so many seconds.
STAGE_SECONDS = {"scale up": 90, "update": 600, "scale down": 50}
# After so many faults it waits for a reply to end, or on a slow machine nothing would ever serve.
MAX_FAULTS_IN_A_ROW = 4


class Watcher:
    """Follows /status in a thread, since it does not answer while a scheduler is stopped."""

    def __init__(self, server: Server) -> None:
        self.ready_workers: set[int] = set()
        self.is_scaling = self.is_running = False
        self.events: Counter[str] = Counter()
        self._server = Server(server.url, server.model)
        self._targets: dict[str, int] = {}
        threading.Thread(target=self._run, daemon=True).start()

    def _run(self) -> None:
        while True:
            with suppress(requests.RequestException):
                if (response := self._server.get("/status")).ok:
                    self._take(response.json())
                else:
                    self.is_running = False
            time.sleep(1)

    def _take(self, status: dict[str, Any]) -> None:
        replicas = [r for each in (status, *status["other_deployments"]) for r in each["replicas"]]
        self.ready_workers = {worker["pid"] for r in replicas for worker in r["workers"]}
        self.is_running = any(replica["running"] for replica in replicas)
        if status["autoscaling"] is None or status["rollout"]:
            self.is_scaling = False
            return
        target = status["autoscaling"]["target"]
        before = self._targets.get(status["deployment"], target)
        self._targets[status["deployment"]] = target
        if target != before:
            self.events["up" if target > before else "down"] += 1
        is_settled = [replica["state"] for replica in replicas] == ["ready"] * target
        self.is_scaling = (self.is_scaling or target != before) and not is_settled


class Faults:
    def __init__(self, watcher: Watcher, rng: random.Random) -> None:
        self.kills: Counter[str] = Counter()
        self.kill_times: list[float] = []
        self.others: Counter[str] = Counter()
        self._watcher, self._rng = watcher, rng
        self._killed: set[psutil.Process] = set()
        # Until when each process stays stopped.
        self._stopped: dict[psutil.Process, float] = {}

    def strike(self, actors: list[dict], is_updating: bool) -> None:
        rng, killed = self._rng, 0
        for _ in range(2 if rng.random() < PAIRS else 1):
            if (victim := self._choose(actors)) is None:
                continue
            part, process = victim
            with suppress(psutil.NoSuchProcess):
                if rng.random() < STOPS:
                    process.suspend()
                    self._stopped[process] = time.monotonic() + rng.uniform(0, 1.5 * STEP_TIMEOUT)
                    self.others["stops"] += 1
                    continue
                process.kill()
                killed += 1
                self._killed.add(process)
                self.kills[part] += 1
                self.kill_times.append(time.monotonic())
                self.others["updating"] += is_updating
                self.others["running"] += self._watcher.is_running
                self.others["scaling"] += self._watcher.is_scaling
        self.others["pairs"] += killed == 2

    def resume(self, now: float) -> None:
        for process in [each for each, until in self._stopped.items() if until <= now]:
            del self._stopped[process]
            with suppress(psutil.NoSuchProcess):
                process.resume()

    def _choose(self, actors: list[dict]) -> tuple[str, psutil.Process] | None:
        """A worker that still starts is chosen more seldom, or few would ever serve."""
        rng, living = self._rng, {part: [] for part in PARTS}
        any_worker = rng.random() < 0.1
        for actor, part in itertools.product(actors, PARTS):
            is_fit = part != "worker" or any_worker or actor["pid"] in self._watcher.ready_workers
            if f"/{part}" in actor["name"] and is_fit:
                with suppress(psutil.NoSuchProcess):
                    process = psutil.Process(actor["pid"])
                    is_spared = process in self._killed or process in self._stopped
                    if not is_spared and process.status() != psutil.STATUS_ZOMBIE:
                        living[part].append(process)
        if not (parts := [part for part in PARTS if living[part]]):
            return None
        # The fewer workers there are, the longer they live, so that streams keep moving.
        weights = [len(living[part]) ** 2 / 2 if part == "worker" else 1 for part in parts]
        [part] = rng.choices([*parts, None], [*weights, max(2 - sum(weights), 0)])
        return part and (part, rng.choice(living[part]))


class Updates:
    """Deploys the two models in turn."""

    def __init__(self, cluster: RayCluster, adapter_folder: Path) -> None:
        self._cluster = cluster
        self._models = [tiny_llava(side=56), tiny_llava(side=70)]
        targets = rf".*language_model.*\.({'|'.join(PROJECTIONS)})"
        module = copy.deepcopy(reference_model(self._models[0]))
        self._adapter = save_adapter(module, adapter_folder, target_modules=targets)
        self.outcomes: Counter[str] = Counter()
        self.is_updating = False
        self._count, self._serving = itertools.count(), 1
        self._before: set[str] = set()
        self._has_begun = False

    def begin(self) -> None:
        args = SMALL | {"model": str(self._models[1 - self._serving]), "served_model_name": MODEL}
        args |= {"device": "cpu", "tpu": "v6e-1", "max_replicas": HOSTS, "scale_down_delay": 10}
        args |= {"enable_lora": True, "lora_modules": [f"{ADAPTER}={self._adapter}"]}
        args |= {"step_timeout": STEP_TIMEOUT, "chat_template": PARTS_TEMPLATE}
        self._before, self._has_begun, self.is_updating = self._supervisors(), False, True
        # Serve ignores a config that it has already, also one that has failed.
        self._cluster.deploy(args | {"max_queued_requests": 1000 + next(self._count)})

    def poll(self) -> bool:
        """Whether no update is under way."""
        if self.is_updating:
            status, found = self._cluster.application_status(), self._supervisors()
            self._has_begun |= bool(found - self._before)
            is_replaced = status["status"] == "RUNNING" and found.isdisjoint(self._before)
            has_failed = status["status"] == "DEPLOY_FAILED" and found == self._before
            assert self._has_begun or "Failed to build" not in status["details"], status["details"]
            if self._has_begun and (is_replaced or has_failed):
                self._serving = 1 - self._serving if is_replaced else self._serving
                self.outcomes["completed" if is_replaced else "failed"] += 1
                self.is_updating = False
        return not self.is_updating

    def _supervisors(self) -> set[str]:
        """By name. One that restarts is known by the other actors of its deployment."""
        return {actor["name"].partition("/")[0] for actor in self._cluster.actors("llm@")}


class Cycle:
    """Scales up, replaces the model, scales down, and begins again."""

    def __init__(self, traffic: Traffic, watcher: Watcher, updates: Updates) -> None:
        self._traffic, self._watcher, self._updates = traffic, watcher, updates
        self._stages = itertools.cycle(STAGE_SECONDS)
        self._begin_stage()

    @property
    def awaits_autoscaler(self) -> bool:
        """It measures the load over seconds, and starts again if a supervisor or scheduler does."""
        return self._stage != "update" and self._watcher.events.total() == self._changes

    def advance(self) -> None:
        if self._stage == "update":
            is_done = self._updates.poll()
        else:
            is_done = not (self.awaits_autoscaler or self._watcher.is_scaling)
        if is_done or time.monotonic() > self._deadline:
            self._begin_stage()

    def _begin_stage(self) -> None:
        self._stage, self._changes = next(self._stages), self._watcher.events.total()
        self._deadline = time.monotonic() + STAGE_SECONDS[self._stage]
        self._traffic.active = FEW_CLIENTS if self._stage == "scale down" else MANY_CLIENTS
        if self._stage == "update" and self._updates.poll():
            self._updates.begin()


class Tally:
    def __init__(self, references: list[dict[str, Reply]]) -> None:
        self._references = references
        self.counts: Counter[str] = Counter()

    def add(self, replies: list[Reply], kill_times: list[float]) -> None:
        for reply in replies[self.counts["replies"] :]:
            self.counts["replies"] += 1
            self.counts["struck"] += bisect(kill_times, reply.started) < bisect(
                kill_times, reply.ended
            )
            if reply.error is not None:
                self.counts["lost"] += 1
                print(f"  LOST, {reply.kind}: {reply.error}")
            elif not any(reply.equals(each[reply.kind]) for each in self._references):
                self.counts["changed"] += 1
                print(f"  CHANGED: {reply}\n    from {[e[reply.kind] for e in self._references]}")


def record_references(
    server: Server, updates: Updates, tokens: int
) -> tuple[dict[str, Kind], list[dict[str, Reply]]]:
    kinds, references = {}, []
    for _ in range(2):
        updates.begin()
        wait_for(updates.poll, "a model to be served")
        kinds = kinds or request_kinds(server, tokens)
        references.append({name: send(server, name, kind) for name, kind in kinds.items()})
    for name in kinds:
        first, second = (each[name] for each in references)
        assert first.error is second.error is None and all(first.texts.values()), (first, second)
        assert not first.equals(second), f"the models give the same reply to {name}"
    updates.outcomes.clear()
    return kinds, references


def print_summary(
    faults: Faults, watcher: Watcher, updates: Updates, tally: Tally, seconds: float
) -> None:
    counts, others, kills = tally.counts, faults.others, faults.kills
    parts = ", ".join(f"{kills[part]} {part}s" for part in PARTS)
    print(
        f"* {kills.total()} kills in {seconds / 60:.0f} min: of {counts['replies']} replies, "
        f"{counts['lost']} lost, {counts['changed']} changed, {counts['struck']} open at a kill\n"
        f"    {parts}; {others['pairs']} pairs; {others['stops']} stops\n"
        f"    {others['running']} kills while sequences ran, {others['scaling']} during scaling, "
        f"{others['updating']} during rolling updates\n"
        f"    scaled up {watcher.events['up']} times and down {watcher.events['down']}; "
        f"{updates.outcomes['completed']} updates completed, {updates.outcomes['failed']} failed"
    )


def run(cluster: RayCluster, server: Server, updates: Updates, options: argparse.Namespace) -> bool:
    kinds, references = record_references(server, updates, options.tokens)
    rng, watcher, tally = random.Random(options.seed), Watcher(server), Tally(references)
    faults, started = Faults(watcher, rng), time.monotonic()
    faults_in_a_row, next_summary = 0, 100
    with rigged(cluster, "slow", "0.03"):
        traffic = Traffic(server, kinds, MANY_CLIENTS, options.seed)
        cycle = Cycle(traffic, watcher, updates)
        try:
            while faults.kills.total() < options.kills:
                time.sleep(rng.expovariate(1 / options.interval))
                faults.resume(now := time.monotonic())
                cycle.advance()
                if len(traffic.replies) > tally.counts["replies"]:
                    faults_in_a_row = 0
                    tally.add(traffic.replies, faults.kill_times)
                if faults_in_a_row < MAX_FAULTS_IN_A_ROW:
                    faults_in_a_row += 1
                    actors = cluster.actors("/worker" if cycle.awaits_autoscaler else "llm@")
                    faults.strike(actors, updates.is_updating)
                if options.kills > faults.kills.total() >= next_summary:
                    print_summary(faults, watcher, updates, tally, now - started)
                    next_summary += 100
        except KeyboardInterrupt:
            print("Waiting for the open requests.")
        faults.resume(float("inf"))
        traffic.finish()
    tally.add(traffic.replies, faults.kill_times)
    print_summary(faults, watcher, updates, tally, time.monotonic() - started)
    return not (tally.counts["lost"] or tally.counts["changed"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--interval", type=float, default=1.8, help="mean seconds between faults")
    parser.add_argument("--tokens", type=int, default=48, help="of each reply")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with ray_cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        cluster.add_cpu_node()
        for number in range(HOSTS):
            cluster.add_tpu_host("v6e-1", f"slice-{number}")
        cluster.start_serve(port := free_port())
        server = Server(f"http://127.0.0.1:{port}", MODEL)
        is_clean = run(cluster, server, Updates(cluster, Path(folder)), options)
    sys.exit(not is_clean)


if __name__ == "__main__":
    main()
