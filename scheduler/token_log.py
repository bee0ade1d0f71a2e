"""The tokens that a replica has sampled lately, in the order in which they came.

Appending each token to its own sequence would touch as many scattered objects as a step has rows.
So a step is written here in one piece, and a sequence collects its tokens when they are needed.
"""

from array import array
from collections.abc import Iterable

import numpy as np

from .seat import Seat
from .sequence import TOKEN_BYTES

_CAPACITY = 1 << 14
_VOID = -1


class TokenLog:
    def __init__(self, seats: Iterable[Seat]) -> None:
        self._seats = seats
        self._slots = array("i")
        self.tokens = array("I")

    def write(self, slots: "array[int]", tokens: list[int], void_rows: list[int]) -> None:
        if len(self.tokens) > _CAPACITY:
            self._hand_out()
        self._slots += slots
        self.tokens.fromlist(tokens)
        for row in void_rows:
            self._slots[row - len(slots)] = _VOID

    def collect(self, seat: Seat) -> None:
        """Brings the tokens of the seat's sequence up to date."""
        start, seat.collected = seat.collected, len(self.tokens)
        if start < seat.collected:
            is_own = np.frombuffer(self._slots, np.int32)[start:] == seat.slot
            own = np.frombuffer(self.tokens, np.uint32)[start:][is_own]
            seat.sequence.tokens.frombytes(own.tobytes())

    def _hand_out(self) -> None:
        """Gives all seats their tokens at once, and empties the log."""
        slots = np.array(self._slots)
        # Entries from before a seat's last collection are not its own, or it has them.
        starts = {seat.slot: seat.collected for seat in self._seats}
        first = np.full(max(slots.max(), *starts, 0) + 2, len(slots))
        first[list(starts)] = list(starts.values())
        fresh = np.arange(len(slots)) >= first[slots]
        slots = slots[fresh]
        order = np.argsort(slots.astype(np.min_scalar_type(len(first))), kind="stable")
        by_slot = np.array(self.tokens)[fresh][order].tobytes()
        ends = [0, *(np.bincount(slots, minlength=len(first)).cumsum() * TOKEN_BYTES).tolist()]
        for seat in self._seats:
            seat.sequence.tokens.frombytes(by_slot[ends[seat.slot] : ends[seat.slot + 1]])
            seat.collected = 0
        del self._slots[:], self.tokens[:]
