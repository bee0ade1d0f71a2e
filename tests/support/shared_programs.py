"""Lets the tests of one run share each program, whichever model or table of shapes it came from.

The compile cache's key covers a worker's whole config, so two tiny models would each compile the
same sampler. Here a graph is still traced and exported for each config, and XLA compiles it unless
the run has compiled that very module. A test with a cache of its own, or with none, shares nothing.

Half of a tiny model's compile is LLVM's optimizer, so that is off for them here. Real models
compile as they do for a user.
"""

import hashlib
import os

from podserve.worker.backend import device
from podserve.worker.backend.compilation.cache import CompileCacheConfig
from podserve.worker.backend.compilation.compiler import Compiler
from podserve.worker.backend.compilation.export import trace_exported
from podserve.worker.backend.compilation.key import program_key
from podserve.worker.backend.cpu.backend import CpuBackend
from podserve.worker.backend.registry import backend_for

_TINY_HIDDEN_SIZE = 128
_product_options = CpuBackend.compiler_options.fget


class SharingCompiler(Compiler):
    def __init__(self, config, *others):
        super().__init__(config, *others)
        is_one_cpu_host = config.device == "cpu" and config.hosts_per_stage == 1
        self._shares = is_one_cpu_host and config.compile_cache == CompileCacheConfig()
        self._exported = {}

    def program(self, build):
        graph = build()
        if not self._shares or self.is_saved(graph):
            return super().program(build)
        exported = self.export(build)
        key = self._module_key(graph, exported)
        if entry := self._cache.get(key):
            self._cache.put(program_key(self._digest, graph), entry)
            return super().program(build)
        self._exported[build] = exported
        program = super().program(build)
        if entry := self._read(graph):
            self._cache.put(key, entry)
        return program

    def export(self, build):
        return self._exported.pop(build, None) or super().export(build)

    def _module_key(self, graph, exported):
        """Of all that XLA is given."""
        lowered = trace_exported(graph, exported, self._mesh).lower()
        parts = (
            (lowered.as_text(), lowered.in_tree, lowered.out_tree),
            backend_for(self._config).compiler_options,
            (self._mesh.device_ids.tolist(), len(os.sched_getaffinity(0))),
            os.environ.get("XLA_FLAGS"),
        )
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def share_programs():
    """Applies to the workers of this process."""
    device.Compiler = SharingCompiler
    CpuBackend.compiler_options = property(_compiler_options)


def _compiler_options(backend):
    is_tiny = backend.config and backend.config.spec.decoder.hidden_size <= _TINY_HIDDEN_SIZE
    return _product_options(backend) | ({"xla_backend_optimization_level": 0} if is_tiny else {})
