"""The contents of a config.json, and the errors that refuse its values."""

import math
from collections.abc import Mapping
from typing import Any

from ...protos.errors import StartError

# With its family's defaults filled in.
HfConfig = Mapping[str, Any]


def unsupported(what: str, advice: str = "") -> StartError:
    return StartError(f"podserve does not implement {what}. {advice}".strip())


def invalid(cause: str) -> StartError:
    return StartError(f"config.json is not valid: {cause}.")


def check_finite(config: HfConfig) -> None:
    """Python reads NaN and Infinity in JSON, and either would spoil every logit."""
    for key, value in config.items():
        if isinstance(value, Mapping):
            check_finite(value)
        elif isinstance(value, float) and not math.isfinite(value):
            raise invalid(f"{key:.80} is {value}")


def read_size(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise invalid(f"it makes {name} {value!r}")
    return value
