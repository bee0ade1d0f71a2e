"""When a failed replica starts again, and when a first start is given up."""

import time

from ..retries import backoff_seconds
from .worker_group import WorkerGroupError

# A replica that served for this long is restarted without back-off.
_STABLE_SECONDS = 10.0
_MAX_FIRST_STARTS = 3
_MAX_FAILURES_ON_SAME_NODES = 3


class RestartPolicy:
    """The failures of one replica, and what follows from them."""

    def __init__(self, startup_timeout: float) -> None:
        self.startup_timeout = startup_timeout
        # Epochs in a row that never served, or only for a moment.
        self._failures = 0
        self._ready_since: float | None = None
        self._restart_at = 0.0
        # When the present run of transient failures began.
        self._transient_since: float | None = None
        # Since the replica was last warm: when it first failed, how many starts failed for a cause
        # that is not expected to pass, and why the last start failed.
        self._down_since: float | None = None
        self._failed_starts = 0
        self.last_start_error = ""

    @property
    def may_start(self) -> bool:
        return time.monotonic() >= self._restart_at

    @property
    def needs_other_nodes(self) -> bool:
        return self._failures >= _MAX_FAILURES_ON_SAME_NODES

    def on_ready(self) -> float | None:
        """Returns the seconds for which the replica was down, if it had failed."""
        self._ready_since = now = time.monotonic()
        downtime = None if self._down_since is None else now - self._down_since
        self._down_since, self._failed_starts, self.last_start_error = None, 0, ""
        return downtime

    def on_failure(self, error: WorkerGroupError, *, while_starting: bool) -> float:
        """Returns the seconds until the next start."""
        now = time.monotonic()
        if self._ready_since is not None and now - self._ready_since >= _STABLE_SECONDS:
            self._failures = 0
        elif not error.lost_nodes:
            self._failures += 1
        self._ready_since = None
        self._down_since = self._down_since or now
        self._transient_since = (self._transient_since or now) if error.transient else None
        if while_starting:
            self.last_start_error = str(error)
            self._failed_starts += not (error.lost_nodes or error.transient)
        delay = backoff_seconds(self._failures)
        self._restart_at = now + delay
        return delay

    def reason_to_give_up(self, error: WorkerGroupError) -> str | None:
        """After `on_failure`: why another attempt is pointless, if no replica has served yet."""
        reason, limit = str(error).rstrip("."), self.startup_timeout
        if error.refused:
            return str(error)
        if self._failed_starts >= _MAX_FIRST_STARTS:
            return f"A replica failed to start {self._failed_starts} times: {reason}."
        if self._transient_since and self._restart_at - self._transient_since > limit:
            return f"A replica could not start within --startup-timeout {limit:g} s: {reason}."
        return None
