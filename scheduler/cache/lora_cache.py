"""One replica's LoRA adapters: those in its hosts' memory, and those in a slot on its devices.

Workers read an adapter in the background, and a sequence is admitted only once all of them have it.
Both levels evict the least recently used adapter that no sequence runs on.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass

from ...protos.engine_state_pb2 import LoraAdapter
from ...protos.shapes_pb2 import Shapes
from ...protos.worker_pb2 import LoraLoaded, Step
from ..requests.sequence import Sequence


@dataclass(eq=False)
class CachedLora:
    adapter: LoraAdapter
    # The workers that have yet to read it, and the step that asked them, or 0 while none has.
    awaited_ranks: set[int]
    load_step: int = 0
    # 0 while it is not on the devices.
    slot: int = 0
    num_running: int = 0
    # A sequence that waits for its slot, and since when.
    claim: tuple[Sequence, float] | None = None

    def is_claimed(self) -> bool:
        waiter = self.claim and self.claim[0]
        return waiter is not None and waiter.slot is None and waiter.finish_reason is None

    def admits(self, sequence: Sequence) -> bool:
        """A claimed slot takes no later arrivals, so that it empties under steady traffic too."""
        if self.claim is None or not self.is_claimed():
            return True
        return sequence.metrics.arrived_at <= self.claim[1]


class LoraCache:
    def __init__(self, shapes: Shapes, num_workers: int) -> None:
        self._capacity, self._num_slots = shapes.max_cpu_loras, shapes.max_loras
        self._num_workers = num_workers
        # By digest, least recently used first.
        self._loras: OrderedDict[bytes, CachedLora] = OrderedDict()
        self._free_slots = list(range(self._num_slots, 0, -1))
        # Those in a slot that no sequence runs on, least recently used first, and the others.
        self._idle: dict[CachedLora, None] = {}
        self._in_use: dict[CachedLora, None] = {}
        # By digest: the time before which an adapter that could not be read is not tried again.
        self._retry_at: dict[bytes, float] = {}

        # What the next step must tell the workers.
        self._dropped: list[bytes] = []
        self._unsent: list[CachedLora] = []
        self._activated: dict[int, bytes] = {}

    def has_changes(self) -> bool:
        return bool(self._dropped or self._unsent or self._activated)

    def is_loading(self, digest: bytes) -> bool:
        return digest in self._loras and bool(self._loras[digest].awaited_ranks)

    def is_loaded(self, digest: bytes) -> bool:
        return digest in self._loras and not self._loras[digest].awaited_ranks

    def has_failed(self, digest: bytes, now: float) -> bool:
        return self._retry_at.get(digest, now) > now

    def can_admit(self, sequence: Sequence) -> bool:
        if sequence.lora is None:
            return True
        lora = self._loras.get(sequence.lora.digest)
        if lora is None or lora.awaited_ranks:
            return False
        return lora.admits(sequence) if lora.slot else bool(self._free_slots or self._idle)

    def prepare(self, sequence: Sequence, now: float) -> bool:
        """Makes way for a sequence that `can_admit` refuses. True if a step must follow."""
        assert sequence.lora is not None
        lora = self._loras.get(sequence.lora.digest)
        needs_slot = lora is None or not lora.slot
        is_full = not (self._free_slots or self._idle)
        if needs_slot and is_full and not any(each.is_claimed() for each in self._in_use):
            min(self._in_use, key=lambda each: each.num_running).claim = (sequence, now)
        return self.load(sequence.lora)

    def load(self, adapter: LoraAdapter) -> bool:
        """Has the workers read it, unless they have it or have no room. True if they will."""
        if adapter.digest in self._loras:
            return False
        if len(self._loras) == self._capacity:
            unused = (a for a in self._loras.values() if not (a.num_running or a.awaited_ranks))
            if (oldest := next(unused, None)) is None:
                return False
            self._evict(oldest)
        self._retry_at.pop(adapter.digest, None)
        lora = self._loras[adapter.digest] = CachedLora(adapter, set(range(self._num_workers)))
        self._unsent.append(lora)
        return True

    def on_loaded(self, rank: int, loaded: LoraLoaded) -> bool:
        """False if it answers a load that has been given up."""
        lora = self._loras.get(loaded.digest)
        if lora is None or lora.load_step != loaded.step:
            return False
        if loaded.error:
            self._evict(lora)
        else:
            lora.awaited_ranks.discard(rank)
        return True

    def defer_retry(self, digest: bytes, until: float) -> None:
        self._retry_at[digest] = until

    def acquire(self, adapter: LoraAdapter) -> int:
        """For a sequence that `can_admit`. Returns the adapter's slot."""
        lora = self._loras[adapter.digest]
        if not lora.slot:
            if not self._free_slots:
                self._deactivate(next(iter(self._idle)))
            lora.slot = self._free_slots.pop()
            self._activated[lora.slot] = adapter.digest
        self._idle.pop(lora, None)
        self._in_use[lora] = None
        lora.num_running += 1
        return lora.slot

    def release(self, adapter: LoraAdapter) -> None:
        """Steps run in order, so the next may give the slot to another adapter."""
        lora = self._loras[adapter.digest]
        lora.num_running -= 1
        if not lora.num_running:
            lora.claim = None
            del self._in_use[lora]
            self._idle[lora] = None
            self._loras.move_to_end(adapter.digest)

    def write_changes(self, step: Step, step_number: int) -> None:
        step.dropped_loras.extend(self._dropped)
        for lora in self._unsent:
            lora.load_step = step_number
            step.lora_loads.append(lora.adapter)
        for slot, digest in self._activated.items():
            step.lora_activations.add(digest=digest, lora_slot=slot)
        self._dropped.clear()
        self._unsent.clear()
        self._activated.clear()

    def check_invariants(self, running: list[tuple[LoraAdapter, int]]) -> None:
        """Takes the adapter and the slot of each running sequence that has one."""
        loras = self._loras.values()
        assert len(loras) <= self._capacity, "the hosts hold too many adapters"
        slots = sorted([*self._free_slots, *(lora.slot for lora in loras if lora.slot)])
        assert slots == list(range(1, self._num_slots + 1)), "a LoRA slot is lost or held twice"
        counts = {(each.adapter.digest, each.slot): each.num_running for each in self._in_use}
        assert counts == Counter((adapter.digest, slot) for adapter, slot in running), (
            "a sequence has the wrong LoRA slot"
        )
        idle = {lora for lora in loras if lora.slot and not lora.num_running}
        assert self._idle.keys() == idle, "the wrong adapters are idle"

    def _deactivate(self, lora: CachedLora) -> None:
        del self._idle[lora]
        self._activated.pop(lora.slot, None)
        self._free_slots.append(lora.slot)
        lora.slot = 0

    def _evict(self, lora: CachedLora) -> None:
        if lora.slot:
            self._deactivate(lora)
        del self._loras[lora.adapter.digest]
        self._dropped.append(lora.adapter.digest)
