"""Finds the columns of a table that hold the prompt and the id."""

from collections.abc import Sequence
from typing import NamedTuple

from ...options import BatchOptions
from ...stores import BatchError

_PROMPT_NAMES = ("prompt", "messages")
# The first that a table has is taken.
_ID_NAMES = ("custom_id", "id")
_NAMES_SHOWN = 40


class Columns(NamedTuple):
    # Indices into the table's column names.
    prompt: int
    id: int | None
    # Whether the prompt column is called messages, so that text in it must be JSON.
    is_chat: bool


def normalized(name: str) -> str:
    return name.lstrip("\ufeff").strip().casefold()


def prompt_names(options: BatchOptions) -> Sequence[str]:
    return _PROMPT_NAMES if options.prompt_column is None else [normalized(options.prompt_column)]


def choose_columns(names: Sequence[str], options: BatchOptions, file: str) -> Columns:
    """Raises BatchError if one is missing or ambiguous."""
    prompt = find_prompt_column(names, options, file)
    if prompt is None:
        raise missing_column("--prompt-column", options.prompt_column, names, file)
    id_column = find_id_column(names, options, file)
    if id_column is None and options.id_column:
        raise missing_column("--id-column", options.id_column, names, file)
    return Columns(prompt, id_column, normalized(names[prompt]) == "messages")


def find_prompt_column(names: Sequence[str], options: BatchOptions, file: str) -> int | None:
    if options.prompt_column in names:
        found = [index for index, name in enumerate(names) if name == options.prompt_column]
    else:
        found = _indices(names, prompt_names(options))
    return _only(found, "--prompt-column", names, file)


def find_id_column(names: Sequence[str], options: BatchOptions, file: str) -> int | None:
    if options.id_column == "":
        return None
    if options.id_column in names:
        found = [index for index, name in enumerate(names) if name == options.id_column]
    else:
        wanted = _ID_NAMES if options.id_column is None else [normalized(options.id_column)]
        found = next(filter(None, (_indices(names, [name]) for name in wanted)), [])
    return _only(found, "--id-column", names, file)


def missing_column(flag: str, wanted: str | None, names: Sequence[str], file: str) -> BatchError:
    shown = ", ".join(f"{name!r:.60}" for name in names[:_NAMES_SHOWN])
    if len(names) > _NAMES_SHOWN:
        shown += f" and {len(names) - _NAMES_SHOWN:,} more"
    called = " or ".join(_PROMPT_NAMES) if wanted is None else repr(wanted)
    return BatchError(
        f"{file} has no column called {called}. Its columns: {shown}. Name one with {flag}."
    )


def _indices(names: Sequence[str], wanted: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(names) if normalized(name) in wanted]


def _only(found: list[int], flag: str, names: Sequence[str], file: str) -> int | None:
    if len(found) > 1:
        first, second = (names[index] for index in found[:2])
        way_out = "Rename one." if first == second else f"Choose one with {flag}."
        raise BatchError(f"{file} has both the columns {first!r} and {second!r}. {way_out}")
    return found[0] if found else None
