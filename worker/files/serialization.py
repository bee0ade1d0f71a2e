"""Pinned files as the `files` bytes of a message, which may hold a URL's password."""

from functools import cache

from pydantic import TypeAdapter

from .hub import Snapshot
from .model_files import ModelFiles


def serialize_files(files: ModelFiles) -> bytes:
    return _type_adapter().dump_json(files)


def deserialize_files(data: bytes) -> ModelFiles:
    return _type_adapter().validate_json(data)


@cache
def _type_adapter() -> TypeAdapter[ModelFiles]:
    adapter = TypeAdapter(ModelFiles)
    # ModelFiles only names it, since the hub's client is slow to import.
    adapter.rebuild(_types_namespace={"Snapshot": Snapshot})
    return adapter
