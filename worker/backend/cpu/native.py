"""Loads the kernels that setup.py builds from csrc/, and calls them from JAX.

XLA's own products repack their matrix on every run, and its loops cannot follow a block table
without copying pages. These kernels read both in place.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import jax
from jax import Array, ShapeDtypeStruct

from ....protos.errors import StartError
from .processor import processor_info

TARGETS = tuple(
    f"podserve_{name}" for name in ("matmul", "pack_panels", "quantize_rows", "paged_attention")
)
_AVX2 = {"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe", "abm"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl", "avx512_vnni"}
# The flags that each build needs, fastest first.
_BUILDS = {"avx512": _AVX512, "avx2": _AVX2, "sse2": set[str]()}


def supported_builds() -> list[str]:
    flags = set(processor_info()["flags"].split())
    return [name for name, needed in _BUILDS.items() if needed <= flags]


def load_library(build: str) -> ctypes.CDLL:
    spec = find_spec(f"{__package__}._kernels_{build}")
    if spec is None or spec.origin is None:
        raise StartError(
            "The CPU's kernels are not built. Install podserve again: in a checkout, run "
            "`pip install -e .` or `make -B serve`."
        )
    return ctypes.CDLL(spec.origin)


@cache
def register_kernels() -> None:
    library = load_library(supported_builds()[0])
    for target in TARGETS:
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library[target]), platform="cpu")


def call_native(
    name: str, results: Sequence[ShapeDtypeStruct], *arguments: Array, **options: Any
) -> Sequence[Array]:
    """A kernel checks neither shapes nor indices."""
    register_kernels()
    return jax.ffi.ffi_call(f"podserve_{name}", results, **options)(*arguments)
