"""--speculative-config: its keys and their defaults."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from .values import Count, Json, Text

_NgramSize = Annotated[Count, Field(le=64)]
# vLLM also takes the method as the name of a model.
_NGRAM_NAMES = ("ngram", "[ngram]")


class _Speculation(BaseModel):
    model_config = ConfigDict(extra="forbid")

    num_speculative_tokens: Annotated[Count, Field(le=63)]


class _Ngram(_Speculation):
    method: Literal["ngram"] = "ngram"
    prompt_lookup_min: _NgramSize | None = None
    prompt_lookup_max: _NgramSize | None = None

    @model_validator(mode="after")
    def _with_sizes(self) -> Self:
        self.prompt_lookup_max = self.prompt_lookup_max or max(self.prompt_lookup_min or 0, 5)
        self.prompt_lookup_min = self.prompt_lookup_min or min(self.prompt_lookup_max, 2)
        if self.prompt_lookup_min > self.prompt_lookup_max:
            raise ValueError("prompt_lookup_min exceeds prompt_lookup_max")
        return self


class _DraftModel(_Speculation):
    method: Literal["draft_model"] = "draft_model"
    model: Text
    revision: Text | None = None


def _with_defaults(given: dict[str, Any]) -> dict[str, Any]:
    if not given:
        return given
    given = {key: value for key, value in given.items() if value is not None}
    method = given.pop("method", "ngram" if given.get("model") in _NGRAM_NAMES else "draft_model")
    if method not in (*_NGRAM_NAMES, "draft_model"):
        raise ValueError('only the methods "ngram" and "draft_model" are implemented')
    if given.get("model") in _NGRAM_NAMES:
        del given["model"]
    schema = _DraftModel if method == "draft_model" else _Ngram
    try:
        return schema.model_validate(given).model_dump(exclude_none=True)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        key = "".join(f"{part!s:.80}: " for part in error["loc"])
        cause = error["msg"].removeprefix("Value error, ")
        keys = ", ".join(schema.model_fields)
        raise ValueError(f"{key}{cause}. The method {method} takes {keys}") from None


# Empty without speculative decoding. Otherwise it has its method, and that method's defaults.
SpeculativeConfig = Annotated[Json, AfterValidator(_with_defaults)]
