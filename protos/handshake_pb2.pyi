from . import shapes_pb2 as _shapes_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Hello(_message.Message):
    __slots__ = ("secret", "protocol", "model", "shapes", "settings_digest")
    SECRET_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    secret: str
    protocol: int
    model: str
    shapes: _shapes_pb2.Shapes
    settings_digest: str
    def __init__(self, secret: _Optional[str] = ..., protocol: _Optional[int] = ..., model: _Optional[str] = ..., shapes: _Optional[_Union[_shapes_pb2.Shapes, _Mapping]] = ..., settings_digest: _Optional[str] = ...) -> None: ...
