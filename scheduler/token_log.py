"""The tokens that a replica has sampled lately, in the order in which they came.

Appending each token to its own sequence would touch as many scattered objects as a step has rows.
So a step is written here in one piece, and a sequence collects its tokens when they are needed.
"""

from array import array
from collections.abc import Iterable

import numpy as np

from .seat import Seat

# The log holds between one and two times this many tokens for each slot.
_STEPS = 256
# A slot number in 16 bits, of which the highest marks a void row.
SLOT_TYPE = "H"
_VOID = 0xFFFF
_SLOT, _TOKEN = np.dtype(np.uint16), np.dtype(np.uint32)


class TokenLog:
    def __init__(self, num_slots: int, seats: Iterable[Seat]) -> None:
        self._seats = seats
        self._kept = _STEPS * num_slots
        self._slots = array(SLOT_TYPE)
        self._tokens = array("I")
        # Positions count from the first token ever. The log holds those from `_start` to `end`.
        self._start = self.end = 0

    def write(self, slots: "array[int]", tokens: list[int], void_rows: list[int]) -> None:
        self._slots += slots
        self._tokens.fromlist(tokens)
        self.end += len(tokens)
        for row in void_rows:
            self._slots[row - len(slots)] = _VOID
        if self.end - self._start > 2 * self._kept:
            self._drop_oldest()

    def collect(self, seat: Seat) -> None:
        """Brings the tokens of the seat's sequence up to date."""
        if seat.collected < self.end:
            first, seat.collected = seat.collected - self._start, self.end
            slots = np.frombuffer(self._slots, _SLOT, -1, first * _SLOT.itemsize)
            tokens = np.frombuffer(self._tokens, _TOKEN, -1, first * _TOKEN.itemsize)
            (own,) = (slots == seat.slot).nonzero()
            seat.sequence.tokens.frombytes(tokens[own].tobytes())

    def _drop_oldest(self) -> None:
        for seat in self._seats:
            if seat.collected < self._start + self._kept:
                self.collect(seat)
        del self._slots[: self._kept], self._tokens[: self._kept]
        self._start += self._kept
