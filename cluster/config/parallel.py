"""How one replica is spread over devices and hosts. It follows from the settings alone."""

from dataclasses import dataclass
from typing import Literal

from ...protos.errors import StartError
from ...worker.backend.environment import CHIP_BOUNDS
from ...worker.backend.tpu.target import TpuTarget
from .settings import Settings
from .tpus import Slice, find_slice, local_slice


@dataclass(frozen=True)
class ParallelConfig:
    # What workers compute on.
    device: Literal["cpu", "tpu"]
    dtype: Literal["float32", "bfloat16"]
    # Where workers are placed. None: on any nodes.
    tpu: Slice | None
    # The devices of one pipeline stage.
    tensor_parallel_size: int
    num_stages: int
    hosts_per_stage: int
    # Whether each of a stage's devices has whole experts.
    expert_parallel: bool = False

    @property
    def chips_per_worker(self) -> int:
        """The TPU chips that one worker reserves."""
        if self.tpu is None:
            return 0
        return min(self.tpu.chips_for(self.tensor_parallel_size), self.tpu.chips_per_host)

    @property
    def workers_per_replica(self) -> int:
        return self.hosts_per_stage * self.num_stages

    @property
    def replicas_per_slice(self) -> int:
        if self.tpu is None:
            return 1
        return self.tpu.chips // (self.chips_per_worker * self.workers_per_replica)

    @property
    def target(self) -> TpuTarget | None:
        """What a stage's programs are compiled for, unless that is a CPU."""
        if self.tpu is None or self.device != "tpu":
            return None
        return self.tpu.target(self.tensor_parallel_size)

    @property
    def shards(self) -> int:
        """The parts that a stage's weights are cut into.

        A CPU that is in a TPU's place is one device, however many its host's chips have.
        """
        in_tpu_s_place = self.tpu is not None and self.device == "cpu"
        return self.hosts_per_stage if in_tpu_s_place else self.tensor_parallel_size

    @property
    def notices(self) -> list[str]:
        """What a user should be told at start."""
        if self.tpu is None or self.device != "tpu":
            return []
        chip = self.tpu.chip
        if self.tensor_parallel_size < chip.devices:
            return [
                f"A {chip.name} chip has {chip.devices} devices, and a worker takes whole chips, "
                f"so one device is idle. --tensor-parallel-size {chip.devices} uses both."
            ]
        if self.chips_per_worker != 2:
            return []
        return [
            "Two chips of a host may not open together: v6e is reported to take only 1 or 4, and "
            f"v5e-4 only the bounds 2,1,1. If they do not, set {CHIP_BOUNDS} on the hosts to 2,1,1 "
            f"or 1,2,1, or use --tensor-parallel-size {chip.devices} or {4 * chip.devices}."
        ]

    def __str__(self) -> str:
        where = f"TPU {self.tpu.name}" if self.tpu else "CPU"
        parts = [f"the CPUs of {where}" if self.tpu and self.device == "cpu" else where, self.dtype]
        if self.tensor_parallel_size > 1:
            parts.append(f"tensor parallel size {self.tensor_parallel_size}")
        if self.hosts_per_stage > 1:
            parts[-1] += f" over {self.hosts_per_stage} hosts"
        if self.expert_parallel:
            parts.append("expert parallel")
        if self.num_stages > 1:
            parts.append(f"{self.num_stages} pipeline stages")
        return ", ".join(parts)


def make_parallel_config(settings: Settings) -> ParallelConfig:
    """Chooses the slice of --tpu, else this machine's chips, else the CPU. Raises StartError."""
    if settings.tpu:
        tpu = find_slice(settings.tpu)
    else:
        tpu = None if settings.device == "cpu" else local_slice()
    if tpu is None and settings.device == "tpu":
        raise StartError("--device tpu, but this machine has no TPU. Name a slice with --tpu.")
    device = "cpu" if tpu is None or settings.device == "cpu" else "tpu"
    usual_dtype = "bfloat16" if device == "tpu" else "float32"
    dtype = usual_dtype if settings.dtype == "auto" else settings.dtype
    narrower = ("fp8", "bfloat16") if device == "cpu" else ("fp8",)
    if settings.kv_cache_dtype not in ("auto", dtype, *narrower):
        raise StartError(
            f"--kv-cache-dtype {settings.kv_cache_dtype} does not go with the model's {dtype} on a "
            f"{device.upper()}. Use fp8, or --dtype {settings.kv_cache_dtype}."
        )
    size, hosts = _on_slice(settings, tpu) if tpu else _on_cpus(settings)
    return ParallelConfig(
        device,
        dtype,
        tpu,
        size,
        settings.pipeline_parallel_size,
        hosts,
        settings.enable_expert_parallel,
    )


def tensor_parallel_sizes(tpu: Slice, stages: int) -> list[int]:
    """The sizes that a slice has room for, ascending."""
    sizes = {size for size in (1, 2, 4, 8) if size <= tpu.devices_per_host} | {tpu.devices}
    return sorted(size for size in sizes if tpu.chips_for(size) * stages <= tpu.chips)


def _on_slice(settings: Settings, tpu: Slice) -> tuple[int, int]:
    """The devices and the hosts of one stage."""
    stages = settings.pipeline_parallel_size
    sizes = tensor_parallel_sizes(tpu, stages)
    if not sizes:
        raise StartError(
            f"--pipeline-parallel-size {stages} needs a chip for each stage, and {tpu.name} has "
            f"{tpu.chips}."
        )
    size = settings.tensor_parallel_size or (sizes[-1] if settings.tpu else 1)
    if size not in sizes:
        within = f" in {stages} pipeline stages" if stages > 1 else ""
        raise StartError(
            f"--tensor-parallel-size {size}{within} cannot be laid on {tpu.name}: a stage takes "
            f"whole chips of one host, or all {tpu.devices} devices of the slice. Use "
            f"{' or '.join(map(str, sizes))}."
        )
    hosts = -(-tpu.chips_for(size) * stages // tpu.chips_per_host)
    if settings.nnodes not in (None, hosts):
        raise StartError(
            f"--nnodes {settings.nnodes} is not the {hosts} that a replica takes of {tpu.name}. "
            "Leave it out: on a slice the parallel sizes decide."
        )
    return size, -(-size // tpu.devices_per_host)


def _on_cpus(settings: Settings) -> tuple[int, int]:
    """The devices and the hosts of one stage."""
    stages = settings.pipeline_parallel_size
    hosts, odd = divmod(settings.nnodes or stages, stages)
    if odd:
        raise StartError(
            f"--nnodes {settings.nnodes} must be a multiple of --pipeline-parallel-size {stages}."
        )
    size = settings.tensor_parallel_size or hosts
    if size % hosts:
        raise StartError(
            f"--tensor-parallel-size {size} must be a multiple of the {hosts} hosts that --nnodes "
            "gives each stage."
        )
    return size, hosts
