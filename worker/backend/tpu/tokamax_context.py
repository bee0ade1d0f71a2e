"""The settings under which tokamax's kernels are traced."""

from collections.abc import Iterator
from contextlib import contextmanager

import jax
import jax.numpy as jnp
import tokamax
from jax.typing import DTypeLike


@contextmanager
def tokamax_context(dtype: DTypeLike) -> Iterator[None]:
    with (
        # Otherwise tokamax asks for this process's devices, and refuses unless they are TPUs.
        tokamax.config.cross_compile(True),
        tokamax.config.ignore_autotuning_cache(True),
        # A TPU multiplies float32 in bfloat16 unless told otherwise.
        jax.default_matmul_precision("highest" if dtype == jnp.float32 else "default"),
    ):
        yield
