"""How many ingress replicas a deployment gets, unless --ingress-replicas says."""

from .parallel import ParallelConfig
from .settings import Settings
from .sizing.shapes import default_max_num_seqs

# At a step of 15 ms they make 34,000 tokens a second, which is about what one ingress streams.
_SEQUENCES_PER_INGRESS = 512
# One scheduler feeds no more than these take.
_MOST = 16


def ingress_replicas(settings: Settings, parallel: ParallelConfig, slices: int = 1) -> int:
    """For the most replicas that may run. --replicas auto is taken to fill `slices`."""
    if settings.ingress_replicas or parallel.device == "cpu":
        return settings.ingress_replicas or 1
    is_auto = settings.replicas == "auto" and not settings.autoscales
    replicas = slices * parallel.replicas_per_slice if is_auto else settings.replica_range[1]
    sequences = replicas * (settings.max_num_seqs or default_max_num_seqs(parallel.device))
    return min(-(-sequences // _SEQUENCES_PER_INGRESS), _MOST)
