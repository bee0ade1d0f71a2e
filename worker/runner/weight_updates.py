"""Which version of the weights a worker holds, and replacing it with another."""

import logging
from collections.abc import Callable
from dataclasses import replace

from ...protos.engine_state_pb2 import Weights
from ...protos.errors import StartError
from ..config import WorkerConfig
from ..files.serialization import deserialize_files
from ..files.stores import FilesChangedError
from ..weights.loader import replace_weights
from .programs import Programs

_log = logging.getLogger(__name__)


class WeightUpdater:
    def __init__(self, config: WorkerConfig, programs: Programs) -> None:
        # Told when loading starts and ends, so that it is not taken for a hang.
        self.on_loading: Callable[[bool], None] = lambda loading: None
        # Why it does not hold the version that it was last asked for. Empty if it does.
        self.error = ""
        self._config, self._programs = config, programs
        self._asked = config.weights_id
        # None while the device has a mix of versions.
        self._held: int | None = config.weights_id

    def update(self, weights: Weights) -> None:
        if weights.id == self._asked:
            return
        self._asked, self.error = weights.id, ""
        # An update that failed before its first tensor is undone without the former files, which
        # may be gone. Hosts that share a stage cannot know whether all of them failed so early.
        if weights.id == self._held and self._config.hosts_per_stage == 1:
            return
        self.on_loading(True)
        try:
            self._load(weights)
        except FilesChangedError as error:
            self.error = f"{error.url} has changed or is gone since these weights were checked."
        except StartError as error:
            self.error = str(error)
        finally:
            self.on_loading(False)
        if self.error:
            _log.warning("Cannot load the weights %r: %s", weights.version, self.error)

    def _load(self, weights: Weights) -> None:
        programs = self._programs
        config = replace(self._config, files=deserialize_files(weights.files))
        replace_weights(config, programs.device, programs.reshard, programs.resident, self._on_mix)
        self._held = weights.id

    def _on_mix(self) -> None:
        self._held = None
