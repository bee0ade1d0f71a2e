"""A replica's slots: the sequence in each, and the changes that the workers have yet to be sent."""

from collections import Counter

from ...protos.worker_pb2 import Step
from ..requests.group import SequenceGroup
from .running import RunningSequence

# A step takes no more admissions once it carries this much of grammars and logit biases.
_STEP_SHARED_BYTES = 4 << 20


class SlotTable:
    def __init__(self, num_slots: int) -> None:
        self.num_slots = num_slots
        # By slot, in the order of admission.
        self.running: dict[int, RunningSequence] = {}
        # The last one is used next.
        self.free = list(reversed(range(num_slots)))
        # Those of all running sequences, and how many of these have each set of them.
        self.stop_tokens: set[int] = set()
        self._stop_sets: dict[frozenset[int], int] = {}
        # The slots of each group that has a grammar or logit biases, in the order of admission.
        self._sharing: dict[SequenceGroup, list[int]] = {}

        # What the next step must tell the workers.
        self._admitted: list[RunningSequence] = []
        self._released: list[int] = []
        self._admitted_bytes = 0

    def add(self, running: RunningSequence) -> None:
        """Its slot must be the last of `free`."""
        self.running[self.free.pop()] = running
        if not self._admitted:
            self._admitted_bytes = 0
        self._admitted.append(running)
        group, stops = running.sequence.group, running.sequence.stop_tokens
        if group.shared_bytes:
            if group not in self._sharing:
                self._admitted_bytes += group.shared_bytes
            self._sharing.setdefault(group, []).append(running.slot)
        count = self._stop_sets[stops] = self._stop_sets.get(stops, 0) + 1
        if count == 1:
            self.stop_tokens |= stops

    def remove(self, running: RunningSequence) -> None:
        slot, group, stops = running.slot, running.sequence.group, running.sequence.stop_tokens
        del self.running[slot]
        self.free.append(slot)
        if running.admission_step:
            self._released.append(slot)
        else:
            self._admitted.remove(running)
        if group.shared_bytes:
            self._sharing[group].remove(slot)
            if not self._sharing[group]:
                del self._sharing[group]
        count = self._stop_sets[stops] = self._stop_sets[stops] - 1
        if not count:
            del self._stop_sets[stops]
            self.stop_tokens = set[int]().union(*self._stop_sets)

    def is_step_full(self) -> bool:
        return self._admitted_bytes >= _STEP_SHARED_BYTES and bool(self._admitted)

    def write_changes(self, step: Step, step_number: int) -> None:
        """Adds the slots that were released or taken since the last step."""
        if self._released:
            step.released_slots.extend(self._released)
            self._released.clear()
        for running in self._admitted:
            running.mark_sent(step_number)
            self._write_admission(step, running)
        self._admitted.clear()

    def check_invariants(self) -> None:
        slots = sorted([*self.running, *self.free])
        assert slots == list(range(self.num_slots)), "a slot is lost or held twice"
        sharing: dict[SequenceGroup, list[int]] = {}
        for slot, running in self.running.items():
            assert slot == running.slot == running.sequence.slot, "a sequence has the wrong slot"
            assert not running.removed, "a removed sequence holds a slot"
            is_released = running.admission_step and slot in self._released
            assert not is_released, "the next step would release a running sequence"
            if running.sequence.group.shared_bytes:
                sharing.setdefault(running.sequence.group, []).append(slot)
        assert self._sharing == sharing, "a grammar would be taken from the wrong slot"
        unsent = [running for running in self.running.values() if not running.admission_step]
        assert self._admitted == unsent, "the next step has the wrong admissions"
        stop_sets = Counter(running.sequence.stop_tokens for running in self.running.values())
        assert self._stop_sets == dict(stop_sets), "the sets of stop tokens are miscounted"
        assert self.stop_tokens == set[int]().union(*stop_sets), "the stop tokens are wrong"

    def _write_admission(self, step: Step, running: RunningSequence) -> None:
        sequence = running.sequence
        admission = step.admissions.add(
            slot=running.slot,
            lora_slot=running.lora_slot,
            prompt_length=sequence.prompt_length,
            computed=running.prefill_length - running.num_prefill_left,
            pages=running.block_tables.pages,
            sampling=sequence.sampling,
            prompt_logprobs_start=sequence.prompt_logprobs_start,
        )
        if sequence.group.shared_bytes:
            first_slot = self._sharing[sequence.group][0]
            if first_slot == running.slot:
                admission.sampling.MergeFrom(sequence.group.shared)
            else:
                admission.shared_from = first_slot
        admission.tokens.extend(sequence.prompt)
        if output := sequence.tokens[sequence.prompt_length :]:
            admission.tokens.extend(output.tolist())
