"""Requests on their way to the scheduler, in messages of bounded size.

What a request's sequences share is sent once. A large request goes in parts, which take turns with
those of other requests, so building or reading one message never holds an event loop for long.
"""

from collections import Counter, deque
from collections.abc import Iterator

from ....protos.sampling_pb2 import Sampling
from ....protos.scheduler_pb2 import Finish, FromIngress, Request
from .request_state import RequestState, SequenceState

# A message is closed once it holds this much. One sequence, or one grammar, may take it further.
_MESSAGE_TOKENS = 1 << 18
# What a sequence costs to build and to read beside its tokens, and what a grammar does, in tokens.
_TOKENS_PER_SEQUENCE = 512
_GRAMMAR_CHARACTERS_PER_TOKEN = 4


class Outbox:
    """What one stream has yet to send."""

    def __init__(self) -> None:
        self._queue: deque[RequestState] = deque()
        # Of each request, the sequences that are left to send once its first part has gone.
        self._unsent: dict[RequestState, deque[tuple[SequenceState, bool]] | None] = {}
        self._cancelled: list[SequenceState] = []
        self._http_replies: Counter[tuple[str, int]] = Counter()
        self._state_revision: int | None = None
        self._num_read = 0

    def __bool__(self) -> bool:
        has_work = self._queue or self._cancelled or self._http_replies or self._num_read
        return bool(has_work) or self._state_revision is not None

    def confirm(self, state_revision: int) -> None:
        self._state_revision = state_revision

    def acknowledge(self, num_read: int) -> None:
        self._num_read = num_read

    def submit(self, state: RequestState) -> None:
        self._queue.append(state)
        self._unsent[state] = None

    def cancel(self, sequence: SequenceState, state: RequestState) -> None:
        """The scheduler knows a sequence only after its request's last part, so a cancel waits."""
        if state not in self._unsent:
            self._cancelled.append(sequence)

    def report(self, http_replies: Counter[tuple[str, int]]) -> None:
        self._http_replies += http_replies

    def take(self) -> FromIngress:
        """The next message."""
        message = FromIngress(state_revision=self._state_revision, num_read=self._num_read)
        room, self._state_revision, self._num_read = _MESSAGE_TOKENS, None, 0
        while self._queue and room > 0:
            room = self._add_part(message, self._queue.popleft(), room)
        for sequence in self._cancelled:
            message.cancels.add(id=sequence.request.id, stopped=sequence.cancel == Finish.STOP)
        self._cancelled.clear()
        for (route, status), count in self._http_replies.items():
            message.http_replies.add(route=route, status=status, count=count)
        self._http_replies.clear()
        return message

    def _add_part(self, message: FromIngress, state: RequestState, room: int) -> int:
        """Returns the room that is left."""
        first = state.sequences[0].request
        submission = message.submissions.add(id=first.id)
        if (unsent := self._unsent[state]) is None:
            unsent = self._unsent[state] = deque(_unfinished(state))
            state.age_when_sent = state.age
            submission.shared.grammar = state.grammar
            submission.shared.logit_bias.update(first.sampling.logit_bias)
            room -= len(state.grammar) // _GRAMMAR_CHARACTERS_PER_TOKEN
            room -= len(first.sampling.logit_bias)
        while unsent and (room > 0 or not submission.requests):
            sequence, repeats_prompt = unsent.popleft()
            submission.requests.append(_request(sequence, state, repeats_prompt))
            room -= _TOKENS_PER_SEQUENCE + len(sequence.request.prompt) + len(sequence.output)
        if unsent:
            submission.has_more = True
            self._queue.append(state)
        else:
            del self._unsent[state]
            self._cancelled += [s for s in state.sequences if not s.finish and s.cancel is not None]
        return room


def _unfinished(state: RequestState) -> Iterator[tuple[SequenceState, bool]]:
    """Each with whether the one before it has the same prompt."""
    is_prompt_sent = False
    for sequence in state.sequences:
        is_prompt_sent &= sequence.request.sampling.choice > 0
        if sequence.finish is None:
            yield sequence, is_prompt_sent
            is_prompt_sent = True


def _request(sequence: SequenceState, state: RequestState, repeats_prompt: bool) -> Request:
    """Field by field, since a field that is copied and then cleared still takes its memory."""
    given = sequence.request
    omitted = ("sampling", "prompt", "images") if repeats_prompt else ("sampling",)
    sampling = {f.name: value for f, value in given.sampling.ListFields() if f.name != "logit_bias"}
    return Request(
        **{field.name: value for field, value in given.ListFields() if field.name not in omitted},
        sampling=Sampling(**sampling),
        repeats_prompt=repeats_prompt,
        output=sequence.output,
        prompt_logprobs_start=len(sequence.prompt_logprobs) + 1,
        lora=state.lora,
        resumed=state.accepted,
        age_seconds=state.age,
    )
