"""Sequences that decode together, one token each a turn.

Decoding is nearly all of the scheduler's work, so a turn runs no Python for each sequence. Rows
are parallel lists that go into messages whole, and what is rare, a new page or a last token, is
filed in advance under the turn in which it falls due.
"""

from array import array
from collections import defaultdict
from typing import NamedTuple

from .ingress import Ingress
from .seat import Seat


class Rows(NamedTuple):
    """Consecutive sampling rows of a step that belong to one ingress."""

    ingress: Ingress
    ids: list[int]
    # Each sequence's `tokens`.
    histories: "list[array[int]]"


class Lane:
    def __init__(self, page_size: int) -> None:
        self.size = 0
        # When its sequences last got a token.
        self.returned_at = 0.0
        self._page_size = page_size
        self._turn = 0
        self._groups: dict[Ingress, tuple[list[int], Rows]] = {}
        # By turn modulo the page size: the page tables that grow then, by slot.
        self._growth: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
        # By turn: the seats whose last token is scheduled once the lane has had that many.
        self._endings: dict[int, list[Seat]] = {}

    def add(self, seat: Seat) -> None:
        sequence = seat.sequence
        group = self._groups.get(sequence.ingress)
        if group is None:
            group = self._groups[sequence.ingress] = ([], Rows(sequence.ingress, [], []))
        slots, rows = group
        slots.append(seat.slot)
        rows.ids.append(sequence.id)
        rows.histories.append(sequence.tokens)
        seat.lane = self
        seat.lane_offset = seat.computed - self._turn
        self._growth[-seat.lane_offset % self._page_size][seat.slot] = seat.lease.pages
        self._endings.setdefault(_last_turn(seat), []).append(seat)
        self.size += 1

    def remove(self, seat: Seat) -> None:
        ingress = seat.sequence.ingress
        slots, rows = self._groups[ingress]
        row = slots.index(seat.slot)
        del slots[row], rows.ids[row], rows.histories[row]
        if not slots:
            del self._groups[ingress]
        del self._growth[-seat.lane_offset % self._page_size][seat.slot]
        last_turn = _last_turn(seat)
        self._endings[last_turn].remove(seat)
        if not self._endings[last_turn]:
            del self._endings[last_turn]
        seat.lane = None
        seat.computed = seat.lane_offset + self._turn
        self.size -= 1

    def growing(self) -> dict[int, list[int]]:
        """The page tables that need one more page for the next turn, by slot."""
        return self._growth[self._turn % self._page_size]

    def take_turn(self) -> tuple[list[int], list[Rows], list[Seat]]:
        """The turn's slots, their rows, and the seats for which it is the last, which leave."""
        all_slots: list[int] = []
        all_rows = []
        for slots, (ingress, ids, histories) in self._groups.values():
            all_slots += slots
            all_rows.append(Rows(ingress, ids[:], histories[:]))
        self._turn += 1
        ending = self._endings.get(self._turn, [])[:]
        for seat in ending:
            self.remove(seat)
        return all_slots, all_rows, ending

    def any_slot(self) -> int:
        slots, _ = next(iter(self._groups.values()))
        return slots[-1]


def _last_turn(seat: Seat) -> int:
    # The last token is sampled from the one before it, and is not computed itself.
    return seat.sequence.max_length - 1 - seat.lane_offset
