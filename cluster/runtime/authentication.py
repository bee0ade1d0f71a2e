"""Where a server's keys come from, and where it may listen without them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from ...protos.errors import StartError
from ..config.parsing import field_name, parse_settings
from ..config.settings import ADMIN_KEY_VARIABLE, API_KEY_VARIABLE, KEY_VARIABLES, Settings
from .network import is_loopback


def with_keys(settings: Settings) -> Settings:
    """A key in this process's environment must also guard an ingress on another node."""
    keys = {"api_key": settings.api_keys, "admin_key": settings.admin_keys}
    return settings.model_copy(
        update={field: list(map(SecretStr, values)) for field, values in keys.items()}
    )


def require_key(settings: Settings) -> None:
    """Raises StartError if others could use or change the model with no key."""
    if not (is_loopback(settings.host) or settings.api_keys or settings.allow_unauthenticated):
        raise StartError(
            f"With no API key, anyone who can reach {settings.host} could use the model. Set "
            f"{API_KEY_VARIABLE} to a key that is not empty, listen on 127.0.0.1, or give "
            "--allow-unauthenticated (in a Serve config, the argument allow_unauthenticated: true)."
        )
    if set(settings.admin_keys) & set(settings.api_keys):
        raise StartError(
            "The admin key is also an API key, so every client could change the model. Use two "
            "different keys."
        )
    is_private = is_loopback(settings.host) and not (
        settings.api_keys or settings.allow_unauthenticated or settings.allowed_origins
    )
    if settings.enable_admin_api and not settings.admin_keys and not is_private:
        raise StartError(
            f"With no admin key, any client could change the model. Set {ADMIN_KEY_VARIABLE} to a "
            "key that is not empty. --enable-admin-api goes without one only on loopback, with no "
            "API key, --allow-unauthenticated or --allowed-origins."
        )


def parse_serve_arguments(args: Mapping[str, Any]) -> Settings:
    """Serve shows and logs its arguments, so they may name files of keys, but hold no key."""
    flags, keys, refusals = dict(args), {}, []
    for field, variable in KEY_VARIABLES.items():
        if any(field_name(name) == field and value for name, value in args.items()):
            refusals.append(
                f"{field} cannot be an argument in a Serve config, which Ray shows in its "
                f"dashboard and writes to its logs. Remove it, and set {variable} on the nodes, or "
                f"name a file with one key on each line in {field}_file. Choose a new key: this "
                "one is exposed."
            )
        files = [str(flags.pop(name)) for name in args if field_name(name) == f"{field}_file"]
        try:
            keys[field] = [key for path in files for key in _read_keys(field, path)] or None
        except StartError as error:
            refusals.append(str(error))
    return parse_settings(flags, keys, refusals=refusals)


def _read_keys(field: str, path: str) -> list[str]:
    try:
        keys = Path(path).expanduser().read_text("utf-8-sig").split()
    except (OSError, ValueError) as error:
        raise StartError(f"Cannot read {field}_file {path}: {error}.") from None
    if not keys:
        raise StartError(f"{field}_file {path} is empty. Write one key on each line.")
    return keys
