"""The flags of `podserve batch` that say how to read its input and what to do about errors."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class BatchOptions:
    prompt_column: str | None = None
    # Empty for no ids, even if a column is called id.
    id_column: str | None = None
    request_defaults: dict[str, Any] = field(default_factory=dict)
    max_error_rate: float | None = None
    retry_errors: bool = False
