"""The one queue of sequences that no replica has yet, which is fair between API requests.

Within a tier and a priority, the request with the fewest running sequences goes first. Among those
with equally many it is the one that has waited longest, since it arrived or was last given a slot.
So the queue is also told which sequences run.
"""

from collections import Counter
from collections.abc import Collection, Iterator
from heapq import heapify, heappop, heappush
from itertools import count

from ...protos.priorities import is_background
from .group import SequenceGroup
from .sequence import Sequence

# Less important sequences do not count against a new one, but the queue as a whole is bounded.
_QUEUE_CEILING = 4

# A group's place in the queue: the tier, the priority, the number of its running sequences, its
# turn, a number that no other entry has, and its first waiting sequence.
_Entry = tuple[int, int, int, int, int, Sequence]


class _Backlog:
    """The sequences of a group that wait behind its first, by tier and arrival."""

    def __init__(self) -> None:
        self.sequences: set[Sequence] = set()
        # It may still hold sequences that were removed.
        self._heap: list[tuple[int, int, Sequence]] = []

    def push(self, sequence: Sequence) -> None:
        self.sequences.add(sequence)
        heappush(self._heap, (sequence.tier, sequence.arrival, sequence))

    def remove(self, sequence: Sequence) -> None:
        self.sequences.remove(sequence)

    def pop(self) -> Sequence:
        while (sequence := heappop(self._heap)[-1]) not in self.sequences:
            pass
        self.sequences.remove(sequence)
        return sequence


class WaitingQueue:
    def __init__(self) -> None:
        self.size = 0
        # The valid entry of each group that has a waiting sequence. The heaps also hold older ones.
        self._entries: dict[SequenceGroup, _Entry] = {}
        # Without images, and with: text may pass sequences that wait for an encoder.
        self._heaps: tuple[list[_Entry], list[_Entry]] = ([], [])
        self._backlogs: dict[SequenceGroup, _Backlog] = {}
        self._num_by_priority: dict[int, int] = {}
        # No waiting sequence has a priority below this.
        self._min_priority = 0
        self._turns = count(1)

        # Each group's running sequences, in the order of admission.
        self._running: dict[SequenceGroup, dict[Sequence, None]] = {}
        # The groups that run several sequences, by their priority and that number.
        self._by_num_running: dict[tuple[int, int], dict[SequenceGroup, None]] = {}

    def __iter__(self) -> Iterator[Sequence]:
        """In no particular order."""
        for entry in self._entries.values():
            yield entry[-1]
        for backlog in self._backlogs.values():
            yield from backlog.sequences

    def __contains__(self, sequence: Sequence) -> bool:
        entry, backlog = self._entries.get(sequence.group), self._backlogs.get(sequence.group)
        is_first = entry is not None and entry[-1] is sequence
        return is_first or (backlog is not None and sequence in backlog.sequences)

    @property
    def num_background(self) -> int:
        return sum(n for priority, n in self._num_by_priority.items() if is_background(priority))

    def push(self, sequence: Sequence) -> None:
        group, priority = sequence.group, sequence.priority
        self.size += 1
        self._num_by_priority[priority] = self._num_by_priority.get(priority, 0) + 1
        if self.size == 1 or priority < self._min_priority:
            self._min_priority = priority
        if not group.turn:
            group.move_to_turn(next(self._turns))
        if group not in self._entries:
            self._set_first(sequence)
            return
        first = self._entries[group][-1]
        backlog = self._backlogs.setdefault(group, _Backlog())
        if (sequence.tier, sequence.arrival) < (first.tier, first.arrival):
            backlog.push(first)
            self._set_first(sequence)
        else:
            backlog.push(sequence)

    def peek(self, with_images: bool = True) -> Sequence | None:
        for heap in self._heaps:
            while heap and self._entries.get(heap[0][-1].group) is not heap[0]:
                heappop(heap)
        text, images = self._heaps
        if with_images and images and (not text or images[0] < text[0]):
            return images[0][-1]
        return text[0][-1] if text else None

    def remove(self, sequence: Sequence) -> None:
        """Takes out the first sequence, or any one that will never be pushed again."""
        group, priority = sequence.group, sequence.priority
        self.size -= 1
        self._num_by_priority[priority] -= 1
        if not self._num_by_priority[priority]:
            del self._num_by_priority[priority]
        if group not in self._backlogs:
            heap = self._heaps[1 if sequence.images else 0]
            if self._entries.pop(group) is heap[0]:
                heappop(heap)
            if len(heap) > 2 * self.size:
                self._compact(heap)
            return
        backlog = self._backlogs[group]
        if self._entries[group][-1] is sequence:
            self._set_first(backlog.pop())
        else:
            backlog.remove(sequence)
        if not backlog.sequences:
            del self._backlogs[group]

    def take_all(self) -> list[Sequence]:
        """Empties the queue. Pushing them again restores its order."""
        sequences = []
        while sequence := self.peek():
            self.remove(sequence)
            sequences.append(sequence)
        return sequences

    def is_full(self, priority: int, limit: int, num_outside: int) -> bool:
        """For a new sequence of this priority, if `num_outside` more wait outside the queue."""
        num_waiting = self.size + num_outside
        if num_waiting < limit:
            return False
        ahead = sum(number for other, number in self._num_by_priority.items() if other <= priority)
        # No one request fills the queue: the largest counts for half of the limit at most.
        if self._backlogs:
            group, backlog = max(self._backlogs.items(), key=lambda item: len(item[1].sequences))
            excess = max(1 + len(backlog.sequences) - limit // 2, 0)
            num_waiting -= excess
            ahead -= excess if group.priority <= priority else 0
        return num_waiting >= _QUEUE_CEILING * limit or ahead >= limit

    def add_running(self, sequence: Sequence) -> None:
        group = sequence.group
        running = self._running.setdefault(group, {})
        running[sequence] = None
        if len(running) > 1:
            self._reindex(group, len(running) - 1, len(running))
        if group in self._entries:
            group.move_to_turn(next(self._turns))
            self._set_first(self._entries[group][-1])

    def remove_running(self, sequence: Sequence) -> None:
        group = sequence.group
        running = self._running[group]
        del running[sequence]
        if running:
            self._reindex(group, len(running) + 1, len(running))
        else:
            del self._running[group]
        if group in self._entries:
            self._set_first(self._entries[group][-1])

    def running_in(self, group: SequenceGroup) -> Collection[Sequence]:
        """In the order of admission."""
        return self._running.get(group, ())

    def largest_running_group(self, priority: int) -> SequenceGroup | None:
        """The group of this priority that runs the most sequences, if any runs several."""
        key = max((key for key in self._by_num_running if key[0] == priority), default=None)
        return None if key is None else next(iter(self._by_num_running[key]))

    def may_preempt(self, max_running_priority: int) -> bool:
        """False if no waiting sequence can claim a slot, by its priority or as its fair share."""
        return max_running_priority > self._min_priority or bool(self._by_num_running)

    def check_invariants(self, running: list[Sequence]) -> None:
        """`running` lists the sequences that hold a slot of any replica."""
        waiting = list(self)
        priorities = Counter(sequence.priority for sequence in waiting)
        assert self.size == len(waiting), "the queue's size is wrong"
        assert self._num_by_priority == dict(priorities), "the queue miscounts its priorities"
        assert all(self._min_priority <= each for each in priorities), "a priority is too low"
        in_heaps = {entry[4] for heap in self._heaps for entry in heap}
        for group, (tier, _, num_running, turn, number, first) in self._entries.items():
            assert number in in_heaps, "a waiting group is in no heap"
            place = (first.tier, len(self.running_in(group)), group.turn)
            assert (tier, num_running, turn) == place, "a group's place in the queue is out of date"
        for group, backlog in self._backlogs.items():
            assert backlog.sequences and group in self._entries, "a backlog outlived its group"
            first = self._entries[group][-1]
            behind = min((sequence.tier, sequence.arrival) for sequence in backlog.sequences)
            assert (first.tier, first.arrival) < behind, "a group's sequences are out of order"

        counts = Counter(sequence.group for sequence in running)
        known = {sequence for sequences in self._running.values() for sequence in sequences}
        assert known == set(running), "the queue has the wrong running sequences"
        assert self._running.keys() == counts.keys(), "the queue has the wrong running groups"
        index: dict[tuple[int, int], dict[SequenceGroup, None]] = {}
        for group, number in counts.items():
            if number > 1:
                index.setdefault((group.priority, number), {})[group] = None
        assert self._by_num_running == index, "the index of running groups is wrong"

    def _set_first(self, sequence: Sequence) -> None:
        """Gives the sequence's group a new entry, with this sequence as its first."""
        group = sequence.group
        num_running = len(self._running.get(group, ()))
        entry = sequence.tier, group.priority, num_running, group.turn, next(self._turns), sequence
        self._entries[group] = entry
        heap = self._heaps[1 if sequence.images else 0]
        heappush(heap, entry)
        if len(heap) > 2 * self.size:
            self._compact(heap)

    def _compact(self, heap: list[_Entry]) -> None:
        """An entry keeps its request in memory, so those that are invalid must not pile up."""
        heap[:] = [entry for entry in heap if self._entries.get(entry[-1].group) is entry]
        heapify(heap)

    def _reindex(self, group: SequenceGroup, before: int, after: int) -> None:
        if before > 1:
            peers = self._by_num_running[group.priority, before]
            del peers[group]
            if not peers:
                del self._by_num_running[group.priority, before]
        if after > 1:
            self._by_num_running.setdefault((group.priority, after), {})[group] = None
