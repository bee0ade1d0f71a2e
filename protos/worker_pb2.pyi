from . import engine_state_pb2 as _engine_state_pb2
from . import handshake_pb2 as _handshake_pb2
from . import sampling_pb2 as _sampling_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Received(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ToWorker(_message.Message):
    __slots__ = ("hello", "step")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    hello: _handshake_pb2.Hello
    step: Step
    def __init__(self, hello: _Optional[_Union[_handshake_pb2.Hello, _Mapping]] = ..., step: _Optional[_Union[Step, _Mapping]] = ...) -> None: ...

class Step(_message.Message):
    __slots__ = ("epoch", "number", "reset", "released_slots", "weights", "dropped_loras", "lora_loads", "lora_activations", "admissions", "edits", "encodes", "dropped_tickets", "decode_slots", "chunk_slots", "chunk_lengths", "decode_tokens", "image_spans", "token_bucket", "row_bucket", "draft_lengths", "draft_tokens", "decode_positions", "draft_chunks")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    RELEASED_SLOTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    DROPPED_LORAS_FIELD_NUMBER: _ClassVar[int]
    LORA_LOADS_FIELD_NUMBER: _ClassVar[int]
    LORA_ACTIVATIONS_FIELD_NUMBER: _ClassVar[int]
    ADMISSIONS_FIELD_NUMBER: _ClassVar[int]
    EDITS_FIELD_NUMBER: _ClassVar[int]
    ENCODES_FIELD_NUMBER: _ClassVar[int]
    DROPPED_TICKETS_FIELD_NUMBER: _ClassVar[int]
    DECODE_SLOTS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_SLOTS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    DECODE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_SPANS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BUCKET_FIELD_NUMBER: _ClassVar[int]
    ROW_BUCKET_FIELD_NUMBER: _ClassVar[int]
    DRAFT_LENGTHS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DECODE_POSITIONS_FIELD_NUMBER: _ClassVar[int]
    DRAFT_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    number: int
    reset: bool
    released_slots: _containers.RepeatedScalarFieldContainer[int]
    weights: _engine_state_pb2.Weights
    dropped_loras: _containers.RepeatedScalarFieldContainer[bytes]
    lora_loads: _containers.RepeatedCompositeFieldContainer[_engine_state_pb2.LoraAdapter]
    lora_activations: _containers.RepeatedCompositeFieldContainer[LoraActivation]
    admissions: _containers.RepeatedCompositeFieldContainer[Admission]
    edits: _containers.RepeatedCompositeFieldContainer[BlockTableEdits]
    encodes: _containers.RepeatedCompositeFieldContainer[Encode]
    dropped_tickets: _containers.RepeatedScalarFieldContainer[int]
    decode_slots: _containers.RepeatedScalarFieldContainer[int]
    chunk_slots: _containers.RepeatedScalarFieldContainer[int]
    chunk_lengths: _containers.RepeatedScalarFieldContainer[int]
    decode_tokens: _containers.RepeatedScalarFieldContainer[int]
    image_spans: _containers.RepeatedCompositeFieldContainer[ImageSpan]
    token_bucket: int
    row_bucket: int
    draft_lengths: _containers.RepeatedScalarFieldContainer[int]
    draft_tokens: _containers.RepeatedScalarFieldContainer[int]
    decode_positions: _containers.RepeatedScalarFieldContainer[int]
    draft_chunks: _containers.RepeatedCompositeFieldContainer[DraftChunk]
    def __init__(self, epoch: _Optional[int] = ..., number: _Optional[int] = ..., reset: _Optional[bool] = ..., released_slots: _Optional[_Iterable[int]] = ..., weights: _Optional[_Union[_engine_state_pb2.Weights, _Mapping]] = ..., dropped_loras: _Optional[_Iterable[bytes]] = ..., lora_loads: _Optional[_Iterable[_Union[_engine_state_pb2.LoraAdapter, _Mapping]]] = ..., lora_activations: _Optional[_Iterable[_Union[LoraActivation, _Mapping]]] = ..., admissions: _Optional[_Iterable[_Union[Admission, _Mapping]]] = ..., edits: _Optional[_Iterable[_Union[BlockTableEdits, _Mapping]]] = ..., encodes: _Optional[_Iterable[_Union[Encode, _Mapping]]] = ..., dropped_tickets: _Optional[_Iterable[int]] = ..., decode_slots: _Optional[_Iterable[int]] = ..., chunk_slots: _Optional[_Iterable[int]] = ..., chunk_lengths: _Optional[_Iterable[int]] = ..., decode_tokens: _Optional[_Iterable[int]] = ..., image_spans: _Optional[_Iterable[_Union[ImageSpan, _Mapping]]] = ..., token_bucket: _Optional[int] = ..., row_bucket: _Optional[int] = ..., draft_lengths: _Optional[_Iterable[int]] = ..., draft_tokens: _Optional[_Iterable[int]] = ..., decode_positions: _Optional[_Iterable[int]] = ..., draft_chunks: _Optional[_Iterable[_Union[DraftChunk, _Mapping]]] = ...) -> None: ...

class DraftChunk(_message.Message):
    __slots__ = ("slot", "position", "tokens")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    slot: int
    position: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, slot: _Optional[int] = ..., position: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class LoraActivation(_message.Message):
    __slots__ = ("digest", "lora_slot")
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    LORA_SLOT_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    lora_slot: int
    def __init__(self, digest: _Optional[bytes] = ..., lora_slot: _Optional[int] = ...) -> None: ...

class BlockTableEdits(_message.Message):
    __slots__ = ("group", "slots", "indices", "pages")
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    group: int
    slots: _containers.RepeatedScalarFieldContainer[int]
    indices: _containers.RepeatedScalarFieldContainer[int]
    pages: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, group: _Optional[int] = ..., slots: _Optional[_Iterable[int]] = ..., indices: _Optional[_Iterable[int]] = ..., pages: _Optional[_Iterable[int]] = ...) -> None: ...

class Admission(_message.Message):
    __slots__ = ("slot", "tokens", "prompt_length", "computed", "pages", "sampling", "prompt_logprobs_start", "shared_from", "lora_slot")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_START_FIELD_NUMBER: _ClassVar[int]
    SHARED_FROM_FIELD_NUMBER: _ClassVar[int]
    LORA_SLOT_FIELD_NUMBER: _ClassVar[int]
    slot: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    prompt_length: int
    computed: int
    pages: _containers.RepeatedScalarFieldContainer[int]
    sampling: _sampling_pb2.Sampling
    prompt_logprobs_start: int
    shared_from: int
    lora_slot: int
    def __init__(self, slot: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., prompt_length: _Optional[int] = ..., computed: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[_sampling_pb2.Sampling, _Mapping]] = ..., prompt_logprobs_start: _Optional[int] = ..., shared_from: _Optional[int] = ..., lora_slot: _Optional[int] = ...) -> None: ...

class Encode(_message.Message):
    __slots__ = ("ticket", "first_tile", "cache_tiles", "tile_bucket", "sublayers_before", "sublayers_after")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    FIRST_TILE_FIELD_NUMBER: _ClassVar[int]
    CACHE_TILES_FIELD_NUMBER: _ClassVar[int]
    TILE_BUCKET_FIELD_NUMBER: _ClassVar[int]
    SUBLAYERS_BEFORE_FIELD_NUMBER: _ClassVar[int]
    SUBLAYERS_AFTER_FIELD_NUMBER: _ClassVar[int]
    ticket: int
    first_tile: int
    cache_tiles: _containers.RepeatedScalarFieldContainer[int]
    tile_bucket: int
    sublayers_before: int
    sublayers_after: int
    def __init__(self, ticket: _Optional[int] = ..., first_tile: _Optional[int] = ..., cache_tiles: _Optional[_Iterable[int]] = ..., tile_bucket: _Optional[int] = ..., sublayers_before: _Optional[int] = ..., sublayers_after: _Optional[int] = ...) -> None: ...

class ImageSpan(_message.Message):
    __slots__ = ("batch_offset", "length", "cache_row")
    BATCH_OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    CACHE_ROW_FIELD_NUMBER: _ClassVar[int]
    batch_offset: int
    length: int
    cache_row: int
    def __init__(self, batch_offset: _Optional[int] = ..., length: _Optional[int] = ..., cache_row: _Optional[int] = ...) -> None: ...

class FromWorker(_message.Message):
    __slots__ = ("welcome", "result", "heartbeat", "pixels_ready", "grammar_ready", "fault", "lora_loaded")
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    PIXELS_READY_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_READY_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    LORA_LOADED_FIELD_NUMBER: _ClassVar[int]
    welcome: Welcome
    result: StepResult
    heartbeat: Heartbeat
    pixels_ready: int
    grammar_ready: GrammarReady
    fault: str
    lora_loaded: LoraLoaded
    def __init__(self, welcome: _Optional[_Union[Welcome, _Mapping]] = ..., result: _Optional[_Union[StepResult, _Mapping]] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., pixels_ready: _Optional[int] = ..., grammar_ready: _Optional[_Union[GrammarReady, _Mapping]] = ..., fault: _Optional[str] = ..., lora_loaded: _Optional[_Union[LoraLoaded, _Mapping]] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("epoch", "recent_steps")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    RECENT_STEPS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    recent_steps: _containers.RepeatedCompositeFieldContainer[Step]
    def __init__(self, epoch: _Optional[int] = ..., recent_steps: _Optional[_Iterable[_Union[Step, _Mapping]]] = ...) -> None: ...

class StepResult(_message.Message):
    __slots__ = ("epoch", "number", "tokens", "logprob_rows", "logprobs", "prompt_logprobs", "failures", "pooled", "weights_error", "draft_tokens")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_ROWS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_ERROR_FIELD_NUMBER: _ClassVar[int]
    DRAFT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    number: int
    tokens: _containers.RepeatedScalarFieldContainer[int]
    logprob_rows: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[_sampling_pb2.TokenLogprobs]
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[ChunkLogprobs]
    failures: _containers.RepeatedCompositeFieldContainer[RowFailure]
    pooled: _containers.RepeatedScalarFieldContainer[bytes]
    weights_error: str
    draft_tokens: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, epoch: _Optional[int] = ..., number: _Optional[int] = ..., tokens: _Optional[_Iterable[int]] = ..., logprob_rows: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[_sampling_pb2.TokenLogprobs, _Mapping]]] = ..., prompt_logprobs: _Optional[_Iterable[_Union[ChunkLogprobs, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[RowFailure, _Mapping]]] = ..., pooled: _Optional[_Iterable[bytes]] = ..., weights_error: _Optional[str] = ..., draft_tokens: _Optional[_Iterable[int]] = ...) -> None: ...

class ChunkLogprobs(_message.Message):
    __slots__ = ("slot", "first_position", "logprobs")
    SLOT_FIELD_NUMBER: _ClassVar[int]
    FIRST_POSITION_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    slot: int
    first_position: int
    logprobs: _containers.RepeatedCompositeFieldContainer[_sampling_pb2.TokenLogprobs]
    def __init__(self, slot: _Optional[int] = ..., first_position: _Optional[int] = ..., logprobs: _Optional[_Iterable[_Union[_sampling_pb2.TokenLogprobs, _Mapping]]] = ...) -> None: ...

class RowFailure(_message.Message):
    __slots__ = ("row", "message")
    ROW_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    row: int
    message: str
    def __init__(self, row: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...

class GrammarReady(_message.Message):
    __slots__ = ("step", "slot")
    STEP_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    step: int
    slot: int
    def __init__(self, step: _Optional[int] = ..., slot: _Optional[int] = ...) -> None: ...

class LoraLoaded(_message.Message):
    __slots__ = ("step", "digest", "error", "transient")
    STEP_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    TRANSIENT_FIELD_NUMBER: _ClassVar[int]
    step: int
    digest: bytes
    error: str
    transient: bool
    def __init__(self, step: _Optional[int] = ..., digest: _Optional[bytes] = ..., error: _Optional[str] = ..., transient: _Optional[bool] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("compiling", "loading", "compilations", "graph_runs", "busy_seconds", "starved_seconds", "programs_compiled", "programs_loaded")
    class GraphRunsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    COMPILING_FIELD_NUMBER: _ClassVar[int]
    LOADING_FIELD_NUMBER: _ClassVar[int]
    COMPILATIONS_FIELD_NUMBER: _ClassVar[int]
    GRAPH_RUNS_FIELD_NUMBER: _ClassVar[int]
    BUSY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    STARVED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PROGRAMS_COMPILED_FIELD_NUMBER: _ClassVar[int]
    PROGRAMS_LOADED_FIELD_NUMBER: _ClassVar[int]
    compiling: bool
    loading: bool
    compilations: int
    graph_runs: _containers.ScalarMap[str, int]
    busy_seconds: float
    starved_seconds: float
    programs_compiled: int
    programs_loaded: int
    def __init__(self, compiling: _Optional[bool] = ..., loading: _Optional[bool] = ..., compilations: _Optional[int] = ..., graph_runs: _Optional[_Mapping[str, int]] = ..., busy_seconds: _Optional[float] = ..., starved_seconds: _Optional[float] = ..., programs_compiled: _Optional[int] = ..., programs_loaded: _Optional[int] = ...) -> None: ...

class PixelPart(_message.Message):
    __slots__ = ("hello", "ticket", "data", "scale", "shift")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    SHIFT_FIELD_NUMBER: _ClassVar[int]
    hello: _handshake_pb2.Hello
    ticket: int
    data: bytes
    scale: _containers.RepeatedScalarFieldContainer[float]
    shift: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, hello: _Optional[_Union[_handshake_pb2.Hello, _Mapping]] = ..., ticket: _Optional[int] = ..., data: _Optional[bytes] = ..., scale: _Optional[_Iterable[float]] = ..., shift: _Optional[_Iterable[float]] = ...) -> None: ...

class Activations(_message.Message):
    __slots__ = ("hello", "epoch", "step", "hidden")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    hello: _handshake_pb2.Hello
    epoch: int
    step: int
    hidden: bytes
    def __init__(self, hello: _Optional[_Union[_handshake_pb2.Hello, _Mapping]] = ..., epoch: _Optional[int] = ..., step: _Optional[int] = ..., hidden: _Optional[bytes] = ...) -> None: ...
