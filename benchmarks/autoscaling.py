"""The autoscaler's policy on simulated days, beside a fixed fleet that is sized for the peak.

    python -m benchmarks.autoscaling [--day wave] [--traffic chat] [--peak 16] [--seed 0]

The policy and the load of a step are the product's. The replicas are a queueing model that moves
a second at a time, in which a step costs its tokens and an overhead, and requests spread evenly.
"""

import argparse
import math
from collections import deque
from dataclasses import dataclass, field
from itertools import count, pairwise

import numpy as np

from podserve.cluster.config.settings import Settings
from podserve.scheduler.policy.autoscaler import Autoscaler, AutoscalerConfig, Load
from podserve.scheduler.policy.load import replica_load

HOUR, DAY = 3600, 86400
# A replica with a TPU's default shapes. It runs so many tokens a second, overhead included.
SLOTS, BUDGET, OVERHEAD, SPEED = 128, 2048, 128, 16_000
# From asking for a slice until it serves, and from its leaving until it is no longer paid for.
START_SECONDS, RELEASE_SECONDS = 300, 120
WAIT_LIMIT = 10
# A replica that is asked for this soon after one was given up counts as a flap.
FLAP_SECONDS = 2 * START_SECONDS
# The mean tokens of a prompt and of an output.
TRAFFIC = {"chat": (1000, 400), "prefill": (8000, 100)}
# The share of the peak at each hour. All are at a tenth of it at night.
DAYS = {
    "wave": lambda hours: 10 ** (-(1 + np.cos((hours - 2) * np.pi / 12)) / 2),
    "office": lambda hours: np.interp(hours, [7, 10, 16, 21], [0.1, 1, 1, 0.1]),
    "sine": lambda hours: 0.55 - 0.45 * np.cos((hours - 2) * np.pi / 12),
}


@dataclass
class Result:
    requests: int = 0
    on_time: int = 0
    slice_seconds: int = 0
    # The second and the size of each change of the target.
    changes: list[tuple[int, int]] = field(default_factory=list)

    @property
    def share_on_time(self) -> float:
        return self.on_time / self.requests

    @property
    def flaps(self) -> int:
        pairs = pairwise(self.changes)
        return sum(a < 0 < b and later - at < FLAP_SECONDS for (at, a), (later, b) in pairs)


def capacity(traffic: str) -> float:
    """The requests a second that saturate one replica, by its slots or by its budget of tokens."""
    prompt, output = TRAFFIC[traffic]
    steps = max(output / SLOTS, (prompt + output) / BUDGET)
    return SPEED / (prompt + output + steps * OVERHEAD)


def arrivals(day: str, traffic: str, peak: float, seed: int) -> list[int]:
    """For each second. The rate strays from the day's shape by 5%, for ten minutes at a time."""
    random, seconds = np.random.default_rng(seed), np.arange(DAY)
    knots = np.arange(0, DAY + 1, 600)
    drift = np.interp(seconds, knots, random.normal(1, 0.05, len(knots)))
    return random.poisson(peak * capacity(traffic) * DAYS[day](seconds / HOUR) * drift).tolist()


class Replicas:
    """The queue, and the sequences on the replicas that are ready."""

    def __init__(self, traffic: str, seed: int) -> None:
        self.prompt, self.output = TRAFFIC[traffic]
        self.random = np.random.default_rng([seed, 1])
        self.result = Result()
        # [second of arrival, requests], oldest first.
        self.queue: deque[list[int]] = deque()
        self.waiting = self.running = 0

    def advance(self, now: int, arrived: int, ready: int) -> Load:
        self.queue.append([now, arrived])
        self.waiting += arrived
        self.result.requests += arrived
        decodes = min(self.running / ready, SLOTS)
        most_prompts = ready * SPEED * (BUDGET - decodes) / (BUDGET + OVERHEAD) / self.prompt
        free = max(ready * SLOTS - self.running, 0)
        admitted = min(self.waiting, free, int(most_prompts + self.random.random()))
        self._admit(admitted, now)

        decodes = min(self.running / ready, SLOTS)
        prompt_tokens = min(admitted, most_prompts) * self.prompt / ready
        steps = (SPEED - prompt_tokens) / (OVERHEAD + decodes)
        ends = self.random.binomial(self.running, min(steps / self.output, 1))
        tokens = decodes + prompt_tokens / steps
        each = replica_load(max(decodes / SLOTS, tokens / BUDGET), tokens, tokens, OVERHEAD)
        # A report sees one step of each replica, which may hold a prompt or none.
        seen = ready * each + self.random.normal(0, 0.25 * math.sqrt(ready))
        load = Load(min(max(seen, 0), ready), self.waiting / SLOTS, not self.running)
        self.running -= ends
        return load

    def _admit(self, number: int, now: int) -> None:
        self.waiting -= number
        self.running += number
        while number:
            oldest = self.queue[0]
            taken = min(oldest[1], number)
            # Both times are cut to whole seconds, so one more may have passed.
            self.result.on_time += taken * (now - oldest[0] + 1 <= WAIT_LIMIT)
            oldest[1] -= taken
            number -= taken
            if not oldest[1]:
                self.queue.popleft()


def run_autoscaled(requests: list[int], traffic: str, seed: int) -> Result:
    """With the default delay, a minimum of 1 and no maximum. It starts as the night needs."""
    ready = math.ceil(sum(requests[:600]) / 600 / capacity(traffic) / 0.8)
    autoscaler = Autoscaler(AutoscalerConfig(1, 1000, Settings().scale_down_delay), ready)
    replicas = Replicas(traffic, seed)
    result = replicas.result
    # When each replica that starts will be ready.
    starting: list[int] = []
    for now, arrived in enumerate(requests):
        while starting and starting[0] <= now:
            del starting[0]
            ready += 1
        target = autoscaler.update(replicas.advance(now, arrived, ready), ready, now)
        if change := target - ready - len(starting):
            result.changes.append((now, change))
            result.slice_seconds += max(-change, 0) * RELEASE_SECONDS
            ready = min(ready, target)
            starting = (starting + [now + START_SECONDS] * change)[: target - ready]
        result.slice_seconds += target
    return result


def smallest_fixed_fleet(requests: list[int], traffic: str, seed: int) -> int:
    """That keeps 99% of the busiest hour's requests on time. It has no headroom beyond that."""
    start = max(range(0, DAY, 600), key=lambda second: sum(requests[second : second + HOUR]))
    hour = requests[start : start + HOUR]
    for size in count(math.ceil(sum(hour) / HOUR / capacity(traffic))):
        replicas = Replicas(traffic, seed)
        for now, arrived in enumerate(hour):
            replicas.advance(now, arrived, size)
        if replicas.result.share_on_time >= 0.99:
            return size
    raise AssertionError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--day", choices=DAYS, nargs="+", default=list(DAYS))
    parser.add_argument("--traffic", choices=TRAFFIC, nargs="+", default=list(TRAFFIC))
    parser.add_argument("--peak", type=float, nargs="+", default=[16, 3.7], help="in replicas")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print("day     traffic  peak  fixed fleet  ideal  slice-hours  under 10 s  changes  flaps")
    for peak in options.peak:
        for day in options.day:
            for traffic in options.traffic:
                requests = arrivals(day, traffic, peak, options.seed)
                fixed = smallest_fixed_fleet(requests, traffic, options.seed)
                result = run_autoscaled(requests, traffic, options.seed)
                ideal = result.requests / capacity(traffic) / (fixed * DAY)
                print(
                    f"{day:7} {traffic:8} {peak:4g}  {fixed:11}  {ideal:5.0%}  "
                    f"{result.slice_seconds / (fixed * DAY):11.1%}  {result.share_on_time:10.2%}  "
                    f"{len(result.changes):7}  {result.flaps:5}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
