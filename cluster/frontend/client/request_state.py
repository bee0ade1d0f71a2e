"""What the ingress keeps of a running request: enough to submit it again at any moment."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from ....protos.engine_state_pb2 import LoraAdapter
from ....protos.sampling_pb2 import TokenLogprobs
from ....protos.scheduler_pb2 import Finish, Request
from ..errors import ApiError
from .weight_versions import WeightVersions

if TYPE_CHECKING:
    from ...images.inputs import ImagePrompt


class SequenceState:
    """One choice of one prompt. `SchedulerClient` appends to it, and its processor reads it."""

    __slots__ = (
        "cached_tokens",
        "cancel",
        "finish",
        "images",
        "logprobs",
        "output",
        "prompt_logprobs",
        "request",
        "weight_versions",
    )

    def __init__(self, request: Request, images: "ImagePrompt | None" = None) -> None:
        self.request = request
        self.images = images
        self.output: list[int] = []
        self.weight_versions = WeightVersions()
        # Of the prompt. Known from the first token on.
        self.cached_tokens = 0
        # Of the output tokens that are in no event yet.
        self.logprobs: list[TokenLogprobs] = []
        # Of the prompt's tokens from the second on.
        self.prompt_logprobs: list[TokenLogprobs] = []
        # The reason that the ingress itself gave for ending it.
        self.cancel: Finish.Reason | None = None
        self.finish: Finish | None = None

    def local_finish_reason(self) -> Finish.Reason | None:
        """Why the sequence is over, if that shows without a message from the scheduler."""
        request, output = self.request, self.output
        if self.cancel is not None:
            return self.cancel
        if request.pooling:
            return None
        if output and output[-1] in request.sampling.stop_tokens:
            return Finish.STOP
        if len(output) >= request.max_tokens and self.has_prompt_logprobs():
            return Finish.LENGTH
        return None

    def has_prompt_logprobs(self) -> bool:
        """Whether all the logprobs of the prompt that were asked for are here."""
        wanted = self.request.sampling.HasField("prompt_logprobs")
        return not wanted or len(self.prompt_logprobs) >= len(self.request.prompt) - 1


class RequestState:
    """The sequences of one API request, and the event on which its stream waits for updates."""

    def __init__(
        self,
        sequences: list[SequenceState],
        *,
        grammar: str,
        arrived: float,
        recovery_timeout: float,
        wants_each_token: bool,
        lora_name: str | None = None,
    ) -> None:
        # The choices of one prompt follow its choice 0. All take the first one's `logit_bias`.
        self.sequences = sequences
        # The llguidance grammar that all the sequences follow. Empty if there is none.
        self.grammar = grammar
        self.arrived = arrived
        # How many seconds it outlasts a scheduler that is away.
        self.recovery_timeout = recovery_timeout
        # Whether each token is an update. A plain whole reply needs only the end.
        self.wants_each_token = wants_each_token
        self.lora_name = lora_name
        # What that name stood for when it was submitted. It is final once the request is accepted.
        self.lora: LoraAdapter | None = None

        self.accepted = False
        self.resubmissions = 0
        # Its age when it last went to a scheduler, from which the times of a Finish count.
        self.age_when_sent = 0.0
        self.unfinished = len(sequences)
        self.error: ApiError | None = None
        # Called once, when the last sequence has its Finish.
        self.on_end: Callable[[], None] | None = None

        self.updated = asyncio.Event()
        # An ordered set: the sequences with something that the stream has not processed.
        self.changed: dict[SequenceState, None] = {}
        # Set when the client should be shown that its connection lives.
        self.needs_keep_alive = False

    @property
    def age(self) -> float:
        return time.monotonic() - self.arrived

    @property
    def was_aborted(self) -> bool:
        return any(each.finish and each.finish.reason == Finish.ABORTED for each in self.sequences)

    def fail(self, error: ApiError) -> None:
        self.error = self.error or error
        self.updated.set()

    def end(self, sequence: SequenceState, finish: Finish) -> None:
        sequence.finish = finish
        self.unfinished -= 1
        self.changed[sequence] = None
        self.updated.set()
        if not self.unfinished and self.on_end:
            on_end, self.on_end = self.on_end, None
            on_end()
