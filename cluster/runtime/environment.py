"""The environment variables that podserve runs Ray with. This module does not import Ray.

With their defaults, Ray and libtpu call cloud metadata addresses and a statistics host. The
settings that stop this are all here. Ray reads some of them when it is imported.
"""

import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ...protos.errors import StartError
from ...worker.backend.environment import NO_TPU_ENVIRONMENT
from ..config.tpus import local_slice
from .ray_compat import driver

NAMESPACE = "podserve"

SERVE_VARIABLES = {
    # Serve's fast path, but with its proxy: direct ingress would give each replica its own port.
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_DIRECT_INGRESS": "0",
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "podserve.cluster.runtime.proxy.middlewares",
    # Serve would replace a proxy that is slow to start or to answer, and so cut all of its streams.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_PROXY_HEALTH_CHECK_TIMEOUT_S": "60",
}

_DRIVER_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    # Under `uv run`, Ray would upload the current folder and build an environment for each actor.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
# In spite of its name this also holds on Linux: Ray binds loopback and looks up no route.
_LOOPBACK_VARIABLES = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

# Where libraries keep the user's files, so that they still find them under another HOME.
_PATHS_IN_HOME = {
    "XDG_CACHE_HOME": ".cache",
    "XDG_CONFIG_HOME": ".config",
    "PYTHONUSERBASE": ".local",
    "CLOUDSDK_CONFIG": ".config/gcloud",
    "AWS_CONFIG_FILE": ".aws/config",
    "AWS_SHARED_CREDENTIALS_FILE": ".aws/credentials",
}


def configure_driver(*, loopback: bool = False) -> None:
    """Sets up this process to connect to Ray. `loopback`: the cluster is on this machine alone."""
    os.environ.update(_DRIVER_VARIABLES | (_LOOPBACK_VARIABLES if loopback else {}))
    driver.apply_environment()


def keep_ray_local() -> None:
    """Sets up this process and its children for a cluster that never leaves this machine."""
    configure_driver(loopback=True)
    for name, value in SERVE_VARIABLES.items():
        os.environ.setdefault(name, value)
    # Each Serve replica opens a port on all interfaces, so authentication stays on. Without a
    # token, Ray would write one into the home folder.
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    if not _has_tpu():
        os.environ.update(NO_TPU_ENVIRONMENT)


@contextmanager
def scratch_home() -> Iterator[Path]:
    """Points HOME at a folder whose launcher config stops a Ray head from probing for its cloud.

    The head reads the file some time after it starts, so stay inside for as long as it runs.
    """
    home = Path.home()
    for name, path in _PATHS_IN_HOME.items():
        os.environ[name] = os.environ.get(name) or str(home / path)
    os.environ.setdefault("HF_HOME", os.path.join(os.environ["XDG_CACHE_HOME"], "huggingface"))
    with tempfile.TemporaryDirectory(prefix="podserve-home-") as folder:
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ["HOME"] = folder
        try:
            yield Path(folder)
        finally:
            os.environ["HOME"] = str(home)


def local_resources() -> dict[str, int]:
    """What a Ray node here must be told. Left to itself, Ray takes each device for a chip."""
    with suppress(StartError):
        if (tpu := local_slice()) and tpu.chip.devices > 1:
            return {"TPU": tpu.chips_per_host}
    return {}


def _has_tpu() -> bool:
    try:
        return local_slice() is not None
    except StartError:
        # Chips of a type that podserve does not know. The parallel config reports them.
        return True
