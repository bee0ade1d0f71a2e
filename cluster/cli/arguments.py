"""Two passes over a command's arguments before Typer parses them.

The first rewrites the forms that vLLM allows and Typer does not, and takes out the flags that Typer
does not know. The second refuses a flag that is given two values, of which Typer would keep the
last. What they refuse waits for the settings' own refusals, so that all come in one message.
"""

import json
import re
from collections import deque
from collections.abc import Sequence
from typing import Any

from typer.core import TyperCommand, TyperOption

from ...protos.errors import StartError
from ..config.parsing import unknown_flag
from ..config.settings import flag_name
from ..config.vllm_flags import VLLM_FLAGS
from .flags import FLAGS, Findings

_NEGATED = {
    "enable_log_requests": "no_disable_log_requests",
    "no_enable_log_requests": "disable_log_requests",
}
_BOOLEANS = ("true", "false")
_FLAG = re.compile(r"-+[A-Za-z]")
_LONG_FLAG = re.compile(r"--(?P<name>[^.=]+)(?:\.(?P<key>[^=]*))?(?:=(?P<value>.*))?", re.DOTALL)


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, prepare_arguments(ctx, args))


def prepare_arguments(ctx: Any, words: Sequence[str]) -> list[str]:
    """`ctx` is Typer's context of the command, and gets the `Findings`. Raises StartError."""
    options = [each for each in ctx.command.get_params(ctx) if isinstance(each, TyperOption)]
    known = {spelling: option for option in options for spelling in _spellings(option)}
    findings = ctx.obj = Findings()
    has_engine_flags = "--tensor-parallel-size" in known
    words = _rewrite(words, known, findings) if has_engine_flags else list(map(_with_dashes, words))
    _refuse_repeats(ctx, options, words, findings)
    if findings.refusals and not has_engine_flags:
        raise StartError(" ".join(findings.refusals))
    return words


def _with_dashes(word: str) -> str:
    match = _FLAG.match(word) and _LONG_FLAG.fullmatch(word)
    return flag_name(match["name"]) + word[match.end("name") :] if match else word


def _rewrite(words: Sequence[str], known: dict[str, TyperOption], findings: Findings) -> list[str]:
    """Handles underscores, `--list a b`, `--switch=false` and `--object.key value`."""
    rest, result = deque(words), []
    objects: dict[str, dict[str, Any]] = {}
    while rest:
        word = rest.popleft()
        if not (_FLAG.match(word) and (match := _LONG_FLAG.fullmatch(word))):
            is_value = bool(result) and result[-1] in known and not known[result[-1]].is_flag
            if _FLAG.match(word) and not is_value and not word.startswith(tuple(known)):
                findings.refusals.append(f"podserve has no flag {word.partition('=')[0]:.80}.")
                _take_values(rest)
            else:
                result.append(word)
            continue
        name, key, value = match["name"].replace("-", "_"), match["key"], match["value"]
        name = _NEGATED.get(name, name)
        kind = _kind(name)
        if kind is None and flag_name(name) not in known:
            others = [each[2:].replace("-", "_") for each in known]
            findings.refusals.append(unknown_flag(name, others))
            _take_values(rest)
        elif kind == "object" and key is not None and (value is not None or _has_value(rest)):
            text = rest.popleft() if value is None else value
            if not _set_key(objects.setdefault(name, {}), key, text):
                twice = f"{flag_name(name)}.{key} is set twice, to two values. Keep one."
                findings.refusals.append(twice)
        elif kind == "switch":
            if value is None:
                value = rest.popleft() if rest and rest[0].lower() in _BOOLEANS else "true"
            if value.lower() not in _BOOLEANS:
                findings.refusals.append(f"{flag_name(name)} {value!r}: it must be true or false.")
            elif flag_name(name) in known:
                result.append(flag_name(name if value.lower() == "true" else f"no_{name}"))
            else:
                findings.add_vllm_flag(name, value.lower() == "true")
        elif name in VLLM_FLAGS:
            _take_vllm_flag(name, value, rest, findings)
        elif kind == "list" and value is None and _has_value(rest):
            result += [f"{flag_name(name)}={each}" for each in _take_values(rest)]
        else:
            result.append(flag_name(name) + word[match.end("name") :])
    for name, value in objects.items():
        if name in VLLM_FLAGS:
            findings.add_vllm_flag(name, value)
        else:
            result.append(f"{flag_name(name)}={json.dumps(value)}")
    return result


def _kind(name: str) -> str | None:
    if flag := FLAGS.get(name) or VLLM_FLAGS.get(name):
        return flag.kind
    negated = VLLM_FLAGS.get(name.removeprefix("no_"))
    return "switch" if negated and negated.kind == "switch" else None


def _take_vllm_flag(name: str, value: str | None, rest: deque[str], findings: Findings) -> None:
    flag = VLLM_FLAGS[name]
    if value is not None:
        findings.add_vllm_flag(name, value)
    elif flag.passing == () or (flag.kind == "list" and _has_value(rest)):
        findings.add_vllm_flag(name, _take_values(rest))
    elif _has_value(rest):
        findings.add_vllm_flag(name, rest.popleft())
    else:
        findings.refusals.append(f"{flag_name(name)} needs a value.")


def _take_values(rest: deque[str]) -> list[str]:
    values = []
    while _has_value(rest):
        values.append(rest.popleft())
    return values


def _has_value(rest: deque[str]) -> bool:
    return bool(rest) and not _FLAG.match(rest[0])


def _set_key(target: Any, path: str, text: str) -> bool:
    """Returns False if another value is there already."""
    if not isinstance(target, dict):
        return False
    key, dot, rest = path.partition(".")
    if dot:
        return _set_key(target.setdefault(key, {}), rest, text)
    try:
        value = json.loads(text)
    except ValueError:
        value = text
    return json.dumps(target.setdefault(key, value)) == json.dumps(value)


def _refuse_repeats(
    ctx: Any, options: Sequence[TyperOption], words: Sequence[str], findings: Findings
) -> None:
    # Typer's own parser, told to collect every value of every spelling.
    parser = ctx.command.make_parser(ctx)
    for option in options:
        action = "append_const" if option.is_flag else "append"
        for spelling in _spellings(option):
            parser.add_option(option, [spelling], spelling, action, const=spelling in option.opts)
    parsed: dict[str, Any] = parser.parse_args(list(words))[0]
    for option in options:
        given = [(each, value) for each in _spellings(option) for value in parsed.get(each, ())]
        different = [each for each in given if each[1] != given[0][1]]
        if different and not option.multiple:
            findings.refusals.append(_repeat_refusal(option, given[0], different[0]))
        findings.spellings.update(spelling for spelling, _ in given)


def _repeat_refusal(option: TyperOption, *given: tuple[str, Any]) -> str:
    name = option.opts[0]
    # A URL with an @ may hold a password.
    hide = option.is_flag or name == "--api-key" or any("@" in value for _, value in given)
    both = " and ".join(flag if hide else f"{flag} {value!r:.80}" for flag, value in given)
    return f"{name} takes one value, and has two: {both}. Keep one."


def _spellings(option: TyperOption) -> list[str]:
    return [*option.opts, *option.secondary_opts]
