"""The device, through torch_xla. Models and the sampler are plain PyTorch and never see it."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from .config import WorkerConfig
from .errors import StartError
from .tensors import Graph, TensorSpec

Replay = Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]


class Device:
    """Holds tensors, and turns a graph into a program that is traced once and then replayed."""

    def __init__(self, config: WorkerConfig) -> None:
        _choose_platform(config)
        self._xla = _import_torch_xla()._XLAC
        self._name = str(_import_torch_xla().device())
        self._xla._xla_set_enable_alias_with_buffer_donor_config(True)

    def upload(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        """Copies of host tensors, which may be overwritten as soon as this returns."""
        return self._xla._xla_tensors_from_aten(tensors, [self._name] * len(tensors))

    def place(
        self, spec: TensorSpec, read: Callable[[tuple[slice, ...]], torch.Tensor]
    ) -> torch.Tensor:
        """A resident tensor, whose parts `read` gives by their index."""
        return self.upload(read(tuple(slice(0, size) for size in spec.shape)))[0]

    def zeros(self, spec: TensorSpec) -> torch.Tensor:
        def read(index: tuple[slice, ...]) -> torch.Tensor:
            return torch.zeros([part.stop - part.start for part in index], dtype=spec.dtype)

        return self.place(spec, read)

    def download(self, tensor: torch.Tensor) -> torch.Tensor:
        """Waits for a result. Any thread may call this. Slice the copy: slicing here compiles."""
        return tensor.cpu()

    def compile(self, graph: Graph, arguments: Sequence[torch.Tensor]) -> Replay:
        """A program for all arguments like these, in the order of `Graph.apply`. Runs nothing."""
        xla = self._xla
        donated = arguments[len(graph.reads) : len(graph.reads) + len(graph.updates)]
        with torch.no_grad():
            outputs = graph.apply(*arguments)
        # The program's parameters are the arguments that it uses, in an order of its own, and
        # the constants that tracing moved to the device.
        positions = {xla._xla_get_tensor_id(tensor): i for i, tensor in enumerate(arguments)}
        constants: list[torch.Tensor] = []
        order: list[int] = []
        for tensor_id, value in zip(*xla._get_tensors_xla_device_data_node(outputs), strict=True):
            if tensor_id not in positions:
                positions[tensor_id] = len(arguments) + len(constants)
                constants.append(value)
            order.append(positions[tensor_id])

        for tensor in donated:
            xla._set_buffer_donation(tensor, True)
        key = xla._get_graph_hash(outputs)
        xla._xla_warm_up_cache(outputs, [])
        # The mark would also apply to the next graph, which may only read the tensor.
        for tensor in donated:
            xla._set_buffer_donation(tensor, False)

        def replay(arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            values = [*arguments, *constants]
            return xla._run_cached_graph(key, [values[position] for position in order])

        return replay

    def compilations(self) -> int:
        """XLA's own count of the programs that this process has compiled."""
        return self._xla._xla_counter_value("UncachedCompile") or 0


def call_jax(function: Callable[..., Any], *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Puts a JAX function into the graph being traced, for the loops that PyTorch cannot state."""
    specs = tuple((tuple(tensor.shape), tensor.dtype) for tensor in tensors)
    return _lower_jax(function, specs)(list(tensors))


@cache
def _lower_jax(
    function: Callable[..., Any], specs: tuple[tuple[tuple[int, ...], torch.dtype], ...]
) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
    import jax
    from torch_xla.core import xla_builder

    shapes = [
        jax.ShapeDtypeStruct(shape, jax.numpy.dtype(str(dtype).removeprefix("torch.")))
        for shape, dtype in specs
    ]
    hlo: Any = jax.jit(function, keep_unused=True).lower(*shapes).compiler_ir("hlo")
    module = hlo.as_serialized_hlo_module_proto()
    computation = xla_builder.computation_from_module_proto(function.__name__, module)
    return xla_builder.xla_computation_as_func(computation, function.__name__)


def _choose_platform(config: WorkerConfig) -> None:
    # JAX only lowers functions, and must never open the chips that torch_xla holds.
    os.environ["JAX_PLATFORMS"] = "cpu"
    os.environ["PJRT_DEVICE"] = config.device.upper()
    if config.device == "cpu":
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"


def _import_torch_xla() -> Any:
    try:
        import torch_xla
    except ImportError as error:
        if "libpython" not in str(error):
            raise
        raise StartError(
            f"torch_xla needs a Python that was built with --enable-shared ({error}). "
            "Use your system's Python, or one from pyenv or conda."
        ) from None
    return torch_xla
