"""The ways in which a setting's value may be written, on a command line or in YAML."""

import json
import os
import re
from datetime import date
from decimal import Decimal
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    JsonValue,
    SecretStr,
    TypeAdapter,
)

_MULTIPLIERS = {"k": 1000, "K": 1 << 10, "m": 1000**2, "M": 1 << 20}
_DTYPES = {"float": "float32", "fp32": "float32", "bf16": "bfloat16"}
# The lowest and highest value of each, in a request and as a default alike.
SAMPLING_RANGES = {
    "temperature": (0, 100),
    "top_k": (-1, (1 << 31) - 1),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "max_new_tokens": (1, 1 << 31),
    "min_new_tokens": (0, 1 << 31),
}
SAMPLING_DEFAULTS = (*SAMPLING_RANGES, "suppress_tokens")


def sampling_range(name: str) -> Any:
    """The bounds of a sampling parameter, as the annotation of a pydantic field."""
    low, high = SAMPLING_RANGES[name]
    return Field(ge=low, le=high)


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it must be a number")
    return value


def _token_count(value: Any) -> Any:
    match = isinstance(value, str) and re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value.strip())
    return int(Decimal(match[1]) * _MULTIPLIERS[match[2]]) if match else _number(value)


def _text(value: Any) -> Any:
    """Ray Serve reads its own YAML, in which a name of digits becomes a number."""
    if isinstance(value, bool | float | date):
        raise ValueError("it must be text. In YAML, put it in quotes")
    if isinstance(value, str) and not value.strip():
        raise ValueError("it must not be empty")
    return str(value) if type(value) is int else value


def _json(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it must be a JSON object ({error})") from None


Whole = Annotated[int, BeforeValidator(_number)]
Number = Annotated[float, BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Tokens = Annotated[int, Field(ge=1), BeforeValidator(_token_count)]
Seconds = Annotated[float, Field(gt=0), BeforeValidator(_number)]
Text = Annotated[str, BeforeValidator(_text)]
Json = Annotated[dict[str, JsonValue], BeforeValidator(_json)]


def spelled(**spellings: str) -> BeforeValidator:
    """Accepts other names for a choice."""
    return BeforeValidator(lambda value: spellings.get(str(value), value))


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


many = BeforeValidator(_as_list)


@BeforeValidator
def json_list(value: Any) -> Any:
    """Several values, or vLLM's form of them: one JSON list."""
    values = _as_list(value)
    if len(values) == 1 and isinstance(values[0], str) and values[0].lstrip().startswith("["):
        return json.loads(values[0])
    return values


@BeforeValidator
def api_keys(value: Any) -> Any:
    keys = [
        key.get_secret_value() if isinstance(key, SecretStr) else key for key in _as_list(value)
    ]
    if not all(isinstance(key, str) and re.fullmatch(r"[!-~]+", key) for key in keys):
        raise ValueError("a key must be ASCII text without spaces, and in YAML needs quotes")
    return keys


@BeforeValidator
def automatic(value: Any) -> Any:
    return None if value in ("auto", "-1", -1) else value


@BeforeValidator
def count_or_auto(value: Any) -> Any:
    if value != "auto" and not re.fullmatch(r"[1-9][0-9]{0,3}", str(value)):
        raise ValueError("it must be auto, or a whole number from 1 to 9999")
    return value


@BeforeValidator
def dtype(value: Any) -> Any:
    if value in ("half", "float16", "fp16"):
        raise ValueError("TPUs do not compute in float16. Use bfloat16")
    return _DTYPES.get(str(value), value)


@BeforeValidator
def kv_dtype(value: Any) -> Any:
    return "fp8" if value == "fp8_e4m3" else _DTYPES.get(str(value), value)


@BeforeValidator
def quantization(value: Any) -> Any:
    if value in (None, "none", "None"):
        return None
    if value not in ("int8", "tpu_int8", "fp8", "w8a8", "mxfp4"):
        raise ValueError("w8a8, int8 and fp8 are implemented. A checkpoint's own needs no flag")
    return value.removeprefix("tpu_")


@AfterValidator
def chunked_prefill(value: bool) -> bool:
    if not value:
        raise ValueError(
            "prompts are always chunked, which changes no answer. For fewer chunks, raise "
            "--max-num-batched-tokens"
        )
    return value


@AfterValidator
def collector_url(value: str) -> str:
    url = urlsplit(value := value.strip())
    if "@" in value or url.query:
        raise ValueError("it must hold no credentials. Put them in OTEL_EXPORTER_OTLP_HEADERS")
    if url.scheme not in ("grpc", "http", "https") or not url.hostname or url.port == 0:
        raise ValueError("it must be a grpc://, http:// or https:// URL, such as grpc://host:4317")
    return value


@BeforeValidator
def location_or_off(value: Any) -> Any:
    """False is off and None the default. YAML's words for a switch never name a folder."""
    if str(value).lower() in ("false", "no", "off"):
        return False
    if value is None or str(value).lower() in ("true", "yes", "on"):
        return None
    value = _text(os.fspath(value) if isinstance(value, os.PathLike) else value)
    if not isinstance(value, str) or "\0" in value:
        raise ValueError("it must be a folder or a URL")
    return value


@BeforeValidator
def byte_size(value: Any) -> Any:
    """A bare 20 is more likely meant as gigabytes, and as bytes would turn the cache off."""
    if re.fullmatch(r"\d{1,18}(\.\d+)? ?([kmgt]i?b)?", str(value), re.IGNORECASE):
        size = int(TypeAdapter(ByteSize).validate_python(value))
        if size >= 1_000_000:
            return size
    raise ValueError("it must be a size of 1MB or more, such as 500MB or 20GiB")


@BeforeValidator
def max_logprobs(value: Any) -> Any:
    if value in (-1, "-1"):
        raise ValueError("the number is compiled into a graph, so name one up to 1024")
    return value


@BeforeValidator
def sampling_defaults(value: Any) -> Any:
    value = _json(value)
    for name, number in value.items() if isinstance(value, dict) else ():
        if name not in SAMPLING_DEFAULTS:
            raise ValueError(f"it may set {', '.join(SAMPLING_DEFAULTS)}, and not {name}")
        check_sampling_default(name, number)
    return value


def check_sampling_default(name: str, number: Any) -> None:
    """Raises ValueError if `number` is no value for the sampling default `name`."""
    if number is None:
        return
    if name == "suppress_tokens":
        if not isinstance(number, list) or not all(type(token) is int for token in number):
            raise ValueError(f"{name} must be a list of token ids")
    else:
        low, high = SAMPLING_RANGES[name]
        kinds = (int,) if name in ("top_k", "max_new_tokens", "min_new_tokens") else (int, float)
        if type(number) not in kinds or not low <= number <= high:
            kind = "number" if float in kinds else "whole number"
            raise ValueError(f"{name} must be a {kind} from {low} to {high}")


@BeforeValidator
def media_limits(value: Any) -> Any:
    """Reads {"image": 2}, {"image": {"count": 2}} and vLLM's older image=2,video=0."""
    if isinstance(value, str) and re.fullmatch(r"\w+=\d+(, ?\w+=\d+)*", value):
        value = {kind: int(count) for kind, count in re.findall(r"(\w+)=(\d+)", value)}
    value = _json(value)
    if not isinstance(value, dict):
        return value
    limits = {}
    for kind, limit in value.items():
        is_nested = isinstance(limit, dict) and set(limit) == {"count"}
        count = str(limit["count"] if is_nested else limit)
        if not re.fullmatch(r"[0-9]{1,9}", count):
            raise ValueError(f"the limit for {kind} must be a count, 0 or more")
        if kind == "image":
            limits[kind] = int(count)
        elif int(count):
            raise ValueError(f"podserve takes images only, so the limit for {kind} must be 0")
    return limits
