"""The adapters that --lora-modules names."""

import json
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from .values import Text

_MAX_NAME_LENGTH = 256


def _lora_name(name: str) -> str:
    """A comma separates the names in a metric's label."""
    if len(name) > _MAX_NAME_LENGTH or not name.isprintable() or "," in name:
        raise ValueError(
            f"an adapter's name must be at most {_MAX_NAME_LENGTH} printable characters, "
            "with no comma"
        )
    return name


LoraName = Annotated[Text, AfterValidator(_lora_name)]


class LoraModule(BaseModel):
    # vLLM's base_model_name is left out: it only labels the adapter, and there is one base model.
    model_config = ConfigDict(frozen=True, extra="ignore", hide_input_in_errors=True)

    name: LoraName
    path: Text = Field(repr=False)


def _module(value: Any) -> Any:
    if isinstance(value, str) and re.match(r"\s*\{", value):
        value = json.loads(value)
    elif isinstance(value, str) and "=" in value:
        value = dict(zip(("name", "path"), value.split("=", 1), strict=True))
    if isinstance(value, LoraModule) or (isinstance(value, dict) and {"name", "path"} <= {*value}):
        return value
    raise ValueError('an adapter must be NAME=PATH, or {"name": NAME, "path": PATH}')


def _distinct(modules: list[LoraModule]) -> list[LoraModule]:
    names = [module.name for module in modules]
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"two adapters have the name {name}")
    return modules


LoraModules = Annotated[
    list[Annotated[LoraModule, BeforeValidator(_module)]], AfterValidator(_distinct)
]
