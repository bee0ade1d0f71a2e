"""Builds the CPU's kernels. All else about the package is in pyproject.toml.

The compiler is the Clang of the `ziglang` package, so an install needs none on the machine.
"""

import sys
from importlib.resources import files
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("worker/backend/cpu/csrc")
# worker/backend/cpu/native.py chooses among these.
PROCESSORS = {"avx512": "x86_64_v4+avx512vnni", "avx2": "x86_64_v3", "sse2": "x86_64"}
FLAGS = [
    *("-target", "x86_64-linux-gnu.2.28", "-shared", "-fPIC", "-fvisibility=hidden", "-s"),
    *("-std=c++20", "-fno-exceptions", "-fno-rtti", "-O3", "-ffp-contract=fast", "-Wall"),
]


class BuildKernels(build_ext):
    def build_extension(self, ext: Extension) -> None:
        output = Path(self.get_ext_fullpath(ext.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        compiler = [sys.executable, "-m", "ziglang", "cc", f"-I{files('jaxlib') / 'include'}"]
        self.spawn([*compiler, *FLAGS, *ext.extra_compile_args, *ext.sources, "-o", str(output)])


setup(
    cmdclass={"build_ext": BuildKernels},
    options={"build_ext": {"parallel": len(PROCESSORS)}},
    ext_modules=[
        Extension(
            f"podserve.worker.backend.cpu._kernels_{name}",
            sources=sorted(map(str, SOURCES.glob("*.cc"))),
            depends=sorted(map(str, SOURCES.glob("*.h"))),
            extra_compile_args=[f"-mcpu={processor}"],
        )
        for name, processor in PROCESSORS.items()
    ],
)
