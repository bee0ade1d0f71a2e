"""Turns a PyTorch function into a JAX function, by tracing it with torch_xla.

torch_xla only traces here, on its CPU device and with placeholders for tensors. A kernel is left in
the trace as a custom call, and JAX lowers it in that place. So kernels and `shard_map` never pass
through torch_xla's own XLA, which is older than JAX's.
"""

import os
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import numpy as np
import torch
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.extend.mlir import hlo_to_stablehlo, ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from ....protos.errors import StartError
from ...weights.formats import FP8
from ..environment import TRACING_ENVIRONMENT
from ..tensors import TensorSpec, dtype_name, to_numpy, torch_dtype

# A JAX function from arrays to a tuple of arrays.
Kernel = Callable[..., Sequence[jax.Array]]

_TARGET_PREFIX = "podserve.kernel."

# A program would hold the paths and lines of its callers, which may differ between hosts. Hosts
# match their collectives by the program's fingerprint, and wait for ever if it differs.
jax.config.update("jax_traceback_in_locations_limit", 0)


@dataclass(frozen=True)
class _KernelCall:
    kernel: Kernel
    inputs: list[ShapedArray]
    outputs: list[ShapedArray]


_kernel_calls: ContextVar[list[_KernelCall]] = ContextVar("kernel_calls")


@dataclass(frozen=True, eq=False)
class TracedFunction:
    """Can be called inside `jax.jit`, like any JAX function."""

    hlo: bytes
    # For each parameter of the HLO module: the position of its argument, or a constant's value.
    parameters: list[int | np.ndarray]
    outputs: list[ShapedArray]
    kernel_calls: list[_KernelCall]

    def __call__(self, *arguments: jax.Array) -> list[jax.Array]:
        return _traced_call.bind(*arguments, function=self)


def trace(
    function: Callable[..., Sequence[torch.Tensor]],
    specs: Sequence[TensorSpec],
    matmul_precision: str = "default",
) -> TracedFunction:
    """One thread at a time may call this."""
    xla = _open_torch_xla()
    xla._xla_set_mat_mul_precision(matmul_precision)
    arguments = list(map(_placeholder, specs))
    _kernel_calls.set(calls := [])
    with torch.no_grad():
        outputs = list(function(*arguments))
    context = xla.lowering.LoweringContext("traced")
    context.build(outputs)
    positions = {context.tensor_parameter_id(each): i for i, each in enumerate(arguments)}
    # The module's other parameters are the Python scalars that the function used.
    parameters = [
        positions[number] if number in positions else to_numpy(tensor.cpu())
        for number, tensor in sorted(context.device_parameter_id_tensor_mapping().items())
    ]
    return TracedFunction(context.hlo(), parameters, list(map(_shape_of, outputs)), calls)


def call_jax(kernel: Kernel, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Puts a JAX function into the graph being traced, for what PyTorch cannot state."""
    calls, inputs = _kernel_calls.get(), list(map(_shape_of, tensors))
    outputs = [ShapedArray(each.shape, each.dtype) for each in jax.eval_shape(kernel, *inputs)]
    target = f"{_TARGET_PREFIX}{len(calls)}"
    calls.append(_KernelCall(kernel, inputs, outputs))
    shapes = [each.shape for each in outputs]
    dtypes = [torch_dtype(each.dtype.name) for each in outputs]
    has_side_effect, backend_config, api_version, attributes = False, "", 1, {}
    return _open_torch_xla()._xla_custom_call(
        list(tensors), target, shapes, dtypes, has_side_effect, backend_config, api_version,
        attributes,
    )  # fmt: skip


def _placeholder(spec: TensorSpec) -> torch.Tensor:
    """As torch_xla's `create_placeholder_tensor`, which lacks FP8."""
    from torch_xla.core.xla_builder import Op, mkshape

    name = "f8e4m3fn" if spec.dtype == FP8 else Op.from_torch_type(torch_dtype(spec.dtype))
    return _open_torch_xla()._xla_create_placeholder_tensor(mkshape(name, spec.shape).shape)


def _shape_of(tensor: torch.Tensor) -> ShapedArray:
    return ShapedArray(tuple(tensor.shape), np.dtype(dtype_name(tensor)))


def _lower(ctx: Any, *arguments: Any, function: TracedFunction) -> list[Any]:
    """Merges the traced module into JAX's, and calls it."""
    module = ir.Module.parse(hlo_to_stablehlo(function.hlo))
    main: Any = ir.SymbolTable(module.operation)["main"]
    signature, operations = main.type, list(main.entry_block)
    parent = ctx.module_context
    name = mlir.merge_mlir_modules(parent.module, "torch", module, dst_symtab=parent.symbol_table)
    for operation in operations:
        if isinstance(operation, stablehlo.CustomCallOp):
            target = operation.call_target_name.value
            if target.startswith(_TARGET_PREFIX):
                call = function.kernel_calls[int(target.removeprefix(_TARGET_PREFIX))]
                _replace_with_kernel(ctx, operation, call)
    operands = [
        arguments[source] if isinstance(source, int) else _constant(source, tensor_type)
        for source, tensor_type in zip(function.parameters, signature.inputs, strict=True)
    ]
    callee: dict[str, Any] = {"callee": ir.FlatSymbolRefAttr.get(name)}
    return list(ir.Operation.create("func.call", signature.results, operands, callee).results)


def _replace_with_kernel(ctx: Any, operation: Any, call: _KernelCall) -> None:
    lower = mlir.lower_fun(call.kernel, multiple_results=True)
    inner = ctx.replace(primitive=None, avals_in=call.inputs, avals_out=call.outputs)
    with ir.InsertionPoint(operation):
        results = lower(inner, *operation.operands)
        # A custom call of torch_xla's gives several results as one tuple.
        result = stablehlo.tuple(results) if len(results) > 1 else results[0]
    operation.result.replace_all_uses_with(result)
    operation.erase()


def _constant(value: Any, tensor_type: Any) -> Any:
    """JAX's own constants would narrow one of 64 bits."""
    shape, element = tensor_type.shape, tensor_type.element_type
    return stablehlo.constant(ir.DenseElementsAttr.get(value, type=element, shape=shape))


_traced_call = Primitive("traced_call")
_traced_call.multiple_results = True
_traced_call.def_abstract_eval(lambda *_, function: function.outputs)
mlir.register_lowering(_traced_call, _lower)


@cache
def _open_torch_xla() -> Any:
    """Starts torch_xla on its CPU device, and undoes what that does to the environment.

    Each of the two XLAs aborts at a flag of XLA_FLAGS that only the other knows.
    """
    before = dict(os.environ)
    os.environ.update(TRACING_ENVIRONMENT)
    try:
        import torch_xla

        torch.zeros(1, device=torch_xla.device()).cpu()
    except ImportError as error:
        if "libpython" not in str(error):
            raise
        raise StartError(
            f"torch_xla needs a Python that was built with --enable-shared ({error}). "
            "Use your system's Python, or one from pyenv or conda."
        ) from None
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
    return torch_xla._XLAC  # pyright: ignore[reportPrivateImportUsage]
