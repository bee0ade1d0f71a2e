"""The child process of `GrammarChecks`: a draft a line comes in, and a verdict a line goes out."""

import resource
import signal
import sys
import threading

import orjson
from llguidance import LLMatcher
from llguidance.gbnf_to_lark import any_to_lark

_MAX_DATA_BYTES = 1 << 30
# A fraction of the stack of a worker's thread, so that what passes here cannot overflow there.
_STACK_BYTES = 1 << 20


def _judge(draft: bytes) -> tuple[str, str]:
    """The grammar for the worker, or else what is wrong with it."""
    whole = orjson.loads(draft)
    for part in whole["grammars"]:
        if "lark_grammar" in part:
            try:
                part["lark_grammar"] = any_to_lark(part["lark_grammar"])
            except Exception as error:
                return "", f"it has no `start:` rule as in Lark, and is not valid GBNF: {error}"
    grammar = orjson.dumps(whole).decode()
    if fault := LLMatcher.validate_grammar(grammar):
        return "", fault
    return grammar, ""


def _serve(max_cpu_seconds: float) -> None:
    for draft in sys.stdin.buffer:
        # Its signal ends the process. It counts CPU time, so a busy machine changes no verdict.
        signal.setitimer(signal.ITIMER_PROF, max_cpu_seconds)
        try:
            grammar, fault = _judge(draft)
        except BaseException as error:  # A panic in Rust is no Exception.
            grammar, fault = "", ascii(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        sys.stdout.buffer.write(orjson.dumps([grammar, fault[:1000]]) + b"\n")
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (_MAX_DATA_BYTES, _MAX_DATA_BYTES))
    # Ctrl-C reaches the whole process group, but this process ends when its parent does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.stack_size(_STACK_BYTES)
    server = threading.Thread(target=_serve, args=[float(sys.argv[1])])
    server.start()
    server.join()
