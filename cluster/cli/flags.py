"""Gives a command the engine flags, made from the settings model and spelled as vLLM allows."""

import functools
import inspect
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from ...protos.errors import StartError
from ..config.config_file import read_config_file
from ..config.parsing import NEGATABLE, parse_settings
from ..config.settings import Settings, flag_name
from ..config.vllm_flags import VLLM_FLAGS

_OTHER_SPELLINGS = {
    "replicas": ("--data-parallel-size", "-dp"),
    "tensor_parallel_size": ("-tp",),
    "pipeline_parallel_size": ("-pp",),
    "quantization": ("-q",),
}
_PLACEHOLDERS = {
    "compile_cache": "PATH|URL",
    "compile_cache_size": "SIZE",
    "lora_modules": "NAME=PATH...",
}


@dataclass(frozen=True)
class Flag:
    """One setting as the command line and the reference page show it."""

    field: str
    kind: Literal["switch", "negation", "value", "list", "object"]
    placeholder: str
    group: str
    description: str
    default: str

    @property
    def spellings(self) -> tuple[str, ...]:
        return (flag_name(self.field), *_OTHER_SPELLINGS.get(self.field, ()))


@dataclass
class Findings:
    """What a command line holds beside the values that Typer passes on."""

    vllm_flags: dict[str, Any] = field(default_factory=dict)
    spellings: set[str] = field(default_factory=set)
    refusals: list[str] = field(default_factory=list)

    def add_vllm_flag(self, name: str, value: Any) -> None:
        if (
            self.vllm_flags.setdefault(name, value) != value
            and VLLM_FLAGS[name.removeprefix("no_")].passing
        ):
            self.refusals.append(f"{flag_name(name)} takes one value, and has two. Keep one.")


def _describe(name: str) -> Flag:
    info = Settings.model_fields[name]
    extra: Any = info.json_schema_extra
    kinds = {bool: "switch", list: "list", dict: "object"}
    kind: Any = kinds.get(get_origin(info.annotation) or info.annotation, "value")
    placeholder = {"switch": "", "list": "TEXT...", "object": "JSON"}.get(kind)
    placeholder = _PLACEHOLDERS.get(name, placeholder)
    if placeholder is None:
        placeholder = "|".join(_forms(info.annotation))
    default = info.default
    if kind == "switch":
        default = "on" if default else "off"
    elif isinstance(default, float):
        default = f"{default:g}"
    shown = extra["default"] or ("" if default in (None, [], {}) else str(default))
    return Flag(name, kind, placeholder, extra["group"], info.description or "", shown)


def _forms(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if get_origin(annotation) is Annotated:
        return _forms(get_args(annotation)[0])
    if parts := get_args(annotation):
        return [form for part in parts for form in _forms(part)]
    return {int: ["N"], float: ["X"], str: ["TEXT"]}.get(annotation, [])


def _flags() -> Iterator[Flag]:
    for flag in map(_describe, Settings.model_fields):
        yield flag
        if flag.field in NEGATABLE:
            yield Flag(f"no_{flag.field}", "negation", "", flag.group, NEGATABLE[flag.field], "")


FLAGS = {flag.field: flag for flag in _flags()}


def engine_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's `settings` parameter with MODEL, --config and every engine flag."""
    signature = inspect.signature(command, eval_str=True)
    own = [
        parameter.replace(kind=parameter.KEYWORD_ONLY)
        for parameter in signature.parameters.values()
        if parameter.name != "settings"
    ]

    @functools.wraps(command)
    def run(
        context: typer.Context, model_argument: str | None, config: str | None, **arguments: Any
    ) -> None:
        given = {name: value for name in FLAGS if (value := arguments.pop(name)) is not None}
        settings = _read_settings(given, model_argument, config, context.obj)
        command(settings=settings, **arguments)

    model = typer.Argument(metavar="MODEL", help=FLAGS["model"].description, show_default=False)
    config = typer.Option(
        "--config", metavar="FILE", help="A YAML file of engine flags. The command line wins."
    )
    parameters = [
        inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context),
        _parameter("model_argument", str, model),
        *own,
        _parameter("config", str, config),
        *map(_option, FLAGS.values()),
    ]
    run.__signature__ = inspect.Signature(parameters)  # pyright: ignore[reportAttributeAccessIssue]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _read_settings(
    given: dict[str, Any], model: str | None, config: str | None, findings: Findings
) -> Settings:
    refusals = findings.refusals
    if model is not None and given.setdefault("model", model) != model:
        refusals.append(f"There are two models, {model} and {given['model']}.")
    # Beside --enable-expert-parallel, vLLM's name asks for something else.
    if findings.spellings.intersection(_OTHER_SPELLINGS["replicas"]):
        given["data_parallel_size"] = given.pop("replicas")
    from_file = {}
    try:
        from_file = {} if config is None else read_config_file(config)
    except StartError as error:
        refusals.append(str(error))
    if "model" not in given and not {"model", "--model"}.intersection(from_file):
        refusals += _models_in_lists(given)
    return parse_settings(from_file, given | findings.vllm_flags, refusals=refusals)


def _models_in_lists(given: dict[str, Any]) -> Iterator[str]:
    """A flag that takes several values also takes a MODEL after them, and the default would run."""
    for name, values in given.items():
        is_several = isinstance(values, list) and len(values) > 1 and name != "lora_modules"
        if is_several and ("/" in values[-1] or os.path.isdir(values[-1])):
            yield (
                f"The last value of {flag_name(name)} looks like a model. Put MODEL before the "
                "flags, or name it with --model."
            )


def _option(flag: Flag) -> inspect.Parameter:
    """Values pass as text, so that the settings model alone validates them."""
    spellings = flag.spellings
    if flag.kind == "switch":
        spellings = (f"{flag_name(flag.field)}/{flag_name('no_' + flag.field)}",)
    option = typer.Option(
        *spellings,
        help=f"{flag.description}  [default: {flag.default}]" if flag.default else flag.description,
        metavar=flag.placeholder or None,
        show_default=False,
    )
    kinds = {"switch": bool, "negation": bool, "list": list[str]}
    return _parameter(flag.field, kinds.get(flag.kind, str), option)


def _parameter(name: str, kind: Any, info: Any) -> inspect.Parameter:
    annotation: Any = Annotated[kind | None, info]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )
