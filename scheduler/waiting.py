"""The one queue of sequences that no replica has yet."""

from collections import Counter
from heapq import heapify, heappop, heappush

from .sequence import Sequence

# Tier, priority, arrival.
Entry = tuple[int, int, int, Sequence]


class WaitingQueue:
    def __init__(self) -> None:
        self.size = 0
        # No sequence in the queue has a lower one.
        self.least_priority = 0
        # Sequences without images, and those with: text passes pictures that wait for an encoder.
        self._heaps: tuple[list[Entry], list[Entry]] = ([], [])
        self._priorities: Counter[int] = Counter()

    def push(self, sequence: Sequence) -> None:
        entry = (sequence.tier, sequence.priority, sequence.arrival, sequence)
        heappush(self._heaps[bool(sequence.images)], entry)
        sequence.queued = True
        self.size += 1
        self._priorities[sequence.priority] += 1
        if self.size == 1 or sequence.priority < self.least_priority:
            self.least_priority = sequence.priority

    def first(self, with_images: bool = True) -> Sequence | None:
        for heap in self._heaps:
            while heap and not heap[0][3].queued:
                heappop(heap)
        text, pictures = self._heaps
        if with_images and pictures and (not text or pictures[0] < text[0]):
            return pictures[0][3]
        return text[0][3] if text else None

    def remove(self, sequence: Sequence) -> None:
        """Takes out the first sequence, or any one that will never be pushed again."""
        sequence.queued = False
        self.size -= 1
        self._priorities[sequence.priority] -= 1
        if not self._priorities[sequence.priority]:
            del self._priorities[sequence.priority]
        heap = self._heaps[bool(sequence.images)]
        if heap[0][3] is sequence:
            heappop(heap)
        elif len(heap) > 2 * self.size + 16:
            heap[:] = [entry for entry in heap if entry[3].queued]
            heapify(heap)

    def count_before(self, priority: int) -> int:
        """How many wait with this priority or a more important one."""
        return sum(count for other, count in self._priorities.items() if other <= priority)
