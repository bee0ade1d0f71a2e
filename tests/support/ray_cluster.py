"""A Ray cluster of several nodes on this machine, some of which claim to be TPU hosts.

The nodes and the one Ray driver live in a child process, so a test's own process never imports Ray.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.support.faults import wait_for
from tests.support.hub import serve_hub
from tests.support.launcher import end_with_parent
from tests.support.models import UNOPTIMIZED
from tests.support.server import ROOT


class RayCluster:
    """`env` makes a podserve command join it. `rig` steers its workers: see rigging/."""

    def __init__(self, child: subprocess.Popen, env: dict[str, str], rig: Path):
        self._child = child
        self.rig = rig
        self.head, address = self._ask("start_head")
        self.env = env | {"RAY_ADDRESS": address}

    def add_cpu_node(self, cpus: int = 2) -> str:
        return self._ask("add_cpu_node", cpus)

    def add_tpu_host(self, tpu: str, slice_name: str, index: int = 0) -> str:
        return self._ask("add_tpu_host", tpu, slice_name, index)

    def remove_node(self, node: str) -> None:
        """As a power cut would."""
        self._ask("remove_node", node)

    def drain_node(self, node: str) -> None:
        self._ask("drain_node", node)

    def actors(self, name: str) -> list[dict]:
        """The name, pid and node of each living actor whose name holds this text."""
        return [actor for actor in self._ask("actors") if name in actor["name"]]

    def reserved(self) -> list[dict]:
        """The bundles of each placement group that holds resources."""
        return self._ask("reserved")

    def entrypoints(self) -> list[str]:
        """The command line of each job, as Ray's dashboard shows it."""
        return self._ask("entrypoints")

    def deploy(self, args: dict) -> None:
        """Hands Serve's controller a config with podserve's import path, as `serve deploy` does."""
        self._ask("deploy", args)

    def application_status(self) -> dict | None:
        return self._ask("application_status")

    def start_serve(self, port: int, host: str = "127.0.0.1") -> None:
        self._ask("start_serve", port, host)

    def shut_down_serve(self) -> None:
        self._ask("shut_down_serve")

    def wait_until_empty(self) -> None:
        """Until no actor runs and nothing is reserved."""
        wait_for(lambda: not self.actors("") and not self.reserved(), "an empty cluster")

    def _ask(self, *call):
        print(json.dumps(call), file=self._child.stdin, flush=True)
        return json.loads(self._child.stdout.readline() or "{}")["result"]


def rigging(folder) -> dict[str, str]:
    """The environment in which files in `folder` steer the workers: see rigging/."""
    paths = [str(Path(__file__).with_name("rigging")), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "TEST_RIG": str(folder)}


@contextlib.contextmanager
def ray_cluster() -> Iterator[RayCluster]:
    """Only a head without CPUs, until nodes are added. The nodes' own hub has no model."""
    with tempfile.TemporaryDirectory(prefix="podserve-test-") as folder, serve_hub() as hub:
        env = {"RAY_AUTH_TOKEN": secrets.token_hex(32), **UNOPTIMIZED}
        child = subprocess.Popen(
            [sys.executable, "-m", "tests.support.ray_cluster_process"],
            cwd=ROOT,
            env=os.environ | env | rigging(folder) | {"HF_ENDPOINT": hub.url},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=end_with_parent,
        )
        try:
            yield RayCluster(child, env, Path(folder))
        finally:
            child.communicate()
