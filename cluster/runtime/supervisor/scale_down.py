"""Which replicas go when there are more than the target. A plain decision on their infos."""

from collections import Counter
from collections.abc import Collection

from ...config.parallel import ParallelConfig
from ...scheduler_service.replica_info import READY, ReplicaInfo
from .replica import FAILED, STARTING, WAITING

_STATES = (WAITING, FAILED, STARTING, READY)


def choose_surplus(
    infos: Collection[ReplicaInfo], target: int, parallel_config: ParallelConfig
) -> set[int]:
    """The ids of all but `target` of them.

    Those that are furthest from serving go first, then those that leave already, and then those of
    the slice with the fewest replicas, which is the first to come free.
    """
    spans_hosts = parallel_config.tpu is not None and parallel_config.tpu.hosts > 1

    def slice_of(info: ReplicaInfo) -> str:
        return (info.slice_name if spans_hosts else None) or "".join(info.nodes[:1])

    staying = [info for info in infos if not info.leaving]
    sizes = Counter(map(slice_of, staying))
    last_ids = {slice_of(info): info.id for info in sorted(infos, key=lambda info: info.id)}

    def rank(info: ReplicaInfo) -> tuple[int, ...]:
        place = slice_of(info)
        return _STATES.index(info.state), not info.leaving, sizes[place], -last_ids[place], -info.id

    return {info.id for info in sorted(infos, key=rank)[: max(len(infos) - target, 0)]}
