"""Makes the settings from names and values as users write them, or says all that is wrong."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, get_args, get_origin

from pydantic import SecretStr, ValidationError

from ...protos.errors import StartError
from ...protos.urls import without_secrets
from .settings import KEY_VARIABLES, SCALING_FIELDS, Settings, flag_name
from .vllm_flags import REASON_OF, VLLM_FLAGS

logger = logging.getLogger(__name__)

# vLLM's names for settings that have another name here.
ALIASES = {"data_parallel_size": "replicas"}
# Settings that take a value, and that --no-NAME turns off. Each with the help of that flag.
NEGATABLE = {"compile_cache": "Neither load nor save compiled programs."}


def parse_settings(*sources: Mapping[str, Any], refusals: Iterable[str] = ()) -> Settings:
    """Settings from names with dashes or underscores. Later sources win.

    Raises one StartError for all that is wrong, with the `refusals` that the caller found.
    Otherwise it logs one notice of the flags of vLLM that pass and change nothing.
    """
    refused, given, spellings = list(refusals), {}, {}
    for source in sources:
        given |= _by_field(source, spellings, refused)
    of_vllm = {name: given.pop(name) for name in list(given) if name in VLLM_FLAGS}
    refused += filter(None, map(_refuse_vllm_flag, of_vllm, of_vllm.values()))
    try:
        settings = Settings.model_validate(given)
    except ValidationError as error:
        # A field that has several forms fails once for each.
        invalid = {each["loc"][0]: each for each in reversed(error.errors())}
        refused += [_explain(each, given[name]) for name in given if (each := invalid.get(name))]
        settings = Settings.model_validate({name: given[name] for name in given.keys() - invalid})
    refused += _conflicts(settings, spellings)
    if refused := list(dict.fromkeys(refused)):
        heading = [f"There are {len(refused)} problems with the flags."] if refused[1:] else []
        raise StartError("\n  ".join(heading + refused))
    if of_vllm:
        logger.warning(
            "Note: These flags of vLLM change nothing in podserve: %s. docs/flags.md says why.",
            ", ".join(map(flag_name, of_vllm)),
        )
    return settings


def takes_text(key: str) -> bool:
    """Whether a setting, however it is spelled, is free text or a list of that."""
    field = Settings.model_fields.get(field_name(key))
    return field is not None and _is_text(field.annotation)


def field_name(key: Any) -> str:
    return str(key).strip().lstrip("-").replace("-", "_")


def unknown_flag(name: str, others: Iterable[str] = ()) -> str:
    """The refusal of a name that is no field or flag of vLLM's, nor among a command's `others`."""
    names = [*Settings.model_fields, *ALIASES, *VLLM_FLAGS, *others]
    near = get_close_matches(name, names, n=1, cutoff=0.75)
    advice = f"Did you mean {flag_name(near[0])}?" if near else "--help lists those that it has."
    return f"podserve has no flag {flag_name(name)[:80]}. {advice}"


def _is_text(annotation: Any) -> bool:
    parts = () if get_origin(annotation) is dict else get_args(annotation)
    return annotation in (str, SecretStr) or any(map(_is_text, parts))


def _by_field(
    source: Mapping[str, Any], spellings: dict[str, str], refused: list[str]
) -> dict[str, Any]:
    """Adds the name under which each field was given to `spellings`, and to `refused`."""
    found: dict[str, Any] = {}
    known = {*Settings.model_fields, *VLLM_FLAGS}
    for key, value in source.items():
        name = field_name(key)
        if name == "enable_log_requests" and isinstance(value, bool):
            name, value = "disable_log_requests", not value
        positive = name.removeprefix("no_")
        if positive != name and positive in known and isinstance(value, bool):
            if positive in NEGATABLE and not value:
                continue
            name, value = positive, not value
        field = ALIASES.get(name, name)
        if field not in known:
            refused.append(unknown_flag(name))
        elif value is None:
            continue
        elif found.setdefault(field, value) == value:
            spellings[field] = name
        elif field in NEGATABLE and False in (value, found[field]):
            both = f"{flag_name(field)} and {flag_name('no_' + field)}"
            refused.append(f"{both} contradict each other. Keep one.")
        else:
            refused.append(f"{flag_name(field)} is set twice, under two spellings. Keep one.")
    return found


def _refuse_vllm_flag(name: str, value: Any) -> str | None:
    flag = VLLM_FLAGS[name]
    if flag.kind == "switch" and str(value).lower() not in ("true", "false"):
        return f"{flag_name(name)}{_shown(value)}: it must be true or false."
    if flag.passes(value):
        return None
    # The value of a flag that never passes may be a token.
    shown = _shown(value) if flag.passing and flag.kind != "switch" else ""
    return f"podserve does not take {flag_name(name)}{shown}. {REASON_OF[name]}"


def _conflicts(settings: Settings, spellings: Mapping[str, str]) -> Iterator[str]:
    """`spellings` also has the fields whose values were refused, and which `settings` lacks."""
    seqs, tokens = settings.max_num_seqs, settings.max_num_batched_tokens
    if seqs and tokens and seqs > tokens:
        yield (
            f"--max-num-seqs {seqs} exceeds --max-num-batched-tokens {tokens}, and a step takes a "
            "token from each sequence. Lower the first or raise the second."
        )
    if settings.enable_auto_tool_choice and "tool_call_parser" not in spellings:
        yield (
            "--enable-auto-tool-choice needs --tool-call-parser: hermes for Qwen and Hermes "
            "models, qwen3_coder for Qwen3-Coder, llama3_json for Llama 3, gemma4 for Gemma 4, "
            "openai for gpt-oss."
        )
    calls, reasoning = settings.tool_call_parser, settings.reasoning_parser
    for pair in (("gemma4", "gemma4"), ("openai", "openai_gptoss")):
        if calls and reasoning and (calls == pair[0]) != (reasoning == pair[1]):
            yield (
                f"--tool-call-parser {calls} and --reasoning-parser {reasoning} are of different "
                f"formats: {pair[0]} goes with {pair[1]} alone."
            )
            break
    is_data_parallel = spellings.get("replicas") == "data_parallel_size" and settings.replicas != 1
    if is_data_parallel and settings.enable_expert_parallel:
        yield (
            f"--data-parallel-size {settings.replicas} with --enable-expert-parallel asks for one "
            "copy of the experts that all ranks share, which is not implemented. For whole copies "
            f"of the model, each with all its experts, use --replicas {settings.replicas}."
        )
    yield from _scaling_conflicts(settings, spellings)
    if settings.language_model_only and settings.limit_mm_per_prompt.get("image"):
        yield "--language-model-only refuses images, and --limit-mm-per-prompt allows some."
    if settings.lora_modules and not settings.enable_lora:
        yield "--lora-modules needs --enable-lora."
    if settings.enable_lora and (settings.max_cpu_loras or settings.max_loras) < settings.max_loras:
        yield (
            f"--max-cpu-loras {settings.max_cpu_loras} is less than --max-loras "
            f"{settings.max_loras}, and an adapter on the device is also in host memory."
        )


def _scaling_conflicts(settings: Settings, spellings: Mapping[str, str]) -> Iterator[str]:
    if not (given := " and ".join(flag_name(name) for name in SCALING_FIELDS if name in spellings)):
        return
    fewest, most = settings.replica_range
    if "replicas" in spellings:
        yield (
            f"{flag_name(spellings['replicas'])} sets the number of replicas, and autoscaling with "
            f"{given} varies it. Leave out one or the other."
        )
    elif "max_replicas" not in spellings:
        yield f"Autoscaling with {given} needs --max-replicas."
    elif fewest > most:
        yield f"--min-replicas {fewest} exceeds --max-replicas {most}."


def _explain(error: Any, value: Any) -> str:
    message = error["msg"].removeprefix("Value error, ").replace("Input should", "it must")
    field = error["loc"][0]
    return f"{flag_name(field)}{'' if field in KEY_VARIABLES else _shown(value)}: {message}."


def _shown(value: Any) -> str:
    return f" {without_secrets(repr(value)):.80}"
