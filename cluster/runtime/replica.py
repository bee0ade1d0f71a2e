"""One replica through its epochs: it waits for nodes, starts, serves, fails and starts again."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import replace

from ..scheduling.roster import READY, ReplicaInfo
from .charter import Charter
from .crew import Crew, Outage
from .reservation import Reservation
from .worker_actor import Progress

logger = logging.getLogger(__name__)

WAITING, STARTING, FAILED = "waiting", "starting", "failed"

# A replica that served for this long has shown that it can, so its rebuild starts at once.
_PROVEN_SECONDS = 10.0
_LONGEST_BACK_OFF = 60.0
# A chip stays busy for a moment after the process that held it is killed.
_CHIP_RELEASE_SECONDS = 3.0


class Replica:
    def __init__(
        self,
        charter: Charter,
        info: ReplicaInfo,
        reservation: Reservation | None,
        on_change: Callable[[], None],
    ) -> None:
        self.info = info
        self.reservation = reservation
        self.progress = Progress()
        # Epochs in a row that never served, or only for a moment.
        self.failures = 0
        self._charter = charter
        self._on_change = on_change
        self._life: asyncio.Task[None] | None = None
        self._outage: Outage | None = None
        self._ready_since: float | None = None
        self._resume_at = 0.0

    @property
    def has_workers(self) -> bool:
        return self.info.state in (STARTING, READY)

    @property
    def is_due(self) -> bool:
        """Whether it should be started now."""
        return not self.has_workers and time.monotonic() >= self._resume_at

    @property
    def names(self) -> list[str]:
        """Of the actors and the placement group that it holds."""
        workers = Crew(self._charter, self.info.epoch).names if self.has_workers else []
        return workers + ([self.reservation.name] if self.reservation else [])

    def wait_for(self, shortage: str) -> None:
        self._update(state=WAITING, detail=f"waits for {shortage}")

    def start(self, epoch: int) -> None:
        self.progress = Progress()
        self._update(epoch=epoch, state=STARTING, detail="")
        self._life = asyncio.create_task(self._live(adopt=False))

    def adopt(self) -> None:
        self._life = asyncio.create_task(self._live(adopt=True))

    def mark_draining(self) -> None:
        self._update(draining=True, detail="its node is being drained")

    def fail(self, outage: Outage) -> None:
        """Notes why this epoch must end. The supervisor's next round ends it."""
        if self.has_workers and self._outage is None:
            self._outage = outage
            self._on_change()

    def take_outage(self) -> Outage | None:
        outage, self._outage = self._outage, None
        return outage

    def end_epoch(self, outage: Outage) -> float:
        """Ends the workers. Returns the seconds until the next attempt."""
        self._dismiss()
        served = 0.0 if self._ready_since is None else time.monotonic() - self._ready_since
        self._ready_since = None
        if served >= _PROVEN_SECONDS:
            self.failures = 0
        elif not outage.blameless:
            self.failures += 1
        delay = back_off(self.failures)
        if self._charter.blueprint.layout.device == "tpu":
            delay = max(delay, _CHIP_RELEASE_SECONDS)
        self._resume_at = time.monotonic() + delay
        # It keeps its nodes through a crash, or another job could take them.
        if outage.blameless or self.failures >= 3:
            self.release()
        self._update(state=FAILED, workers=(), detail=str(outage))
        return delay

    def release(self) -> None:
        if self.reservation is not None:
            self.reservation.release()
            self.reservation = None

    def retire(self) -> None:
        self._dismiss()
        self.release()

    def _dismiss(self) -> None:
        if self._life is not None:
            self._life.cancel()
        if self.has_workers:
            Crew(self._charter, self.info.epoch).dismiss()

    async def _live(self, adopt: bool) -> None:
        assert self.reservation is not None
        crew = Crew(self._charter, self.info.epoch)
        limit = self._charter.blueprint.settings.startup_timeout
        try:
            if adopt:
                crew.adopt()
            else:
                await crew.hire(self.reservation)
            if self.info.state != READY:
                async with asyncio.timeout(limit):
                    workers = await crew.warm_up(self._show)
                self._update(state=READY, workers=workers)
            self._ready_since = time.monotonic()
            await crew.wait_for_death()
        except TimeoutError:
            self.fail(Outage(f"it was not warm after --startup-timeout {limit:g} s"))
        except Outage as outage:
            self.fail(outage)
        except Exception as error:
            logger.exception("The supervisor lost track of replica %d", self.info.id)
            self.fail(Outage(f"{type(error).__name__}: {error}"))

    def _show(self, progress: Progress) -> None:
        self.progress = progress

    def _update(self, **changes: object) -> None:
        info = replace(self.info, **changes)
        if info != self.info:
            self.info = info
            self._on_change()


def back_off(failures: int) -> float:
    return min(_LONGEST_BACK_OFF, 2.0 ** min(failures - 1, 16)) if failures else 0.0
