"""Each test fails if Ray changes a private name that podserve uses. None starts a cluster.

They patch Ray and set its environment variables, so they run in a child process.
"""

import asyncio
import inspect
import logging
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from unittest import mock

import pytest

from podserve.cluster.runtime.environment import keep_ray_local
from podserve.cluster.runtime.ray_compat import driver, names

CHECKS = []


def check(function):
    CHECKS.append(function)
    return function


@pytest.fixture(scope="module")
def child():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), keep_ray_local) as pool:
        yield pool


def compat(name):
    return import_module(f"podserve.cluster.runtime.ray_compat.{name}")


def source_of(module, name=None):
    found = import_module(module)
    for part in name.split(".") if name else ():
        found = getattr(found, part)
    return inspect.getsource(found)


@check
def names_of_resources_and_replicas():
    from ray._common.constants import HEAD_NODE_RESOURCE_NAME
    from ray.serve._private.common import DeploymentID, ReplicaID
    from ray.serve._private.constants import SERVE_NAMESPACE

    deployment = DeploymentID("ingress", "app")
    assert (HEAD_NODE_RESOURCE_NAME, SERVE_NAMESPACE) == (
        names.HEAD_RESOURCE,
        names.SERVE_NAMESPACE,
    )
    assert ReplicaID("a", deployment).to_full_id_str().startswith(names.replica_actor_prefix("app"))
    assert deployment.to_replica_actor_class_name().startswith(names.replica_log_prefix("app"))


@check
def switches_that_ray_reads_at_import():
    from ray._private import ray_constants

    for name, variable in driver._READ_AT_IMPORT.items():
        assert f'"{variable}"' in inspect.getsource(ray_constants)
        with mock.patch.object(ray_constants, name, True):
            driver.apply_environment()
            assert getattr(ray_constants, name) is False
    assert "ray_constants.ENABLE_RAY_CLUSTER" in source_of("ray._private.services")
    assert "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV" in source_of("ray._private.worker")


@check
def process_title():
    import psutil

    driver.set_process_title("podserve test")
    assert " ".join(psutil.Process().cmdline()).strip() == "podserve test"


@check
def worker_logs():
    from ray._private.worker import print_worker_logs

    batch, file = {"pid": "raylet", "lines": ["a node died"]}, mock.Mock()
    driver.silence_worker_logs()
    print_worker_logs(batch, file)
    file.write.assert_not_called()


@check
def sigterm_handler():
    import signal

    from ray._private import ray_constants, utils

    assert ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER is False
    assert "ray._private.utils.set_sigterm_handler(" in source_of("ray", "init")
    before = signal.getsignal(signal.SIGTERM)
    driver.keep_sigterm_handler()
    utils.set_sigterm_handler(print)
    assert signal.getsignal(signal.SIGTERM) == before


@check
def key_value_store():
    core = compat("core")
    with mock.patch.object(core, "internal_kv", autospec=True) as kv:
        store = core.KVStore("space")
        store.put("a", b"1")
        assert store.get("a") is kv._internal_kv_get.return_value
        store.delete_prefix("a")


@check
def node_state():
    core = compat("core")
    with mock.patch.object(core, "state", autospec=True) as state:
        assert core.free_resources() is state.available_resources_per_node.return_value
        assert core.draining_nodes() is state.state.get_draining_nodes.return_value


@check
def log_subscriber():
    subscriber = compat("core")._raylet.GcsLogSubscriber
    assert {"subscribe", "poll", "close"} <= set(dir(subscriber))
    monitor = source_of("ray._private.log_monitor")
    assert all(f'"{key}":' in monitor for key in ("actor_name", "job", "lines"))


@check
def wait_for_chips():
    core = compat("core")
    with mock.patch.object(core, "tpu", autospec=True):
        core.wait_for_free_chips()


@check
def serve_client():
    from ray.serve._private.client import ServeControllerClient
    from ray.serve._private.controller import ServeController
    from ray.serve.config import HTTPOptions
    from ray.serve.schema import ApplicationDetails, ServeInstanceDetails

    serve, client = compat("serve"), mock.create_autospec(ServeControllerClient, instance=True)
    assert isinstance(ServeControllerClient.http_config, property)
    client.http_config = HTTPOptions(host="127.0.0.1", port=1)
    client.get_serve_details.return_value = {"applications": {"a": {"route_prefix": "/"}}}
    with mock.patch.object(serve, "_get_global_client", autospec=True, return_value=client):
        assert (serve.http_address(), serve.route_prefixes()) == (("127.0.0.1", 1), {"a": "/"})
    assert "applications" in ServeInstanceDetails.model_fields
    assert "route_prefix" in ApplicationDetails.model_fields
    assert "self._controller" in inspect.getsource(ServeControllerClient.__init__)
    assert callable(ServeController.get_proxies)


@check
def delete_without_waiting():
    with mock.patch("ray.serve.api._get_global_client") as get_client:
        compat("serve").begin_delete("app")
    get_client.return_value.delete_apps.assert_called_once_with(["app"], blocking=False)


@check
def call_in_an_actor():
    import ray

    call = ray.remote(type("Actor", (), {})).__ray_metadata__.modified_class.__ray_call__
    assert call("the instance", lambda instance: instance) == "the instance"


@check
def closed_handles_log_no_error_and_call_no_actor():
    from ray.serve._private.long_poll import LongPollClient

    def effects_of_an_update():
        loop, handler = asyncio.new_event_loop(), mock.Mock(level=logging.ERROR)
        loop.close()
        client = mock.Mock(is_running=True, event_loop=loop)
        client.stop = lambda: LongPollClient.stop(client)
        with mock.patch.object(logging.getLogger("ray.serve"), "handlers", [handler]):
            LongPollClient._schedule_to_event_loop(client, print)
        assert not client.is_running
        return handler.handle.call_count, len(client.host_actor.mock_calls)

    assert effects_of_an_update() == (1, 1)
    compat("serve").stop_closed_pollers()
    assert effects_of_an_update() == (0, 0)


@check
def head_node():
    module = compat("head_node")
    node = module.LeanNode
    with (
        mock.patch.object(module.Node, "__init__", autospec=True, return_value=None) as init,
        mock.patch.object(module.utils, "get_dashboard_dependency_error"),
    ):
        node(num_cpus=1, temp_dir=os.devnull)
    assert init.call_args.args[1].no_monitor
    assert "get_dashboard_dependency_error()" in source_of("ray._private.services", "start_raylet")
    ray_node = inspect.getsource(module.Node)
    for method in ("start_api_server", "start_log_monitor", "start_raylet"):
        assert f"self.{method}(" in ray_node
    assert "check_alive" in inspect.signature(node.kill_gcs_server).parameters
    assert "self.all_processes[ray_constants.PROCESS_TYPE_RAYLET]" in ray_node
    assert import_module("ray._private.ray_constants").PROCESS_TYPE_RAYLET == "raylet"
    assert f'"{module._JEMALLOC}"' in source_of("ray._private.services")
    with (
        mock.patch.object(module.Node, "start_raylet"),
        mock.patch.object(module._raylet, "persist_port") as persist_port,
    ):
        node.start_raylet(mock.Mock(spec=node))
    assert persist_port.call_count == 3


@check
def system_config():
    binary = import_module("ray._private.services").RAYLET_EXECUTABLE
    with open(binary, "rb") as file:
        raylet = file.read()
    assert [key for key in compat("head_node").SYSTEM_CONFIG if key.encode() not in raylet] == []


@pytest.mark.parametrize("function", CHECKS, ids=lambda function: function.__name__)
def test_ray_still_has(child, function):
    child.submit(function).result()
