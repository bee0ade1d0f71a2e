"""Runs a Pallas TPU kernel on the CPU, in JAX's simulation of a TPU's memories and copies.

The interpreter of jax 0.12.1 knows no reshaped or bitcast references and no stride of 0, so this
patches it.
"""

from contextlib import contextmanager
from itertools import takewhile
from unittest import mock

import jax
import numpy as np
from jax._src.pallas.mosaic.core import AccessAssumptionTransform
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as interpreter
from jax._src.pallas.mosaic.interpret.utils import to_range
from jax._src.state.types import BitcastTransform, ReshapeTransform
from jax.experimental.pallas import Slice
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh

_get, _store = interpreter.get.__wrapped__, interpreter.store.__wrapped__


def abstract_tpu(device_kind="TPU v6 lite", cores=1):
    """A context in which kernels are traced and lowered for one such device."""
    device = AbstractDevice(device_kind=device_kind, num_cores=cores, platform="tpu")
    return jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device))


@contextmanager
def interpret_tpu(device_kind="TPU v6 lite"):
    """Uninitialised memory reads as NaN, and a read out of bounds is an error."""
    accesses = {"get": _read, "store": _write, "swap": _exchange}
    patches = {name: interpreter.fail_on_exception(each) for name, each in accesses.items()}
    pltpu.reset_tpu_interpret_mode_state()
    with (
        mock.patch.multiple(interpreter, **patches),
        # Its own rule refuses an operand that is pinned to scalar memory.
        mock.patch.object(interpreter.remove_memory_space_p, "abstract_eval", _anywhere),
        pltpu.force_tpu_interpret_mode(),
        abstract_tpu(device_kind),
    ):
        yield


def _anywhere(array):
    return jax.core.ShapedArray(array.shape, array.dtype), frozenset()


def _split(transforms):
    """The leading indices, which the interpreter understands, and the rest."""
    kept = [each for each in transforms if not isinstance(each, AccessAssumptionTransform)]
    known = tuple(takewhile(_is_understood, kept))
    return known, kept[len(known) :]


def _is_understood(transform):
    return not isinstance(transform, BitcastTransform | ReshapeTransform) and not _repeats(
        transform
    )


def _repeats(indexer):
    """For each axis with a stride of 0, its start and its size."""
    slices = ((axis, s) for axis, s in enumerate(indexer.indices) if isinstance(s, Slice))
    return {axis: (int(s.start), int(s.size)) for axis, s in slices if s.stride == 0}


def _apply(array, views):
    """The array as the views show it. Where numpy can, the result shares its memory."""
    for view in views:
        if isinstance(view, ReshapeTransform):
            array = array.reshape(view.shape)
        elif isinstance(view, BitcastTransform):
            array = _bitcast(array, view.dtype)
        else:
            ranges = list(to_range([jax.tree.map(int, view)]))
            for axis, (start, size) in _repeats(view).items():
                ranges[axis] = np.full(size, start)
            array = array[(*ranges, ...)]
    return array


def _bitcast(array, dtype):
    """A TPU packs neighbouring rows, not neighbouring columns, into one word."""
    if jax.dtypes.itemsize_bits(dtype) == 4:
        # numpy gives each such value a byte.
        pairs = np.ascontiguousarray(array.swapaxes(-1, -2)).view(np.uint8)
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)
        return codes.view(dtype).swapaxes(-1, -2)
    if array.itemsize == np.dtype(dtype).itemsize:
        return array.view(dtype)
    return np.ascontiguousarray(array.swapaxes(-1, -2)).view(dtype).swapaxes(-1, -2)


def _read(token, device, core, space, buffer, transforms, *rest, **options):
    where = (token, device, core, space, buffer)
    known, views = _split(transforms)
    try:
        token, array = _get(*where, known, *rest, **options)
    except IndexError:
        # The kernel issues copies of no length, also at the end of a buffer.
        ranges = to_range(jax.tree.map(int, known))
        if all(each.start != each.stop for each in ranges if isinstance(each, slice)):
            raise
        array = _apply(_get(*where, ())[1], known)
    return token, np.array(_apply(array, views))


def _write(token, device, core, space, buffer, transforms, value, *rest, **options):
    where = (token, device, core, space, buffer)
    known, views = _split(transforms)
    if not np.size(value):
        return token
    if views:
        whole = np.array(_get(*where, known)[1])
        _assign(whole, views, value)
        value = whole
    return _store(*where, known, value, *rest, **options)


def _assign(array, views, value):
    """A view may be a copy, so each is written back to the one before it."""
    if not views:
        array[...] = value
        return
    part = _apply(array, views[:1])
    _assign(part, views[1:], value)
    if isinstance(views[0], ReshapeTransform):
        array[...] = part.reshape(array.shape)
    elif isinstance(views[0], BitcastTransform):
        array[...] = _bitcast(part, array.dtype)


def _exchange(token, device, core, space, buffer, transforms, value, mask, **options):
    where = (token, device, core, space, buffer, transforms)
    _, old = _read(*where)
    return _write(*where, value if mask is None else np.where(mask, value, old)), old
