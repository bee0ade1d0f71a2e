"""The error for a request whose images cannot be used."""


class ImageError(Exception):
    """Has the HTTP status to answer with, and the part of the request that is at fault."""

    def __init__(self, message: str, param: str = "messages", status: int = 400) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
