"""Decides when streams are woken to write their new tokens."""

import asyncio
from time import monotonic

from .request_state import RequestState

# About what one write costs the ingress and Serve's proxy together, whatever it holds.
_SECONDS_PER_WRITE = 0.0008
# A timer that is this late shows that the loop is still busy with the last round of writes.
_LATE_SECONDS = 0.003
_LONGEST_WAIT_SECONDS = 0.25


class Pacer:
    """Starts a round of writes only when the last one has had its time.

    Without it a busy ingress would read one step for each round, and fall ever further behind.
    With it the steps that come meanwhile share one write. A few streams never wait.
    """

    def __init__(self) -> None:
        # An ordered set: the requests with tokens that they have not been told of.
        self.due: dict[RequestState, None] = {}
        self._is_waiting = False
        self._deadline = 0.0

    def release(self) -> None:
        if self._is_waiting or not self.due:
            return
        for state in self.due:
            state.updated.set()
        self._deadline = monotonic() + _LONGEST_WAIT_SECONDS
        self._wait(len(self.due) * _SECONDS_PER_WRITE)
        self.due.clear()

    def _wait(self, seconds: float) -> None:
        self._is_waiting = True
        asyncio.get_running_loop().call_later(seconds, self._on_timer, monotonic() + seconds)

    def _on_timer(self, expected: float) -> None:
        now = monotonic()
        if now - expected > _LATE_SECONDS and now < self._deadline:
            self._wait(min(now - expected, self._deadline - now))
        else:
            self._is_waiting = False
            self.release()
