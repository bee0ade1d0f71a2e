"""A copy of the launch's tokenizer and configs, for the parts that start after an update.

A trainer may delete the checkpoint of the launch once it has updated the weights, and the model of
a rolling update may take its place.
"""

import pickle
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

from ....worker.files.model_files import ModelFiles
from ...config.engine import EngineConfig
from .context import DeploymentContext
from .registry import KV_STORE

_KEY = "launch-files"
_FIELDS = ("files", "tokenizer_files")


def save_launch_files(context: DeploymentContext) -> None:
    """Unless they are saved already. A commit on the hub needs no copy. Raises StartError."""
    if KV_STORE.has(context.kv_key(_KEY)):
        return
    sources: set[ModelFiles] = {getattr(context.engine_config, name) for name in _FIELDS}
    copies = {str(files): _small_files(files) for files in sources if files.kind != "hub"}
    KV_STORE.put(context.kv_key(_KEY), pickle.dumps(copies))


def with_launch_files(context: DeploymentContext, engine_config: EngineConfig) -> EngineConfig:
    """With the copies in place of the model's files, if any were saved. They hold no weights.

    The result is for reading files. Its handshake is not the deployment's.
    """
    if not KV_STORE.has(context.kv_key(_KEY)):
        return engine_config
    folders = _restore(context.kv_key(_KEY))
    copies = {
        name: ModelFiles("folder", folder.name)
        for name in _FIELDS
        if (folder := folders.get(str(getattr(engine_config, name))))
    }
    return replace(engine_config, **copies)


def _small_files(files: ModelFiles) -> dict[str, bytes]:
    folder = files.small_files()
    names = (pin.name for pin in files.pins if not pin.name.endswith(".safetensors"))
    return {name: (folder / name).read_bytes() for name in names if (folder / name).is_file()}


@cache
def _restore(key: str) -> dict[str, tempfile.TemporaryDirectory[str]]:
    """The cache keeps the folders until the process ends."""
    folders = {}
    for source, contents in pickle.loads(KV_STORE.get(key) or b"").items():
        folder = folders[source] = tempfile.TemporaryDirectory(prefix="podserve-model-")
        for name, data in contents.items():
            path = Path(folder.name, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
    return folders
