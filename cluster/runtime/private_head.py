"""The process that runs a private Ray head, and ends all of it when its parent goes.

It prints `ready ADDRESS` or `failed REASON`. Its standard input is a pipe from the parent, which
closes even when the parent is killed outright.
"""

import ctypes
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

from .local_ray import keep_ray_local, scratch_home

_PR_SET_CHILD_SUBREAPER = 36

# Nothing reads Ray's metrics or task events here, and their loops would share cores with the model.
_QUIET_SYSTEM = {
    "enable_metrics_collection": False,
    "task_events_report_interval_ms": 0,
    "raylet_report_resources_period_milliseconds": 500,
}
_QUIET_ENVIRONMENT = {"REPORTER_UPDATE_INTERVAL_MS": "3600000"}


def main(cpus: int) -> None:
    # Orphans come to this process instead of init, so none escapes the sweep.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, _leave)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    with os.fdopen(os.dup(1), "w") as parent, scratch_home():
        _silence_output()
        try:
            keep_ray_local()
            address = _start_head(cpus)
            print("ready", address, file=parent, flush=True)
            threading.Event().wait()
        except Exception as error:
            print("failed", *str(error).split(), file=parent, flush=True)
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            _kill_descendants()


def _start_head(cpus: int) -> str:
    os.environ.update(_QUIET_ENVIRONMENT)
    os.environ.pop("RAY_ADDRESS", None)
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class HeadWithoutDashboard(Node):
        def start_api_server(self, **_: object) -> None:
            """Ray starts this process even with the dashboard off, for usage statistics alone."""

    parameters = RayParams(
        num_cpus=cpus,
        num_gpus=0,
        object_store_memory=200 << 20,
        include_dashboard=False,
        no_monitor=True,
        dashboard_agent_listen_port=0,
        _system_config=dict(_QUIET_SYSTEM),
    )
    head = HeadWithoutDashboard(
        parameters, head=True, shutdown_at_exit=False, ray_init_cluster=True
    )
    return str(head.gcs_address)


def _silence_output() -> None:
    """Ray's processes have log files of their own, and must not hold the parent's pipes open."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)


def _leave(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit


def _leave_with_parent() -> None:
    while os.read(0, 1):
        pass
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)


def _kill_descendants() -> None:
    """A killed child leaves its own children to this process, so repeat until none is left."""
    while children := _children():
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def _children() -> list[int]:
    found = []
    for pid in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            if b"\nPPid:\t%d\n" % os.getpid() in Path("/proc", pid, "status").read_bytes():
                found.append(int(pid))
    return found


if __name__ == "__main__":
    main(int(sys.argv[1]))
