"""Reading one sequence's tokens as text, scores and an ending."""

from dataclasses import dataclass

from ...protos.sampling_pb2 import Score
from ...protos.scheduler_pb2 import Finish
from .detokenizer import Detokenizer, StopStrings
from .jobs import Sequence
from .schemas import Generation
from .vocabulary import Vocabulary

_FINISH_REASONS = {Finish.STOP: "stop", Finish.LENGTH: "length"}


@dataclass(slots=True)
class Piece:
    """What is new in a choice. A whole reply is one piece, and a stream is many."""

    text: str
    tokens: list[int]
    scores: list[Score]
    # How many of the tokens' last bytes a stop string kept out of the text.
    cut_bytes: int


class Choice:
    def __init__(
        self,
        index: int,
        sequence: Sequence,
        request: Generation,
        vocabulary: Vocabulary,
        markers: frozenset[int],
    ) -> None:
        self.index = index
        self.sequence = sequence
        # The tokens that add nothing to the text.
        self.hidden = vocabulary.special - markers if request.skip_special_tokens else frozenset()
        if not request.include_stop_str_in_output:
            self.hidden = self.hidden.union(sequence.request.sampling.stop_tokens)
        self.detokenizer = Detokenizer(vocabulary.bytes_of, self.hidden)
        stops = [stop for stop in request.stop if stop]
        self._stops = StopStrings(stops, request.include_stop_str_in_output) if stops else None
        self._min_tokens = request.min_tokens
        self._own_stop_tokens = request.stop_token_ids
        self._is_scored = sequence.request.sampling.HasField("logprobs")

        # Tokens read so far. Any that the model added after a stop string never are.
        self.length = 0
        self._taken = 0
        self._texts: list[str] = []
        self._cut_bytes = 0
        self.finish_reason: str | None = None
        # The stop string or the id from stop_token_ids that ended it.
        self.stop_reason: str | int | None = None

    def read(self) -> None:
        """Reads the tokens that have come since the last call."""
        sequence, stops, add = self.sequence, self._stops, self.detokenizer.add
        for token in sequence.output[self.length :]:
            self.length += 1
            if stops is None:
                self._texts.append(add(token))
                continue
            self._texts.append(stops.add(add(token), self.length > self._min_tokens))
            if stops.found is not None:
                self._cut_bytes = len(stops.held.encode()) + len(self.detokenizer.pending)
                self.finish_reason, self.stop_reason = "stop", stops.found
                return
        if sequence.finish is not None and sequence.finish.reason in _FINISH_REASONS:
            self._texts.append((stops.held if stops else "") + self.detokenizer.flush())
            self.finish_reason = _FINISH_REASONS[sequence.finish.reason]
            if self.length and sequence.output[-1] in self._own_stop_tokens:
                self.stop_reason = sequence.output[-1]

    def take(self) -> Piece:
        """All that was read since the last call."""
        text = "".join(self._texts)
        self._texts.clear()
        # Logprobs spell their tokens out, so they wait as long as the text does.
        if self._is_scored and self._stops and self._stops.held and self.finish_reason is None:
            return Piece(text, [], [], 0)
        tokens = self.sequence.output[self._taken : self.length]
        self._taken = self.length
        scores = self.sequence.scores[: len(tokens)]
        del self.sequence.scores[: len(tokens)]
        return Piece(text, tokens, scores, self._cut_bytes)
