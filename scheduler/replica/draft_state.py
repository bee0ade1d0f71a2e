"""What speculative decoding knows of one running sequence."""

from dataclasses import dataclass, field

# The weight of the latest token in the moving average.
_WEIGHT = 0.125


@dataclass(slots=True)
class DraftState:
    # The chance that a draft token is right, if those before it were.
    acceptance_rate: float
    # The last draft that was looked up, and the length of the sequence when it was last considered.
    draft: list[int] = field(default_factory=list)
    length: int = 0
    # The leading tokens that the draft model has KV for.
    num_computed: int = 0

    def record(self, is_right: bool) -> None:
        self.acceptance_rate += _WEIGHT * (is_right - self.acceptance_rate)
