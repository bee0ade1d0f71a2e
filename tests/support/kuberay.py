"""Stands in for KubeRay: a Ray node on loopback for each pod of a manifest, and a jobs server."""

import contextlib
import io
import json
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from tests.support.models import UNOPTIMIZED
from tests.support.server import ROOT

SECRET = {"api-key": "the-key"}

# A busy machine must not look like a dead node.
_PATIENCE = {
    "RAY_DASHBOARD_STARTUP_TIMEOUT_S": "600",
    "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": "600",
    "RAY_health_check_failure_threshold": "100",
    "RAY_worker_register_timeout_seconds": "600",
}
_STARTS = 5


def manifest_text(*words) -> str:
    """What `podserve manifest` prints. A refusal is printed too, and raises SystemExit."""
    from podserve.cluster.cli.main import main

    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            main(["manifest", *map(str, words)])
        except SystemExit as end:
            if end.code:
                raise
    return printed.getvalue()


def manifest(*words) -> dict:
    return yaml.load(manifest_text(*words, "--image", "an/image:1"), yaml.CSafeLoader)


def groups_of(resource: dict) -> dict[str, dict]:
    """By name, the head's first."""
    cluster = resource["spec"].get("rayClusterConfig") or resource["spec"]["rayClusterSpec"]
    workers = {group["groupName"]: group for group in cluster["workerGroupSpecs"]}
    return {"head": cluster["headGroupSpec"], **workers}


def container_of(group: dict) -> dict:
    return group["template"]["spec"]["containers"][0]


def read_crd(plural: str) -> dict:
    folder = os.environ.get("KUBERAY_CRDS")
    if not folder:
        pytest.skip("KUBERAY_CRDS does not name the folder of KubeRay's CRDs")
    return yaml.load(Path(folder, f"ray.io_{plural}.yaml").read_bytes(), yaml.CSafeLoader)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@dataclass(frozen=True)
class Pods:
    address: str
    dashboard: str
    # What a command needs to reach the cluster.
    env: dict[str, str]
    # Each has its group, id and agent_port.
    nodes: list[dict]
    # Every process of the cluster descends from this one.
    pid: int


@contextlib.contextmanager
def run_pods(resource: dict, tpu_type: str) -> Iterator[Pods]:
    command = [sys.executable, "-m", __name__, json.dumps(groups_of(resource)), tpu_type]
    with tempfile.TemporaryFile("w+") as log:
        # The child takes the cluster down when its input ends, so it cannot outlive this process.
        child = subprocess.Popen(
            command,
            cwd=ROOT,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
        )
        try:
            found = child.stdout.readline()
            log.seek(0)
            assert found, f"the cluster did not start:\n{log.read()[-6000:]}"
            yield Pods(**json.loads(found))
        finally:
            child.communicate(timeout=300)


def _operate(groups: dict[str, dict], tpu_type: str) -> None:
    from podserve.cluster.runtime.environment import keep_ray_local, scratch_home
    from podserve.cluster.runtime.launcher.private_head import adopt_orphans, kill_descendants

    adopt_orphans()
    parent = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    os.environ.pop("RAY_ADDRESS", None)
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    os.environ.update(_PATIENCE | UNOPTIMIZED)
    keep_ray_local()
    with scratch_home():
        from ray.cluster_utils import Cluster

        env = dict(os.environ)
        cluster = Cluster(shutdown_at_exit=False)
        try:
            nodes = [
                _start_pod(cluster, name, group, f"{name}-{replica}", host, tpu_type)
                for name, group in groups.items()
                for replica in range(group.get("replicas", 1))
                for host in range(group.get("numOfHosts", 1))
            ]
            dashboard = f"http://{cluster.head_node.webui_url}"
            found = Pods(cluster.address, dashboard, env, nodes, os.getpid())
            print(json.dumps(vars(found)), file=parent, flush=True)
            sys.stdin.read()
        finally:
            kill_descendants()


def _start_pod(cluster, name: str, group: dict, slice_name: str, host: int, tpu_type: str) -> dict:
    from podserve.cluster.runtime.ray_compat.head_node import SYSTEM_CONFIG

    container = container_of(group)
    env = {}
    for variable in container["env"]:
        key = variable.get("valueFrom", {}).get("secretKeyRef", {}).get("key")
        if value := variable.get("value") or SECRET.get(key):
            env[variable["name"]] = value
    # The cache volume does not exist here.
    del env["HF_HOME"]
    # A pod offers Ray the CPUs it requests. One is enough, and Ray starts a process for each.
    options = {"num_cpus": int(group["rayStartParams"].get("num-cpus", 1))}
    # Nodes that shared this folder would unpack a job's files over each other's.
    options["runtime_env_dir_name"] = f"{slice_name}-{host}/runtime_resources"
    if name == "head":
        options["_system_config"] = dict(SYSTEM_CONFIG)
        options |= {"include_dashboard": True, "dashboard_host": "127.0.0.1", "no_monitor": True}
    if chips := container["resources"]["limits"].get("google.com/tpu"):
        options["resources"] = {"TPU": int(chips)}
        selector = group["template"]["spec"]["nodeSelector"]
        # GKE sets these. Without them Ray would ask a metadata server.
        env |= {"TPU_NAME": slice_name, "TPU_WORKER_ID": str(host)}
        env["TPU_ACCELERATOR_TYPE"] = tpu_type
        env["TPU_TOPOLOGY"] = selector["cloud.google.com/gke-tpu-topology"]
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in env.items():
            patch.setenv(variable, value)
        node = _add_node(cluster, options)
    return {"group": name, "id": node.node_id, "agent_port": options["dashboard_agent_listen_port"]}


def _add_node(cluster, options: dict):
    """A raylet gives its agent a fixed time to start. Kubernetes would start it again, too."""
    for attempt in range(1, _STARTS + 1):
        options["dashboard_agent_listen_port"] = free_port()
        if options.get("include_dashboard"):
            options["dashboard_port"] = free_port()
        try:
            return cluster.add_node(**options)
        except Exception as error:
            if attempt == _STARTS or "timed out during startup" not in str(error):
                raise


if __name__ == "__main__":
    _operate(json.loads(sys.argv[1]), sys.argv[2])
