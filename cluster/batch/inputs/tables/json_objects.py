"""Reads JSON objects as the rows of a table, whose columns are their keys."""

import json
from collections.abc import Iterator
from typing import Any

from ...options import BatchOptions
from ...stores import Location
from ..entries import InputEntry, read_entries
from .cells import invalid_row, row_entry
from .columns import find_id_column, find_prompt_column, missing_column, normalized

_KEYS_KEPT = 1000


def read_objects(source: Location, options: BatchOptions) -> Iterator[InputEntry]:
    """Without a prompt column, each object stays a whole request, and only its id is taken."""
    # Any one object may lack a key, so a column is missing only if all of them do.
    keys: dict[str, None] = {}
    has_prompt, has_id = options.prompt_column is None, not options.id_column
    for entry in read_entries(source):
        if (fields := _parse(entry)) is None:
            yield entry
            continue
        names = list(fields)
        if len(keys) < _KEYS_KEPT:
            keys |= dict.fromkeys(names)
        id_column = find_id_column(names, options, source.name)
        id_cell = None if id_column is None else fields[names[id_column]]
        has_id |= id_column is not None
        if options.prompt_column is None:
            if id_column is not None:
                del fields[names[id_column]]
            text = json.dumps(fields | {"custom_id": id_cell}, ensure_ascii=False)
            yield entry._replace(text=text)
        elif (prompt := find_prompt_column(names, options, source.name)) is None:
            cause = f"The object has no key {options.prompt_column!r}."
            yield invalid_row(entry.line, entry.item, id_cell, cause)
        else:
            has_prompt, name = True, names[prompt]
            is_chat = normalized(name) == "messages"
            yield row_entry(entry.line, entry.item, id_cell, fields[name], is_chat)
    if keys and not has_prompt:
        raise missing_column("--prompt-column", options.prompt_column, list(keys), source.name)
    if keys and not has_id:
        raise missing_column("--id-column", options.id_column, list(keys), source.name)


def _parse(entry: InputEntry) -> dict[str, Any] | None:
    """None for what is no object. It gets its error row as in any other file."""
    try:
        # Unlike orjson, this takes the NaN that Python writes, which may be in any other column.
        fields = json.loads(entry.text or "")
    except (ValueError, RecursionError):
        return None
    return fields if isinstance(fields, dict) else None
