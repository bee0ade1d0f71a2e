"""Reads the text of a program that the TPU compiler has scheduled."""

import math
import re
from dataclasses import dataclass

_COMPUTATION = re.compile(r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", re.MULTILINE | re.DOTALL)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)", re.MULTILINE)
# An array's bits, dimensions and layout. S(n) in a layout names a memory within the chip.
_ARRAY = re.compile(r"[a-z]+(\d*)\w*\[([\d,]*)\](\{[^}]*\})?")
# These name data that is already there.
_VIEWS = {"parameter", "constant", "bitcast", "tuple", "get-tuple-element"}


@dataclass(frozen=True)
class Array:
    bytes: int
    in_hbm: bool


@dataclass(frozen=True)
class Instruction:
    name: str
    operation: str
    operands: tuple[Array, ...]
    results: tuple[Array, ...]
    # The operations of the computations that it calls, and of theirs.
    inside: frozenset[str]
    is_kernel: bool

    def does(self, operation: str) -> bool:
        """Itself, as the start of an asynchronous pair, or within a fusion."""
        return not {operation, f"{operation}-start"}.isdisjoint({self.operation, *self.inside})


def instructions(hlo: str) -> list[Instruction]:
    """The steps of the entry computation, which is printed after all that it calls."""
    operations: dict[str, set[str]] = {}
    found: dict[str, Instruction] = {}
    for computation, body in _COMPUTATION.findall(hlo):
        found = {}
        for name, result, operation, operands, rest in _INSTRUCTION.findall(body):
            sources = (found[each] for each in re.findall(r"%([\w.-]+)", operands))
            called = re.findall(r"(?:calls|body|to_apply)=%([\w.-]+)", rest)
            found[name] = Instruction(
                name,
                operation,
                tuple(array for source in sources for array in source.results),
                tuple(_array(*parts) for parts in _ARRAY.findall(result)),
                frozenset[str]().union(*(operations[each] for each in called)),
                '"tpu_custom_call"' in rest,
            )
        operations[computation] = {op for i in found.values() for op in (i.operation, *i.inside)}
    return [each for each in found.values() if each.operation not in _VIEWS]


def hbm_traffic(steps: list[Instruction]) -> int:
    """The bytes that are read from or written to HBM outside the kernels.

    The compiler's own count also has the chip's vector memory in it. It counts a weight that is
    fetched there ahead of its use when read, when stored, and again when used.
    """
    return sum(_traffic(step) for step in steps if not step.is_kernel)


def _traffic(step: Instruction) -> int:
    if step.operation.endswith("-done"):
        return 0
    if step.operation == "slice-start":
        source, part, _ = step.results
        return part.bytes * (source.in_hbm + part.in_hbm)
    if step.operation.endswith("-start"):
        return _in_hbm(step.results)
    if step.does("scatter"):
        # It works in place, and writes no more than it is given.
        _, *given = sorted(step.operands, key=lambda array: -array.bytes)
        return _in_hbm(tuple(given)) + sum(array.bytes for array in given)
    return _in_hbm(step.operands + step.results)


def _in_hbm(arrays: tuple[Array, ...]) -> int:
    return sum(array.bytes for array in arrays if array.in_hbm)


def _array(bits: str, dimensions: str, layout: str) -> Array:
    count = math.prod(map(int, re.findall(r"\d+", dimensions)))
    return Array(count * int(bits or 8) // 8, "S(" not in layout)
