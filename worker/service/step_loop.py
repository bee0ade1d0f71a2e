"""The two threads that keep a device busy: one queues steps on it, the other waits for results."""

import logging
import queue
import threading
import time
from collections.abc import Callable

from ...protos.worker_pb2 import FromWorker, GrammarReady, Heartbeat, Step
from ..backend.errors import xla_status
from ..config import WorkerConfig
from ..runner.model_runner import ModelRunner
from ..runner.results import PendingStep
from .pipeline import PipelineReceiver, PipelineSender

_log = logging.getLogger(__name__)


class _DeviceTime:
    """How long the device had work, and how long it had none though slots were taken."""

    def __init__(self) -> None:
        self.busy = self.starved = 0.0
        self._lock = threading.Lock()
        self._steps = 0
        self._has_slots = False
        self._since = time.monotonic()

    def update(self, steps: int, has_slots: bool) -> None:
        with self._lock:
            now = time.monotonic()
            if self._steps:
                self.busy += now - self._since
            elif self._has_slots:
                self.starved += now - self._since
            self._steps, self._has_slots, self._since = self._steps + steps, has_slots, now


class StepLoop:
    def __init__(
        self,
        config: WorkerConfig,
        runner: ModelRunner,
        receiver: PipelineReceiver,
        send: Callable[[FromWorker], None],
    ) -> None:
        self.sender: PipelineSender | None = None
        # Why no more steps run, once that is so.
        self.fault: str | None = None
        self._config, self._runner, self._receiver, self._send = config, runner, receiver, send
        self._steps: queue.SimpleQueue[Step | None] = queue.SimpleQueue()
        self._pending: queue.SimpleQueue[PendingStep | None] = queue.SimpleQueue()
        self._device_time = _DeviceTime()
        self._is_compiling = self._is_loading = False
        runner.on_grammar_ready = self._report_grammar
        runner.programs.on_compiling = self._report_compiling
        runner.weight_updater.on_loading = self._report_loading
        runner.adapters.on_loaded = lambda loaded: send(FromWorker(lora_loaded=loaded))
        self._threads = [
            threading.Thread(target=self._run_thread, args=(work,), name=work.__name__, daemon=True)
            for work in (self._dispatch, self._collect)
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, step: Step) -> None:
        self._steps.put(step)

    def heartbeat(self) -> FromWorker:
        programs = self._runner.programs
        counts = programs.device.program_counts()
        beat = Heartbeat(
            compiling=self._is_compiling,
            loading=self._is_loading,
            compilations=programs.compilations_after_warmup(),
            programs_compiled=counts["compiled"],
            programs_loaded=counts["loaded"],
            graph_runs=dict(programs.runs),
            busy_seconds=self._device_time.busy,
            starved_seconds=self._device_time.starved,
        )
        return FromWorker(heartbeat=beat)

    def fail(self, reason: str) -> None:
        if self.fault is None:
            self.fault = reason
            self._send(FromWorker(fault=reason))

    def stop(self) -> None:
        self.fault = self.fault or "the worker is stopping"
        self._steps.put(None)
        self._pending.put(None)
        self._receiver.close()
        if self.sender:
            self.sender.close()
        for thread in self._threads:
            thread.join(timeout=10)

    def _dispatch(self) -> None:
        while (step := self._steps.get()) is not None and self.fault is None:
            takes_hidden = step.token_bucket and not self._config.is_first_stage
            incoming = self._receiver.take(step) if takes_hidden else None
            self._device_time.update(+1, True)
            self._pending.put(self._runner.run(step, incoming))

    def _collect(self) -> None:
        device, batch = self._runner.programs.device, self._runner.input_batch
        while (pending := self._pending.get()) is not None:
            if self.sender and pending.hidden is not None:
                self.sender.send(pending.result.number, device.download(pending.hidden))
            self._send(FromWorker(result=pending.read(device)))
            self._device_time.update(-1, bool(batch.columns["taken"].any()))

    def _run_thread(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            status = xla_status(error)
            reason = status or f"{type(error).__name__}: {error}"
            if self.fault is None:
                # When a host dies, each other host of its stage gets such a status.
                _log.error("A step failed: %s", reason, exc_info=status is None)
            self.fail(reason)

    def _report_grammar(self, step: int, slot: int) -> None:
        self._send(FromWorker(grammar_ready=GrammarReady(step=step, slot=slot)))

    def _report_compiling(self, is_compiling: bool) -> None:
        self._is_compiling = is_compiling
        self._send(self.heartbeat())

    def _report_loading(self, is_loading: bool) -> None:
        self._is_loading = is_loading
        self._send(self.heartbeat())
