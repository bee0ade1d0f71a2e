"""XLA fixes its number of CPU devices when it starts, so each size runs in a process of its own."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager


@contextmanager
def cpu_devices(shards):
    """Gives `run(function, *arguments, **settings)`, which adds that tensor parallel size."""
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:

        def run(function, *arguments, **settings):
            settings |= {"tensor_parallel_size": shards, "device": "cpu"}
            return process.submit(function, *arguments, **settings).result()

        yield run
