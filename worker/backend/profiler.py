"""A profile of this process's devices, in the form that XProf and TensorBoard read."""

import logging
import os
import shutil
import socket
import tempfile
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import jax
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from ...protos.errors import StartError
from ...protos.urls import join_url, without_secrets
from ..files.retries import start_error, with_retries
from .compilation.cache_stores import default_folder

logger = logging.getLogger(__name__)

# A profile is kept in memory until it stops, so one that is forgotten must stop by itself.
MAX_SECONDS = 120.0


class Profiler:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: ExitStack | None = None
        self._written: str | None = None

    def start(self, location: str | None, name: str) -> None:
        """The profile will be the folder `name` in `location`. Raises StartError."""
        base = location or os.path.join(os.path.dirname(default_folder()), "profiles")
        with self._lock, ExitStack() as stack:
            if self._running is not None:
                return
            self._destination, self._written = join_url(base, name), None
            _write(self._destination, {})
            self._folder = Path(tempfile.mkdtemp(prefix="podserve-profile-"))
            stack.callback(shutil.rmtree, self._folder, ignore_errors=True)
            options = jax.profiler.ProfileOptions()
            # Tracing Python's calls would slow the very steps that are measured.
            options.python_tracer_level = 0
            jax.profiler.start_trace(self._folder, profiler_options=options)
            timer = threading.Timer(MAX_SECONDS, self._stop_at_limit)
            timer.daemon = True
            timer.start()
            stack.callback(timer.cancel)
            self._running = stack.pop_all()

    def stop(self) -> str | None:
        """Where the profile is, or None if there is no new one. Raises StartError."""
        with self._lock:
            self._finish()
            written, self._written = self._written, None
            return written

    def _finish(self) -> None:
        running, self._running = self._running, None
        if running is None:
            return
        with running:
            jax.profiler.stop_trace()
            paths = (path for path in self._folder.rglob("*") if path.is_file())
            _write(self._destination, {str(p.relative_to(self._folder)): p for p in paths})
        host = "" if "://" in self._destination else f"{socket.gethostname()}:"
        self._written = host + without_secrets(self._destination)

    def _stop_at_limit(self) -> None:
        with self._lock:
            try:
                self._finish()
            except StartError as error:
                logger.warning("A profile was stopped after %g s, and lost. %s", MAX_SECONDS, error)


def _write(destination: str, files: dict[str, Path]) -> None:
    """With no files this only finds out whether `destination` is a folder or a store at all."""

    def write(name: str, file: Path | None) -> None:
        store, path = url_to_fs(join_url(destination, name))
        if isinstance(store, LocalFileSystem):
            store.makedirs(os.path.dirname(path), exist_ok=True)
        if file is not None:
            store.put_file(str(file), path)

    try:
        for name, file in files.items() or [("plugins", None)]:
            with_retries(partial(write, name, file))
    except Exception as error:
        raise start_error(f"Cannot write the profile to {destination}", error) from None
