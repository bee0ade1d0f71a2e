"""How many replicas the load calls for. Each report of the load comes with its time."""

import math
from collections import deque
from dataclasses import dataclass

# The rest of a replica takes the growth of the minutes that a new one needs.
SCALE_UP_AT = 0.9
# Replicas are removed only if the others would be at most this full.
SCALE_DOWN_AT = 0.8
# About how long a new slice takes to come and to warm up.
_START_SECONDS = 300.0
_SMOOTHING_SECONDS = 30.0
# In replicas. Less than this is no backlog.
_SMALL_QUEUE = 0.05
# A longer gap between two reports says nothing about the load in it.
_LONGEST_GAP_SECONDS = 5.0


@dataclass(frozen=True)
class Load:
    """Live traffic at one moment, in replicas: 1 is all that one replica can take."""

    running: float
    waiting: float
    # No request is open, and none came since the last report.
    is_idle: bool


@dataclass(frozen=True)
class AutoscalerConfig:
    min_replicas: int
    max_replicas: int
    scale_down_delay: float

    def clamp(self, replicas: int) -> int:
        return min(max(replicas, self.min_replicas), self.max_replicas)


class Autoscaler:
    """A new one knows no history, so it keeps `target` for a whole delay."""

    def __init__(self, config: AutoscalerConfig, target: int) -> None:
        self.config = config
        self.target = config.clamp(target)
        self._running = self._waiting = 0.0
        # Its own clock, which runs only while the load is known.
        self._time = 0.0
        self._last_report: float | None = None
        # The times and sizes of the needs that no later one has reached. The first is the largest.
        self._needs = deque([(self._time, self.target)])
        self._num_ready = 0
        self._settled_at = 0.0

    @property
    def load(self) -> float:
        """Smoothed, in replicas."""
        return self._running + self._waiting

    def keep(self, replicas: int) -> None:
        """Counts as a need of so many replicas at this moment."""
        need = self.config.clamp(replicas)
        self.target = max(self.target, need)
        self._record_need(need)

    def update(self, load: Load | None, num_ready: int, now: float) -> int:
        """Returns the target. A `load` of None is one that says nothing, as that of a pause."""
        last, self._last_report = self._last_report, None if load is None else now
        if load is None:
            return self.target
        elapsed = 0.0 if last is None else min(now - last, _LONGEST_GAP_SECONDS)
        self._time += elapsed
        weight = -math.expm1(-elapsed / _SMOOTHING_SECONDS)
        self._running += weight * (load.running - self._running)
        self._waiting += weight * (load.waiting - self._waiting)
        if num_ready > self._num_ready and load.waiting > _SMALL_QUEUE:
            # It takes this long to see what a new replica does to the backlog.
            self._settled_at = self._time + _SMOOTHING_SECONDS
        self._num_ready = num_ready
        kept = min(self.target, self._largest_need(load))
        self.target = self.config.clamp(max(kept, self._needed_now(load)))
        return self.target

    def _needed_now(self, load: Load) -> int:
        if load.is_idle:
            return 0
        if self._time < self._settled_at or self._is_backlog_clearing(load):
            return 1
        # A backlog grows for as long as replicas start, so its size tells little of the traffic.
        backlog = min(self._waiting, max(self._running, 1))
        return max(math.ceil((self._running + backlog) / SCALE_UP_AT), 1)

    def _is_backlog_clearing(self, load: Load) -> bool:
        """Whether it will be gone before a new replica could help."""
        shrinks_by = (self._waiting - load.waiting) * _START_SECONDS / _SMOOTHING_SECONDS
        return self._waiting > _SMALL_QUEUE and shrinks_by > load.waiting

    def _largest_need(self, load: Load) -> int:
        """Over the delay."""
        need = 0 if load.is_idle else max(math.ceil(self.load / SCALE_DOWN_AT), 1)
        if load.waiting > _SMALL_QUEUE:
            # Replicas that are down or yet to start show in no load, and are needed all the same.
            need = max(need, self.target)
        self._record_need(need)
        while self._time - self._needs[0][0] > self.config.scale_down_delay:
            self._needs.popleft()
        return self._needs[0][1]

    def _record_need(self, need: int) -> None:
        while self._needs and self._needs[-1][1] <= need:
            self._needs.pop()
        self._needs.append((self._time, need))
