"""--speculative-config: its keys, and the models and flags that it works with."""

from typing import Annotated, Any

from pydantic import AfterValidator, TypeAdapter, ValidationError

from ...protos.errors import StartError
from ...worker.models.spec import AttentionSpec, ModelSpec
from .values import Count, Json

_MAX_DRAFT_TOKENS = 63
_MAX_NGRAM = 64
_COUNTS = {
    "num_speculative_tokens": _MAX_DRAFT_TOKENS,
    "prompt_lookup_min": _MAX_NGRAM,
    "prompt_lookup_max": _MAX_NGRAM,
}
# vLLM also takes the method as the name of a model.
_NGRAM_NAMES = ("ngram", "[ngram]")


def _with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    if not given:
        return given
    names = [given[key] for key in ("method", "model") if given.get(key) is not None]
    if not names or any(name not in _NGRAM_NAMES for name in names):
        raise ValueError('only "method": "ngram" is implemented, which takes no draft model')
    if unknown := sorted(given.keys() - {"method", "model", *_COUNTS}):
        raise ValueError(f"it has no key {unknown[0]:.80}. It takes method, {', '.join(_COUNTS)}")
    counts = {key: _count(key, given[key]) for key in _COUNTS if given.get(key) is not None}
    if "num_speculative_tokens" not in counts:
        raise ValueError("it needs num_speculative_tokens")
    largest = counts.setdefault("prompt_lookup_max", max(counts.get("prompt_lookup_min", 0), 5))
    if counts.setdefault("prompt_lookup_min", min(largest, 2)) > largest:
        raise ValueError("prompt_lookup_min exceeds prompt_lookup_max")
    return {"method": "ngram", **counts}


def _count(key: str, value: Any) -> int:
    try:
        if (count := TypeAdapter(Count).validate_python(value)) <= _COUNTS[key]:
            return count
    except ValidationError:
        pass
    raise ValueError(f"{key} must be a whole number from 1 to {_COUNTS[key]}")


# Empty without speculative decoding. Otherwise it has all of its keys.
SpeculativeConfig = Annotated[Json, AfterValidator(_with_defaults)]


def check_speculation(spec: ModelSpec, num_stages: int) -> None:
    """Raises StartError."""
    if spec.pooling:
        cause = "this model generates no text"
    elif not all(isinstance(layer.mixer, AttentionSpec) for layer in spec.decoder.layers):
        cause = "this model has recurrent layers, whose state cannot take a rejected draft back"
    elif num_stages > 1:
        cause = "--pipeline-parallel-size keeps several steps in flight, and a draft allows one"
    else:
        return
    raise StartError(f"--speculative-config does not work here: {cause}. Leave it out.")
