from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EngineState(_message.Message):
    __slots__ = ("revision", "weights", "next_weights", "pause", "loras", "cache_generation")
    class Pause(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        RUNNING: _ClassVar[EngineState.Pause]
        ABORT: _ClassVar[EngineState.Pause]
        WAIT: _ClassVar[EngineState.Pause]
        KEEP: _ClassVar[EngineState.Pause]
    RUNNING: EngineState.Pause
    ABORT: EngineState.Pause
    WAIT: EngineState.Pause
    KEEP: EngineState.Pause
    REVISION_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PAUSE_FIELD_NUMBER: _ClassVar[int]
    LORAS_FIELD_NUMBER: _ClassVar[int]
    CACHE_GENERATION_FIELD_NUMBER: _ClassVar[int]
    revision: int
    weights: Weights
    next_weights: Weights
    pause: EngineState.Pause
    loras: _containers.RepeatedCompositeFieldContainer[LoraAdapter]
    cache_generation: int
    def __init__(self, revision: _Optional[int] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., next_weights: _Optional[_Union[Weights, _Mapping]] = ..., pause: _Optional[_Union[EngineState.Pause, str]] = ..., loras: _Optional[_Iterable[_Union[LoraAdapter, _Mapping]]] = ..., cache_generation: _Optional[int] = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("id", "version", "files")
    ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    id: int
    version: str
    files: bytes
    def __init__(self, id: _Optional[int] = ..., version: _Optional[str] = ..., files: _Optional[bytes] = ...) -> None: ...

class LoraAdapter(_message.Message):
    __slots__ = ("digest", "name", "files")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    name: str
    files: bytes
    def __init__(self, digest: _Optional[bytes] = ..., name: _Optional[str] = ..., files: _Optional[bytes] = ...) -> None: ...
