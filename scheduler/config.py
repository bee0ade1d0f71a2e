"""What the scheduler is told about a deployment."""

from dataclasses import dataclass

from ..protos.shapes_pb2 import Shapes


@dataclass(frozen=True)
class NgramConfig:
    # The most draft tokens of a sequence in a step.
    num_tokens: int
    # The sizes of the n-grams that are looked up.
    lookup_min: int
    lookup_max: int


@dataclass(frozen=True)
class DraftModelConfig:
    num_tokens: int
    # What a pass of the draft model costs, as a share of the served model's.
    cost: float


@dataclass(frozen=True)
class EncoderConfig:
    num_sublayers: int = 1
    # What one of them costs for one tile, in tokens of the decoder.
    sublayer_cost: float = 1.0


@dataclass
class SchedulerConfig:
    shapes: Shapes
    num_stages: int = 1
    hosts_per_stage: int = 1
    async_scheduling: bool = True
    max_queued_requests: int = 4096
    # None without speculative decoding. It needs one stage, and no recurrent cache group.
    speculation: NgramConfig | DraftModelConfig | None = None
    encoder: EncoderConfig = EncoderConfig()

    step_timeout: float = 60.0
    # How long a worker that said it was compiling may then stay silent.
    compile_timeout: float = 3600.0
    recovery_timeout: float = 900.0
    # How long the sequences of a replica that leaves may take to finish.
    leave_timeout: float = 300.0

    # What a step costs beyond its token bucket, in tokens. It prices one more step against padding.
    step_overhead: int = 12
    # The most tiles whose pixels a replica holds or awaits. A larger image goes alone.
    pixel_budget_tiles: int = 64
    # Pixels for an earlier scheduler may still arrive, so tickets must differ from its own.
    first_ticket: int = 1

    def set_limits(
        self,
        *,
        max_queued_requests: int,
        step_timeout: float,
        compile_timeout: float,
        recovery_timeout: float,
        leave_timeout: float,
    ) -> None:
        """These alone change while a scheduler runs, so its parts keep no copy of them."""
        self.max_queued_requests = max_queued_requests
        self.step_timeout, self.compile_timeout = step_timeout, compile_timeout
        self.recovery_timeout, self.leave_timeout = recovery_timeout, leave_timeout

    @property
    def num_workers(self) -> int:
        return self.num_stages * self.hosts_per_stage

    @property
    def max_inflight_steps(self) -> int:
        """One for each stage, and with overlap one more that waits on the worker."""
        return self.num_stages + self.async_scheduling
