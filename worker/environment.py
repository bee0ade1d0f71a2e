"""The environment variables through which torch_xla and libtpu learn which devices to open."""

from collections.abc import Mapping

from .config import WorkerConfig

# How the chips of a host, or of a part of one, are wired.
_CHIP_BOUNDS = {1: "1,1,1", 2: "1,2,1", 4: "2,2,1", 8: "2,4,1"}
_LAUNCH_BARRIER = "--xla_tpu_use_enhanced_launch_barrier"


def cpu_environment(devices: int) -> dict[str, str]:
    return {
        "PJRT_DEVICE": "CPU",
        "CPU_NUM_DEVICES": str(devices),
        "JAX_PLATFORMS": "cpu",
        "TPU_SKIP_MDS_QUERY": "1",
    }


def tpu_environment(config: WorkerConfig, current: Mapping[str, str]) -> dict[str, str]:
    # Importing JAX turns the barrier on, and torch_xla hangs with it.
    flags = current.get("LIBTPU_INIT_ARGS", "").split()
    flags = [flag for flag in flags if not flag.startswith(_LAUNCH_BARRIER)]
    variables = {
        "PJRT_DEVICE": "TPU",
        "JAX_PLATFORMS": "cpu",
        "LIBTPU_INIT_ARGS": " ".join([*flags, f"{_LAUNCH_BARRIER}=false"]),
        # On a TPU alone, torch_xla would turn some gathers and scatters into passes over the
        # whole tensor. Without that, the chip gets the programs that `podserve plan` compiled.
        "XLA_DENSE_GATHER_FACTOR": "0",
        "XLA_DENSE_SCATTER_FACTOR": "0",
    }
    if config.hosts_per_stage > 1:
        return variables
    # libtpu would open every chip of the slice, and wait for the other hosts to do the same.
    # Ray names the chips of an actor that has a part of a host, but not always their bounds.
    chips = config.tensor_parallel_size
    return variables | {
        "TPU_VISIBLE_CHIPS": current.get("TPU_VISIBLE_CHIPS", ",".join(map(str, range(chips)))),
        "TPU_CHIPS_PER_PROCESS_BOUNDS": _CHIP_BOUNDS[chips],
        "TPU_CHIPS_PER_HOST_BOUNDS": _CHIP_BOUNDS[chips],
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
    }
