"""The error for a start that cannot succeed."""


class StartError(Exception):
    """A model or setting that cannot work. Its message is shown alone, with no traceback."""
