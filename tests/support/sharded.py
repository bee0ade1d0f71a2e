"""XLA fixes its CPU devices when it starts, so each layout runs in processes of its own."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress

import psutil

from podserve.cluster.runtime.network import free_port
from podserve.worker.backend.device import Device
from podserve.worker.backend.distributed import Rendezvous
from tests.support.engine import engine_config_for
from tests.support.models import UNOPTIMIZED, tiny_model
from tests.support.shared_programs import share_programs


def new_process():
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


@contextmanager
def cpu_devices(shards):
    """Gives `run(function, *arguments, **settings)`, which adds that tensor parallel size."""
    with new_process() as process:
        process.submit(share_programs).result()

        def run(function, *arguments, **settings):
            settings |= {"tensor_parallel_size": shards, "device": "cpu"}
            return process.submit(function, *arguments, **settings).result()

        yield run


class Hosts:
    """The processes of one stage. A call gets the parallel sizes among its settings."""

    def __init__(self, processes, shards):
        self._processes = processes
        self._layout = {"tensor_parallel_size": shards, "nnodes": len(processes), "device": "cpu"}
        self.pids = [call.result() for call in [each.submit(os.getpid) for each in processes]]

    def submit(self, rank, function, *arguments, **settings):
        return self._processes[rank].submit(function, *arguments, **settings | self._layout)

    def run(self, function, *arguments, **settings):
        """Each host's result. One's error is raised at once, as the others may wait for it."""
        ranks = range(len(self.pids))
        return results_of([self.submit(rank, function, *arguments, **settings) for rank in ranks])


def results_of(calls):
    for call in as_completed(calls):
        call.result()
    return [call.result() for call in calls]


@contextmanager
def cpu_hosts(count, shards, before_joining=lambda hosts: None):
    """Processes that have joined one JAX runtime on loopback."""
    with ExitStack() as stack:
        hosts = Hosts([stack.enter_context(new_process()) for _ in range(count)], shards)
        for pid in hosts.pids:
            stack.callback(_kill, psutil.Process(pid))
        before_joining(hosts)
        coordinator = f"127.0.0.1:{free_port()}"
        meetings = [Rendezvous(coordinator, rank, "127.0.0.1") for rank in range(count)]
        results_of([hosts.submit(each.rank, _join, tiny_model(), each) for each in meetings])
        yield hosts


def _join(model, rendezvous, **settings):
    # The hosts must reach each other directly, whatever proxy is set.
    os.environ["grpc_proxy"] = f"http://127.0.0.1:{free_port()}"  # noqa: SIM112
    os.environ.update(UNOPTIMIZED)
    Device(engine_config_for(model, **settings).worker_config(rendezvous.rank), rendezvous)


def _kill(process):
    with suppress(psutil.NoSuchProcess):
        process.kill()
