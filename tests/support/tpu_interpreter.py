"""Runs a Pallas TPU kernel on the CPU, in JAX's simulation of a TPU's memories and copies."""

from contextlib import contextmanager
from unittest import mock

import jax
import numpy as np
from jax._src.pallas.mosaic import interpret
from jax._src.state.types import RefBitcaster, RefReshaper

_get, _swap = interpret.get, interpret.swap


@contextmanager
def interpret_tpu():
    """Uninitialised memory reads as NaN, and a read out of bounds is an error."""
    with (
        mock.patch.object(interpret, "get", _get_through_views),
        mock.patch.object(interpret, "swap", _swap_with_mask),
        interpret.force_tpu_interpret_mode(),
    ):
        yield


def _get_through_views(device, core, space, buffer, transforms, **options):
    """jax 0.7.1 cannot read through a reshaped or bitcast reference."""
    views = [i for i, t in enumerate(transforms) if isinstance(t, RefReshaper | RefBitcaster)]
    if not views:
        return _get(device, core, space, buffer, transforms, **options)
    value = _get(device, core, space, buffer, transforms[: views[0]], **options)
    for transform in transforms[views[0] :]:
        if isinstance(transform, RefReshaper):
            value = value.reshape(transform.shape)
        elif isinstance(transform, RefBitcaster):
            # A TPU packs neighbouring rows, not neighbouring columns, into one word.
            rows, columns = transform.shape
            packed = value.reshape(rows, -1, columns).transpose(0, 2, 1)
            value = np.ascontiguousarray(packed).view(transform.dtype).reshape(rows, columns)
        else:
            value = value[interpret._to_range([jax.tree.map(int, transform)])]
    return value


def _swap_with_mask(device, core, space, buffer, transforms, value, mask, **options):
    """jax 0.7.1 takes a masked store to be out of bounds unless its shape is square."""
    if mask is not None:
        value = np.where(mask, value, _get(device, core, space, buffer, transforms))
    return _swap(device, core, space, buffer, transforms, value, None, **options)
