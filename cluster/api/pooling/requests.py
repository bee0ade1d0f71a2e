"""What the translations of all pooling bodies share."""

from collections.abc import Mapping, Sequence

from ...frontend import limits
from ...frontend.errors import ApiError
from ...frontend.request import PoolingInput, PoolingRequest
from .protocol import PoolingBody


def named_inputs[Item](name: str, value: str | Sequence[Item]) -> dict[str, str | Item]:
    """A field's one input or its list of them, each by its path in the body."""
    if isinstance(value, str):
        return {name: value}
    if not value:
        raise ApiError(f"{name} is an empty list.", name)
    if len(value) > limits.MAX_PROMPTS:
        raise ApiError(f"{name} has {len(value)} items; the limit is {limits.MAX_PROMPTS}.", name)
    return {f"{name}[{index}]": item for index, item in enumerate(value)}


def pooling_request(
    body: PoolingBody, inputs: Mapping[str, PoolingInput], instruction: str | None = None
) -> PoolingRequest:
    return PoolingRequest(
        list(inputs.values()),
        list(inputs),
        instruction=instruction or None,
        add_special_tokens=body.add_special_tokens,
        truncate_prompt_tokens=body.truncate_prompt_tokens,
        truncation_side=body.truncation_side,
        priority=body.priority,
        cache_salt=body.cache_salt,
    )
