"""What Ray Core has no public API for: the GCS's key-value store, node state and logs."""

from collections.abc import Collection, Mapping
from typing import Any

from ray import _raylet
from ray._private import state
from ray._private.accelerators import tpu
from ray.experimental import internal_kv


class KVStore:
    """One namespace of the GCS's store, which lasts as long as the cluster does."""

    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def get(self, key: str) -> bytes | None:
        return internal_kv._internal_kv_get(key, namespace=self._namespace)

    def has(self, key: str) -> bool:
        return internal_kv._internal_kv_exists(key, namespace=self._namespace)

    def put(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(key, value, overwrite=True, namespace=self._namespace)

    def delete_prefix(self, prefix: str) -> None:
        internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace=self._namespace)


def free_resources() -> Mapping[str, Mapping[str, float]]:
    """By node id."""
    return state.available_resources_per_node()


def draining_nodes() -> Collection[str]:
    return state.state.get_draining_nodes()


def log_subscriber(gcs_address: str) -> Any:
    """Has `subscribe`, `close`, and `poll`, which blocks until some process has logged lines."""
    native: Any = _raylet
    return native.GcsLogSubscriber(address=gcs_address)


def wait_for_free_chips() -> None:
    """A TPU chip stays busy for a moment after the process that held it is killed."""
    tpu.wait_for_tpu_vfio_ready()
