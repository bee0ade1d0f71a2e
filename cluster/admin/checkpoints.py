"""Checks that a checkpoint is of the running model, before any worker is disturbed."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from ...protos.errors import StartError
from ...worker.files.model_files import ModelFiles
from ...worker.models.overrides import with_overrides
from ...worker.models.registry import read_spec
from ...worker.weights.validation import check_weights
from ...worker.weights.weight_files import WeightFiles
from ..config.engine import EngineConfig, weights_name
from ..config.model.pooling import as_generative
from .allowed_paths import AllowedPaths

_SHOWN_DIFFERENCES = 3


def read_checkpoint(engine_config: EngineConfig, allowed: AllowedPaths, path: str) -> ModelFiles:
    """Its files, pinned. This blocks, and raises StartError."""
    location, settings = allowed.resolve(path), engine_config.settings
    files = ModelFiles.locate(location, None, settings.download_dir)
    try:
        config = with_overrides(files.read_json("config.json") or {}, settings.hf_overrides)
        files = dataclasses.replace(files, weights_name=weights_name(config))
        specs = [read_spec(as_generative(each)) for each in (config, engine_config.hf_config)]
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartError(f"config.json of {files} is not valid: {error}.") from None
    if specs[0] != specs[1]:
        differences = list(_differences("", *specs))[:_SHOWN_DIFFERENCES]
        raise StartError(
            f"config.json of {files} describes another model than the running one: "
            f"{'; '.join(differences)}. Restart the server to serve it."
        )
    allowed.check_files(location, filter(None, [files.weights_name]))
    allowed.check_files(location, WeightFiles(files).names)
    return check_weights(files, engine_config.spec)


def _differences(name: str, new: Any, running: Any) -> Iterator[str]:
    if new == running:
        return
    if dataclasses.is_dataclass(new) and type(new) is type(running):
        for field in dataclasses.fields(new):
            yield from _differences(
                field.name, getattr(new, field.name), getattr(running, field.name)
            )
    elif isinstance(new, tuple) and isinstance(running, tuple):
        if len(new) != len(running):
            yield f"the number of {name} is {len(new)}, not {len(running)}"
        else:
            first = next(pair for pair in zip(new, running, strict=True) if pair[0] != pair[1])
            yield from _differences(name, *first)
    else:
        yield f"{name} is {new!r:.80}, not {running!r:.80}"
