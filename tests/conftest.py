"""Which tests get a TPU or its compiler, how processes share the tests, their cache and hub."""

import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from podserve.cluster.config.tpus import IGNORE_LOCAL_CHIPS
from podserve.cluster.plan.compiler import has_compiler
from podserve.cluster.runtime.actors.gc import lasting_objects
from podserve.worker.files import retries
from tests.support.hub import point_at, serve_hub

# These start first, so that the processes end at about the same time.
SLOWEST = (
    "cluster/runtime/test_faults.py",
    "cluster/batch/test_on_ray.py",
    "cluster/api",
    "cluster/runtime",
    "test_install.py",
    "cluster/images",
    "cluster/plan",
    "worker",
    "cluster/cli",
    "cluster/batch",
)


def group_of(item):
    """A file's tests share fixtures. Those of the API also share servers between files."""
    path = item.path.relative_to(Path(__file__).parent)
    return "cluster/api" if path.is_relative_to("cluster/api") else path.as_posix()


def rank_of(item):
    ranks = (rank for rank, start in enumerate(SLOWEST) if group_of(item).startswith(start))
    return next(ranks, len(SLOWEST))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A group stays in one process. All processes share the run's compiled programs."""
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
    items.sort(key=rank_of)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The test modules import torch, JAX and Ray, whose objects no collection need ever walk."""
    with lasting_objects():
        return (yield)


def pytest_collection_finish():
    # A run of a few files may have no use for JAX.
    if "podserve.worker.backend.device" in sys.modules:
        from tests.support.shared_programs import share_programs

        share_programs()


def pytest_runtest_setup(item):
    if item.get_closest_marker("tpu_compiler") and not has_compiler():
        pytest.skip("needs libtpu, the TPU compiler: `make test-tpu-compiler` installs it")


def pytest_configure(config):
    """One process at a time can hold a TPU, so only the `reference` tests get it."""
    if config.getoption("markexpr") != "reference":
        os.environ[IGNORE_LOCAL_CHIPS] = "1"
    if not hasattr(config, "workerinput"):
        move_cache_folder(config)


def move_cache_folder(config):
    """Gives the run a compile cache of its own, which xdist's workers and all servers inherit."""
    real = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    os.environ.setdefault("HF_HOME", constants.HF_HOME)
    os.environ.setdefault("UV_CACHE_DIR", str(real / "uv"))
    folder = os.environ["XDG_CACHE_HOME"] = tempfile.mkdtemp(prefix="podserve-tests-")
    config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


@pytest.fixture
def no_backoff(monkeypatch):
    """Retries follow each other at once, also those of the hub's client."""
    monkeypatch.setattr(retries, "_BACKOFF", lambda state: 0)
    monkeypatch.setattr(_http, "time", SimpleNamespace(**vars(time) | {"sleep": lambda _: None}))


@pytest.fixture
def empty_hub(monkeypatch, tmp_path, no_backoff):
    """A stand-in for the hub that this process asks, with an empty cache and no token."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with serve_hub() as hub:
        point_at(monkeypatch, hub.url)
        yield hub
