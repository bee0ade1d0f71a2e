from . import engine_state_pb2 as _engine_state_pb2
from . import handshake_pb2 as _handshake_pb2
from . import sampling_pb2 as _sampling_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Pooling(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    NO_POOLING: _ClassVar[Pooling]
    LAST_TOKEN: _ClassVar[Pooling]
    MEAN: _ClassVar[Pooling]
NO_POOLING: Pooling
LAST_TOKEN: Pooling
MEAN: Pooling

class Description(_message.Message):
    __slots__ = ("status_json", "metrics_text")
    STATUS_JSON_FIELD_NUMBER: _ClassVar[int]
    METRICS_TEXT_FIELD_NUMBER: _ClassVar[int]
    status_json: str
    metrics_text: str
    def __init__(self, status_json: _Optional[str] = ..., metrics_text: _Optional[str] = ...) -> None: ...

class FromIngress(_message.Message):
    __slots__ = ("hello", "submissions", "cancels", "state_revision", "http_replies", "num_read")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    SUBMISSIONS_FIELD_NUMBER: _ClassVar[int]
    CANCELS_FIELD_NUMBER: _ClassVar[int]
    STATE_REVISION_FIELD_NUMBER: _ClassVar[int]
    HTTP_REPLIES_FIELD_NUMBER: _ClassVar[int]
    NUM_READ_FIELD_NUMBER: _ClassVar[int]
    hello: _handshake_pb2.Hello
    submissions: _containers.RepeatedCompositeFieldContainer[Submission]
    cancels: _containers.RepeatedCompositeFieldContainer[Cancel]
    state_revision: int
    http_replies: _containers.RepeatedCompositeFieldContainer[HttpReplies]
    num_read: int
    def __init__(self, hello: _Optional[_Union[_handshake_pb2.Hello, _Mapping]] = ..., submissions: _Optional[_Iterable[_Union[Submission, _Mapping]]] = ..., cancels: _Optional[_Iterable[_Union[Cancel, _Mapping]]] = ..., state_revision: _Optional[int] = ..., http_replies: _Optional[_Iterable[_Union[HttpReplies, _Mapping]]] = ..., num_read: _Optional[int] = ...) -> None: ...

class HttpReplies(_message.Message):
    __slots__ = ("route", "status", "count")
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    route: str
    status: int
    count: int
    def __init__(self, route: _Optional[str] = ..., status: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("requests", "id", "has_more", "shared")
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[Request]
    id: int
    has_more: bool
    shared: _sampling_pb2.Sampling
    def __init__(self, requests: _Optional[_Iterable[_Union[Request, _Mapping]]] = ..., id: _Optional[int] = ..., has_more: _Optional[bool] = ..., shared: _Optional[_Union[_sampling_pb2.Sampling, _Mapping]] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("id", "prompt", "output", "sampling", "max_tokens", "priority", "images", "prompt_logprobs_start", "resumed", "cache_salt", "age_seconds", "repeats_prompt", "pooling", "lora")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_START_FIELD_NUMBER: _ClassVar[int]
    RESUMED_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REPEATS_PROMPT_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    id: int
    prompt: _containers.RepeatedScalarFieldContainer[int]
    output: _containers.RepeatedScalarFieldContainer[int]
    sampling: _sampling_pb2.Sampling
    max_tokens: int
    priority: int
    images: _containers.RepeatedCompositeFieldContainer[Image]
    prompt_logprobs_start: int
    resumed: bool
    cache_salt: bytes
    age_seconds: float
    repeats_prompt: bool
    pooling: Pooling
    lora: _engine_state_pb2.LoraAdapter
    def __init__(self, id: _Optional[int] = ..., prompt: _Optional[_Iterable[int]] = ..., output: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[_sampling_pb2.Sampling, _Mapping]] = ..., max_tokens: _Optional[int] = ..., priority: _Optional[int] = ..., images: _Optional[_Iterable[_Union[Image, _Mapping]]] = ..., prompt_logprobs_start: _Optional[int] = ..., resumed: _Optional[bool] = ..., cache_salt: _Optional[bytes] = ..., age_seconds: _Optional[float] = ..., repeats_prompt: _Optional[bool] = ..., pooling: _Optional[_Union[Pooling, str]] = ..., lora: _Optional[_Union[_engine_state_pb2.LoraAdapter, _Mapping]] = ...) -> None: ...

class Image(_message.Message):
    __slots__ = ("digest", "tile_starts")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    TILE_STARTS_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    tile_starts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, digest: _Optional[bytes] = ..., tile_starts: _Optional[_Iterable[int]] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ("id", "stopped")
    ID_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    id: int
    stopped: bool
    def __init__(self, id: _Optional[int] = ..., stopped: _Optional[bool] = ...) -> None: ...

class ToIngress(_message.Message):
    __slots__ = ("serving", "accepted", "prompt_logprobs", "ids", "tokens", "logprob_rows", "logprobs", "finishes", "pixel_transfers", "cached_tokens", "state", "batch")
    class CachedTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    SERVING_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_ROWS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FINISHES_FIELD_NUMBER: _ClassVar[int]
    PIXEL_TRANSFERS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    serving: bool
    accepted: _containers.RepeatedScalarFieldContainer[int]
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[PromptLogprobs]
    ids: _containers.RepeatedScalarFieldContainer[int]
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprob_rows: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[_sampling_pb2.TokenLogprobs]
    finishes: _containers.RepeatedCompositeFieldContainer[Finish]
    pixel_transfers: _containers.RepeatedCompositeFieldContainer[PixelTransfer]
    cached_tokens: _containers.ScalarMap[int, int]
    state: _engine_state_pb2.EngineState
    batch: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, serving: _Optional[bool] = ..., accepted: _Optional[_Iterable[int]] = ..., prompt_logprobs: _Optional[_Iterable[_Union[PromptLogprobs, _Mapping]]] = ..., ids: _Optional[_Iterable[int]] = ..., tokens: _Optional[_Iterable[int]] = ..., logprob_rows: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[_sampling_pb2.TokenLogprobs, _Mapping]]] = ..., finishes: _Optional[_Iterable[_Union[Finish, _Mapping]]] = ..., pixel_transfers: _Optional[_Iterable[_Union[PixelTransfer, _Mapping]]] = ..., cached_tokens: _Optional[_Mapping[int, int]] = ..., state: _Optional[_Union[_engine_state_pb2.EngineState, _Mapping]] = ..., batch: _Optional[_Iterable[bytes]] = ...) -> None: ...

class PromptLogprobs(_message.Message):
    __slots__ = ("id", "first_position", "logprobs")
    ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_POSITION_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    id: int
    first_position: int
    logprobs: _containers.RepeatedCompositeFieldContainer[_sampling_pb2.TokenLogprobs]
    def __init__(self, id: _Optional[int] = ..., first_position: _Optional[int] = ..., logprobs: _Optional[_Iterable[_Union[_sampling_pb2.TokenLogprobs, _Mapping]]] = ...) -> None: ...

class Finish(_message.Message):
    __slots__ = ("id", "reason", "message", "cached_tokens", "replica", "preemptions", "failovers", "queued_seconds", "prefill_seconds", "decode_seconds", "pooled")
    class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        STOP: _ClassVar[Finish.Reason]
        LENGTH: _ClassVar[Finish.Reason]
        CANCELLED: _ClassVar[Finish.Reason]
        OVERLOADED: _ClassVar[Finish.Reason]
        UNAVAILABLE: _ClassVar[Finish.Reason]
        REJECTED: _ClassVar[Finish.Reason]
        ABORTED: _ClassVar[Finish.Reason]
    STOP: Finish.Reason
    LENGTH: Finish.Reason
    CANCELLED: Finish.Reason
    OVERLOADED: Finish.Reason
    UNAVAILABLE: Finish.Reason
    REJECTED: Finish.Reason
    ABORTED: Finish.Reason
    ID_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    FAILOVERS_FIELD_NUMBER: _ClassVar[int]
    QUEUED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DECODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    id: int
    reason: Finish.Reason
    message: str
    cached_tokens: int
    replica: int
    preemptions: int
    failovers: int
    queued_seconds: float
    prefill_seconds: float
    decode_seconds: float
    pooled: bytes
    def __init__(self, id: _Optional[int] = ..., reason: _Optional[_Union[Finish.Reason, str]] = ..., message: _Optional[str] = ..., cached_tokens: _Optional[int] = ..., replica: _Optional[int] = ..., preemptions: _Optional[int] = ..., failovers: _Optional[int] = ..., queued_seconds: _Optional[float] = ..., prefill_seconds: _Optional[float] = ..., decode_seconds: _Optional[float] = ..., pooled: _Optional[bytes] = ...) -> None: ...

class PixelTransfer(_message.Message):
    __slots__ = ("id", "digest", "ticket", "addresses")
    ID_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    id: int
    digest: bytes
    ticket: int
    addresses: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[int] = ..., digest: _Optional[bytes] = ..., ticket: _Optional[int] = ..., addresses: _Optional[_Iterable[str]] = ...) -> None: ...
