"""The error that a client is told, in OpenAI's shape."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}
_LAST_STEP = re.compile(r"(^|[.\[])[^.\[]*$")


class ApiError(Exception):
    """A request that cannot be answered. `param` names the field at fault, if one is."""

    def __init__(
        self, message: str, param: str | None = None, *, status: int = 400, code: str | None = None
    ) -> None:
        # A message may quote the request, and so a lone surrogate, which JSON cannot carry.
        self.message = message.encode(errors="backslashreplace").decode()
        self.param = param and param.encode(errors="backslashreplace").decode()
        self.status = status
        self.code = code
        super().__init__(self.message)

    @property
    def retryable(self) -> bool:
        """Whether the same request may succeed later."""
        return self.status in (429, 503)

    def rename(self, aliases: Mapping[str, str]) -> None:
        """Names the field at fault, or else the nearest one around it, as the client does."""
        path = param = self.param or ""
        while path and path not in aliases:
            path = _LAST_STEP.sub("", path, 1)
        if path:
            self.param = aliases[path]
            # A name that is one word may stand in the message as a word.
            if not param.isalpha():
                self.message = self.message.replace(param, self.param)

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }


class ContextLengthError(ApiError):
    """`size` says what does not fit, and `tokens` counts it if it was tokenized."""

    def __init__(self, context: int, size: str, param: str, tokens: int | None = None) -> None:
        # Client libraries know this error by its first words, and then shorten the conversation.
        super().__init__(
            f"This model's maximum context length is {context} tokens, but {size}. "
            "Send less, or raise --max-model-len.",
            param,
            code="context_length_exceeded",
        )
        self.context = context
        self.tokens = tokens


def model_not_found(name: str, known: Sequence[str] = ()) -> ApiError:
    others = f"This server has {', '.join(known):.1000}" if known else "/v1/models lists all"
    message = f"The model {name!r:.200} does not exist. {others}."
    return ApiError(message, "model", status=404, code="model_not_found")


def overloaded(message: str) -> ApiError:
    return ApiError(message, status=429, code="overloaded")


def unavailable(message: str) -> ApiError:
    return ApiError(message, status=503, code="unavailable")


def aborted() -> ApiError:
    return ApiError("A pause of the server aborted the request.", status=503, code="aborted")
