"""The workers of one replica in a simulation, with the wires between them and the scheduler."""

from collections import deque
from collections.abc import Callable
from random import Random

from podserve.protos.worker_pb2 import (
    FromWorker,
    GrammarReady,
    Heartbeat,
    LoraLoaded,
    Step,
    Welcome,
)
from podserve.scheduler.config import SchedulerConfig
from tests.support.standin_model import Slot, StandInModel


class SimulatedWorker:
    def __init__(self, model: StandInModel) -> None:
        self.model = model
        # Steps on the wire and steps received, each with the last step returned when it was sent.
        self.wire: deque[tuple[Step, int]] = deque()
        self.queue: deque[tuple[Step, int]] = deque()
        self.recent: deque[Step] = deque(maxlen=32)
        self.outbox: deque[FromWorker] = deque()
        self.received = self.done = 0
        self.unbuilt_grammars: list[tuple[int, Slot]] = []
        # By digest, what it will say once it has read each.
        self.unread_loras: dict[bytes, LoraLoaded] = {}


class SimulatedHosts:
    def __init__(self, config: SchedulerConfig, epoch: int) -> None:
        self.epoch = epoch
        # No steps run, but heartbeats go on; nothing is heard at all.
        self.hung = self.cut_off = False
        self.compiling = False
        self.builds_grammars = self.reads_loras = True
        self.crashed = False
        self._per_stage = config.hosts_per_stage
        self.workers = [
            SimulatedWorker(StandInModel(config.shapes, config.num_stages > 1))
            for _ in range(config.num_workers)
        ]

    def greet(self) -> None:
        """A new scheduler connects. What was on the wire is lost."""
        for worker in self.workers:
            worker.wire.clear()
            worker.outbox.clear()
            welcome = Welcome(epoch=self.epoch, recent_steps=worker.recent)
            worker.outbox.append(FromWorker(welcome=welcome))

    def beat(self) -> None:
        for worker in self.workers:
            worker.outbox.append(FromWorker(heartbeat=Heartbeat(compiling=self.compiling)))

    def put_pixels(self, rank: int, ticket: int, digest: bytes) -> None:
        # Later stages get hidden states, for which their own copy of the pixels stands in.
        for worker in self.workers[rank :: self._per_stage]:
            worker.model.pixels[ticket] = digest
        self.workers[rank].outbox.append(FromWorker(pixels_ready=ticket))

    def advance(self, random: Random, pace: float, is_poison: Callable[[Slot], bool]) -> None:
        """Each worker receives and runs at most one step, each with the chance `pace`."""
        for rank, worker in reversed(list(enumerate(self.workers))):
            if worker.wire and random.random() < pace:
                step, _ = entry = worker.wire.popleft()
                assert (step.epoch, step.number) == (self.epoch, worker.received + 1)
                worker.received = step.number
                worker.recent.append(step)
                worker.queue.append(entry)
            if worker.queue and self._can_run(rank) and random.random() < pace:
                self._run(rank, is_poison)
            if worker.unbuilt_grammars and self.builds_grammars and random.random() < pace / 4:
                number, slot = worker.unbuilt_grammars.pop()
                slot.may_sample = True
                ready = GrammarReady(step=slot.admitted_in, slot=number)
                worker.outbox.append(FromWorker(grammar_ready=ready))
            if worker.unread_loras and self.reads_loras and random.random() < pace / 4:
                digest, loaded = worker.unread_loras.popitem()
                if digest in worker.model.loras:
                    worker.model.loras[digest] = not loaded.error
                worker.outbox.append(FromWorker(lora_loaded=loaded))

    def _can_run(self, rank: int) -> bool:
        """A step needs every host of its stage, and the stage before."""
        if self.hung or self.compiling or self.crashed:
            return False
        number, first = self.workers[rank].done + 1, rank - rank % self._per_stage
        peers = self.workers[first : first + self._per_stage]
        has_input = not first or self.workers[rank - self._per_stage].done >= number
        return has_input and all(peer.received >= number for peer in peers)

    def _run(self, rank: int, is_poison: Callable[[Slot], bool]) -> None:
        worker = self.workers[rank]
        step, returned = worker.queue.popleft()
        result = worker.model.run(step, returned)
        slots = worker.model.slots
        if any(is_poison(slots[number]) for number in (*step.decode_slots, *step.chunk_slots)):
            self.crashed = True
            return
        for new in step.admissions:
            if slots[new.slot].sampling.grammar:
                worker.unbuilt_grammars.append((new.slot, slots[new.slot]))
        for lora in step.lora_loads:
            error = "it is broken" if lora.files in worker.model.unreadable else ""
            loaded = LoraLoaded(step=step.number, digest=lora.digest, error=error)
            worker.unread_loras[lora.digest] = loaded
        if rank < len(self.workers) - self._per_stage:
            error = result.weights_error
            result = type(result)(epoch=result.epoch, number=result.number, weights_error=error)
        worker.done = step.number
        worker.outbox.append(FromWorker(result=result))
