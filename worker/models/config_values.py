"""The contents of a config.json, and the errors that refuse its values."""

from collections.abc import Mapping
from typing import Any

from ...protos.errors import StartError

# With its family's defaults filled in.
HfConfig = Mapping[str, Any]


def unsupported(what: str, advice: str = "") -> StartError:
    return StartError(f"podserve does not implement {what}. {advice}".strip())


def invalid(cause: str) -> StartError:
    return StartError(f"config.json is not valid: {cause}.")


def read_size(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise invalid(f"it makes {name} {value!r}")
    return value
