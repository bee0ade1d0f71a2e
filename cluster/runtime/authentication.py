"""Where a server's API keys come from, and where it may listen without one."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from ...protos.errors import StartError
from ..config.parsing import field_name, parse_settings
from ..config.settings import API_KEY_VARIABLE, Settings
from .network import is_loopback

_KEY_FILE = ("api_key_file", "api-key-file")


def with_keys(settings: Settings) -> Settings:
    """A key in this process's environment must also guard an ingress on another node."""
    return settings.model_copy(update={"api_key": list(map(SecretStr, settings.api_keys))})


def require_key(settings: Settings) -> None:
    """Raises StartError if others could reach `settings.host` and use the model with no key."""
    if not (is_loopback(settings.host) or settings.api_keys or settings.allow_unauthenticated):
        raise StartError(
            f"With no API key, anyone who can reach {settings.host} could use the model. Set "
            f"{API_KEY_VARIABLE} to a key that is not empty, listen on 127.0.0.1, or give "
            "--allow-unauthenticated (in a Serve config, the argument allow_unauthenticated: true)."
        )


def parse_serve_arguments(args: Mapping[str, Any]) -> Settings:
    """Serve shows and logs its arguments, so they may name a file of keys, but hold no key."""
    flags = {name: value for name, value in args.items() if name not in _KEY_FILE}
    keys, refusals = [], []
    if any(field_name(name) == "api_key" and value for name, value in flags.items()):
        refusals.append(
            "api_key cannot be an argument in a Serve config, which Ray shows in its dashboard and "
            f"writes to its logs. Remove it, and set {API_KEY_VARIABLE} on the nodes, or name a "
            "file with one key on each line in api_key_file. Choose a new key: this one is exposed."
        )
    try:
        keys = [key for name in _KEY_FILE if name in args for key in _read_keys(str(args[name]))]
    except StartError as error:
        refusals.append(str(error))
    return parse_settings(flags, {"api_key": keys or None}, refusals=refusals)


def _read_keys(path: str) -> list[str]:
    try:
        keys = Path(path).expanduser().read_text("utf-8-sig").split()
    except (OSError, ValueError) as error:
        raise StartError(f"Cannot read api_key_file {path}: {error}.") from None
    if not keys:
        raise StartError(f"api_key_file {path} is empty. Write one key on each line.")
    return keys
