"""Exports a graph as StableHLO for a worker's devices. That needs no chip and no libtpu."""

import threading

import jax
from jax.export import DisabledSafetyCheck, Exported
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.stages import Traced

from ...config import WorkerConfig
from ..linear import using_matmul
from ..mesh import abstract_array, abstract_mesh, sharding_of
from ..registry import backend_for
from ..tensors import Graph, TensorSpec
from .tracing import trace

_tracing = threading.Lock()


def export_graph(config: WorkerConfig, graph: Graph) -> Exported:
    """With the target's kernels, each tensor's sharding, and the updated tensors donated."""
    backend, mesh = backend_for(config), abstract_mesh(config)
    with _tracing, jax.sharding.use_abstract_mesh(mesh):
        with using_matmul(backend.matmul):
            function = trace(graph.apply, graph.arguments, backend.matmul_precision)
        outputs = [
            TensorSpec(output.shape, output.dtype.name, graph.output_axes)
            for output in function.outputs[len(graph.updates) :]
        ]
        shardings = [sharding_of(spec, mesh) for spec in (*graph.updates.values(), *outputs)]

        def program(*arguments: jax.Array) -> list[jax.Array]:
            results = function(*arguments)
            updated = len(graph.updates)
            return [*results[:updated], *(_with_any_sharding(x, mesh) for x in results[updated:])]

        program.__name__ = f"{graph.name}_{graph.size}"
        jitted = jax.jit(
            program, out_shardings=shardings, donate_argnums=graph.donated, keep_unused=True
        )
        arguments = [abstract_array(spec, mesh) for spec in graph.arguments]
        allowed = list(map(DisabledSafetyCheck.custom_call, backend.custom_calls))
        export = jax.export.export(jitted, platforms=[config.device], disabled_checks=allowed)
        return export(*arguments)


def _with_any_sharding(output: jax.Array, mesh: AbstractMesh) -> jax.Array:
    """Otherwise the last operation takes the output's sharding, and a product gathers a weight."""
    if mesh.size == 1:
        return output
    unconstrained = PartitionSpec(*[PartitionSpec.UNCONSTRAINED] * output.ndim)
    return jax.lax.with_sharding_constraint(output, NamedSharding(mesh, unconstrained))


def trace_exported(graph: Graph, exported: Exported, mesh: Mesh | AbstractMesh) -> Traced:
    """The call of an exported graph on a mesh, ready to be lowered and compiled."""
    function = jax.jit(
        exported.call,
        out_shardings=list(exported.out_shardings_jax(mesh)),
        donate_argnums=graph.donated,
        keep_unused=True,
    )
    return function.trace(*(abstract_array(spec, mesh) for spec in graph.arguments))
