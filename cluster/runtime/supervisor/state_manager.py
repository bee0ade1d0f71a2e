"""The engine's state: its weights, its adapters and its pause. Nothing here needs Ray.

A change is saved, with its outcome, before anyone is told of it. So a restarted supervisor goes on
where the last one stopped, and a call that Ray repeats finds its outcome and changes nothing more.
"""

import asyncio
import copy
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol

from ....protos.engine_state_pb2 import EngineState, LoraAdapter, Weights
from ...admin import changes
from ...admin.changes import Change, Outcome

logger = logging.getLogger(__name__)

_KEPT_OUTCOMES = 256
# Weights that crash every worker which loads them would otherwise hold the server for ever.
_MAX_FAILURES_PER_UPDATE = 3


class SchedulerCalls(Protocol):
    """Those of SchedulerService, made again on its successor if a scheduler dies."""

    async def wait_until_applied(self, revision: int) -> str | None: ...

    async def prefetch_lora(self, adapter: LoraAdapter) -> str | None: ...


@dataclass
class SavedEngineState:
    state: EngineState
    last_weights_id: int = 0
    # The call that `state.next_weights` came with.
    update_call: str | None = None
    # By call id, the oldest first.
    outcomes: dict[str, Outcome] = field(default_factory=dict)


class EngineStateManager:
    """Use it on one event loop, on which `finish_update` is called again and again."""

    def __init__(
        self,
        saved: SavedEngineState,
        save: Callable[[SavedEngineState], None],
        on_change: Callable[[], None],
        scheduler: SchedulerCalls,
        update_timeout: float,
    ) -> None:
        self._saved, self._save, self._on_change = saved, save, on_change
        self._scheduler, self._update_timeout = scheduler, update_timeout
        self._changed = asyncio.Event()
        # Of each replica, during the present update.
        self._failures: dict[int, int] = {}

    @property
    def state(self) -> EngineState:
        """A change makes a new message, and never edits this one."""
        return self._saved.state

    @property
    def wanted_weights(self) -> Weights:
        """Those that a worker starts on."""
        return self.state.next_weights if self._is_updating else self.state.weights

    def set_update_timeout(self, seconds: float) -> None:
        self._update_timeout = seconds

    async def engine_state(self) -> EngineState:
        return self.state

    async def apply(self, call_id: str, change: Change) -> Outcome:
        if call_id not in self._saved.outcomes and call_id != self._saved.update_call:
            await self._begin(call_id, change)
        await self._wait_until(lambda: call_id in self._saved.outcomes)
        outcome = self._saved.outcomes[call_id]
        if outcome.error is None or isinstance(change, changes.UpdateWeights):
            await self._wait_until_applied(outcome.revision)
        if isinstance(change, changes.Pause) and self.state.pause == EngineState.RUNNING:
            return replace(outcome, error="The server was resumed before the pause took hold.")
        return outcome

    async def finish_update(self) -> None:
        """Waits for an update, also one that an earlier supervisor began, and decides it."""
        await self._wait_until(lambda: self._is_updating)
        revision = self.state.revision
        try:
            async with asyncio.timeout(self._update_timeout):
                error = await self._scheduler.wait_until_applied(revision)
        except TimeoutError:
            error = f"they were not loaded after --startup-timeout {self._update_timeout:g} s"
        if self.state.revision == revision:
            self._end_update(error)

    def on_replica_failure(self, replica: int, reason: str, is_final: bool) -> None:
        """The scheduler hears nothing of workers that cannot start on the new weights."""
        if self._is_updating:
            self._failures[replica] = count = self._failures.get(replica, 0) + 1
            if is_final or count >= _MAX_FAILURES_PER_UPDATE:
                self._end_update(f"replica {replica} failed to load them: {reason}")

    @property
    def _is_updating(self) -> bool:
        return self._saved.update_call is not None

    async def _begin(self, call_id: str, change: Change) -> None:
        error = None
        if isinstance(change, changes.LoadLora) and _refusal(self.state, change) is None:
            await self._wait_until(lambda: not self._is_updating)
            error = await self._scheduler.prefetch_lora(change.adapter)
        await self._wait_for_turn(change)
        # Nothing below waits, so changes are made one at a time.
        saved = copy.deepcopy(self._saved)
        if call_id in saved.outcomes:
            return
        if error := error or _refusal(saved.state, change):
            self._commit(_with_outcome(saved, call_id, error))
            return
        saved.state.revision += 1
        if isinstance(change, changes.UpdateWeights):
            number = saved.last_weights_id = saved.last_weights_id + 1
            weights = Weights(id=number, version=change.version or str(number), files=change.files)
            saved.state.next_weights.CopyFrom(weights)
            saved.update_call, self._failures = call_id, {}
            self._commit(saved)
        else:
            _edit(saved.state, change)
            self._commit(_with_outcome(saved, call_id, None))

    async def _wait_for_turn(self, change: Change) -> None:
        """No sequence moves during an update, so a pause in the mode WAIT must take hold first."""
        drained = None
        while True:
            await self._wait_until(lambda: not self._is_updating)
            is_draining = self.state.pause == EngineState.WAIT and self.state.revision != drained
            if not (is_draining and isinstance(change, changes.UpdateWeights)):
                return
            drained = self.state.revision
            await self._scheduler.wait_until_applied(drained)

    async def _wait_until_applied(self, revision: int) -> None:
        # An error is about a later update, which is about to be dropped.
        while await self._scheduler.wait_until_applied(revision) is not None:
            await self._wait_until(lambda: not self._is_updating)
            revision = self.state.revision

    def _end_update(self, error: str | None) -> None:
        saved = copy.deepcopy(self._saved)
        state, call_id = saved.state, saved.update_call
        assert call_id is not None
        if error is None:
            state.weights.CopyFrom(state.next_weights)
        else:
            error = (
                f"The weights were not updated, and stay at the version {state.weights.version}: "
                f"{error.rstrip('.')}."
            )
        state.ClearField("next_weights")
        state.revision += 1
        saved.update_call = None
        self._commit(_with_outcome(saved, call_id, error))
        if error is None:
            logger.info("The weights are now of the version %r.", state.weights.version)
        else:
            logger.warning("%s", error)

    def _commit(self, saved: SavedEngineState) -> None:
        self._save(saved)
        self._saved = saved
        self._on_change()
        self._changed.set()

    async def _wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            self._changed.clear()
            await self._changed.wait()


def _refusal(state: EngineState, change: Change) -> str | None:
    names = {adapter.name for adapter in state.loras}
    match change:
        case changes.LoadLora(adapter, in_place=False) if adapter.name in names:
            return (
                f"The adapter {adapter.name!r} is loaded already. Set load_inplace to replace it, "
                "or choose another name."
            )
        case changes.UnloadLora(name) if name not in names:
            return f"There is no adapter {name!r:.200}. /v1/models lists those that are loaded."
    return None


def _edit(state: EngineState, change: Change) -> None:
    match change:
        case changes.LoadLora(adapter):
            _remove_lora(state, adapter.name)
            state.loras.append(adapter)
        case changes.UnloadLora(name):
            _remove_lora(state, name)
        case changes.Pause(mode):
            state.pause = mode
        case changes.Resume():
            state.pause = EngineState.RUNNING
        case changes.ResetPrefixCache():
            state.cache_generation += 1


def _remove_lora(state: EngineState, name: str) -> None:
    for index in reversed(range(len(state.loras))):
        if state.loras[index].name == name:
            del state.loras[index]


def _with_outcome(saved: SavedEngineState, call_id: str, error: str | None) -> SavedEngineState:
    saved.outcomes[call_id] = Outcome(saved.state.revision, saved.state.weights.version, error)
    saved.outcomes = dict(list(saved.outcomes.items())[-_KEPT_OUTCOMES:])
    return saved
