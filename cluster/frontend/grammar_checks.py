"""Has grammars compiled in child processes before any worker sees them.

A thread would not do: a deeply nested grammar overflows llguidance's stack, which ends the
process, and a slow compile cannot be interrupted.
"""

import asyncio
import signal
import subprocess
import sys
import weakref
from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import orjson

from . import grammar_checker
from .errors import ApiError

MAX_CPU_SECONDS = 5
_PROCESSES = 8
_CACHED_VERDICTS = 64

_Process = subprocess.Popen[bytes]
# The grammar for the worker, or else what is wrong with it.
_Verdict = tuple[str, str]


class GrammarChecks:
    """Children start as they are needed, and end with this object or its process."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_PROCESSES, thread_name_prefix="grammar-check")
        self._verdicts: OrderedDict[bytes, Future[_Verdict]] = OrderedDict()
        self._idle: list[_Process] = []
        weakref.finalize(self, _end_all, self._idle)

    async def check(self, draft: bytes, param: str) -> str:
        """The grammar for a worker. `draft` is llguidance's JSON form, but may hold GBNF."""
        verdict = self._verdicts.pop(draft, None) or self._threads.submit(self._ask, draft)
        self._verdicts[draft] = verdict
        if len(self._verdicts) > _CACHED_VERDICTS:
            self._verdicts.popitem(last=False)
        try:
            # Other requests may be waiting for the same verdict.
            grammar, fault = await asyncio.shield(asyncio.wrap_future(verdict))
        except OSError as error:
            self._verdicts.pop(draft, None)
            raise ApiError(f"{param} could not be checked: {error}.", param, status=503) from None
        if fault:
            raise ApiError(f"{param} cannot be enforced: {fault}", param)
        return grammar

    def _ask(self, draft: bytes) -> _Verdict:
        child = self._take_child()
        assert child.stdin and child.stdout
        with suppress(BrokenPipeError):
            child.stdin.write(draft + b"\n")
            child.stdin.flush()
        if (answer := child.stdout.readline()).endswith(b"\n"):
            self._idle.append(child)
            return tuple(orjson.loads(answer))
        match -_end(child):
            case signal.SIGPROF:
                return "", f"it takes more than {MAX_CPU_SECONDS} s to compile."
            case signal.SIGSEGV | signal.SIGBUS | signal.SIGABRT:
                return "", "its rules or references nest too deeply, or it expands too far."
            case _:
                raise OSError(f"the process that compiles it ended with code {child.returncode}")

    def _take_child(self) -> _Process:
        with suppress(IndexError):
            while (child := self._idle.pop()).poll() is not None:
                _end(child)
            return child
        return subprocess.Popen(
            # -P keeps this folder's modules from shadowing those of the standard library.
            [sys.executable, "-P", grammar_checker.__file__, str(MAX_CPU_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )


def _end(child: _Process) -> int:
    child.communicate()
    return child.returncode


def _end_all(children: list[_Process]) -> None:
    for child in children:
        child.kill()
        _end(child)
