"""The error for a request whose images cannot be used."""

from ..frontend.errors import ApiError


class ImageError(ApiError):
    def __init__(
        self, message: str, param: str = "messages", *, status: int = 400, code: str | None = None
    ) -> None:
        super().__init__(message, param, status=status, code=code)
