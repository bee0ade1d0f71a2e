"""The keys of the compile cache. A key covers all that shapes a program, and needs no tracing."""

import hashlib
import os
from dataclasses import fields
from functools import cache
from importlib import metadata
from pathlib import Path

from jax.sharding import Mesh

from ...config import WorkerConfig
from ..cpu.processor import processor_info
from ..tensors import Graph

_SOURCE = Path(__file__).parents[2]
_LIBRARIES = ("jax", "jaxlib", "torch", "torch-xla")
_TPU_LIBRARIES = ("tokamax", "libtpu")
_VARIABLE_PREFIXES = ("XLA_", "JAX_", "TOKAMAX_", "LIBTPU_")
# They differ between a TPU's host and a machine that compiles for it, and shape no program.
_OTHER_VARIABLES = {"JAX_PLATFORMS", "JAX_FORCE_TPU_INIT"}
# Any other field of WorkerConfig is a part of the key. The weights' values are not, so all
# fine-tunes of a model share their programs.
_OTHER_FIELDS = {
    *("files", "draft_files", "weights_id", "tokenizer_files", "eos_tokens"),
    *("enforce_eager", "check_recompilation", "compile_cache"),
}


def stage_digest(config: WorkerConfig, mesh: Mesh) -> str:
    """Of all that the programs of one pipeline stage have in common."""
    is_tpu = config.device == "tpu"
    libraries = _LIBRARIES + (_TPU_LIBRARIES if is_tpu else ())
    variables = sorted(
        (name, value.split())
        for name, value in os.environ.items()
        if name.startswith(_VARIABLE_PREFIXES) and name not in _OTHER_VARIABLES and value.strip()
    )
    parts = (
        _source_digest(),
        [(name, metadata.version(name)) for name in libraries],
        variables,
        [getattr(config, each.name) for each in fields(config) if each.name not in _OTHER_FIELDS],
        [(each.id, each.device_kind, getattr(each, "coords", ())) for each in mesh.devices.flat],
        None if is_tpu else _cpu_description(),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def program_key(stage_digest: str, graph: Graph) -> str:
    return hashlib.sha256(repr((stage_digest, graph.label, graph.arguments)).encode()).hexdigest()


@cache
def _source_digest() -> str:
    """Of the worker's code, which holds the models, the kernels and the compiler's options."""
    digest = hashlib.sha256()
    for path in sorted(_SOURCE.rglob("*.py")):
        digest.update(f"{path.relative_to(_SOURCE)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


def _cpu_description() -> tuple[object, ...]:
    """XLA uses every instruction of the CPU that it compiles on, and plans for its cores."""
    info = processor_info()
    return info["model name"], info["flags"], len(os.sched_getaffinity(0))
