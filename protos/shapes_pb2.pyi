from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Shapes(_message.Message):
    __slots__ = ("token_buckets", "decode_buckets", "row_buckets", "tile_buckets", "max_num_batched_tokens", "max_num_seqs", "max_model_len", "page_size", "num_pages", "pages_per_slot", "max_logprobs", "max_bias_entries", "max_stop_tokens", "tokens_per_tile", "num_cached_tiles", "bidirectional_tiles", "cache_groups", "max_loras", "max_cpu_loras", "max_lora_rank")
    TOKEN_BUCKETS_FIELD_NUMBER: _ClassVar[int]
    DECODE_BUCKETS_FIELD_NUMBER: _ClassVar[int]
    ROW_BUCKETS_FIELD_NUMBER: _ClassVar[int]
    TILE_BUCKETS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    NUM_PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGES_PER_SLOT_FIELD_NUMBER: _ClassVar[int]
    MAX_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MAX_BIAS_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    MAX_STOP_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_TILE_FIELD_NUMBER: _ClassVar[int]
    NUM_CACHED_TILES_FIELD_NUMBER: _ClassVar[int]
    BIDIRECTIONAL_TILES_FIELD_NUMBER: _ClassVar[int]
    CACHE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    MAX_LORAS_FIELD_NUMBER: _ClassVar[int]
    MAX_CPU_LORAS_FIELD_NUMBER: _ClassVar[int]
    MAX_LORA_RANK_FIELD_NUMBER: _ClassVar[int]
    token_buckets: _containers.RepeatedScalarFieldContainer[int]
    decode_buckets: _containers.RepeatedScalarFieldContainer[int]
    row_buckets: _containers.RepeatedScalarFieldContainer[int]
    tile_buckets: _containers.RepeatedScalarFieldContainer[int]
    max_num_batched_tokens: int
    max_num_seqs: int
    max_model_len: int
    page_size: int
    num_pages: int
    pages_per_slot: int
    max_logprobs: int
    max_bias_entries: int
    max_stop_tokens: int
    tokens_per_tile: int
    num_cached_tiles: int
    bidirectional_tiles: bool
    cache_groups: _containers.RepeatedCompositeFieldContainer[CacheGroup]
    max_loras: int
    max_cpu_loras: int
    max_lora_rank: int
    def __init__(self, token_buckets: _Optional[_Iterable[int]] = ..., decode_buckets: _Optional[_Iterable[int]] = ..., row_buckets: _Optional[_Iterable[int]] = ..., tile_buckets: _Optional[_Iterable[int]] = ..., max_num_batched_tokens: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., max_model_len: _Optional[int] = ..., page_size: _Optional[int] = ..., num_pages: _Optional[int] = ..., pages_per_slot: _Optional[int] = ..., max_logprobs: _Optional[int] = ..., max_bias_entries: _Optional[int] = ..., max_stop_tokens: _Optional[int] = ..., tokens_per_tile: _Optional[int] = ..., num_cached_tiles: _Optional[int] = ..., bidirectional_tiles: _Optional[bool] = ..., cache_groups: _Optional[_Iterable[_Union[CacheGroup, _Mapping]]] = ..., max_loras: _Optional[int] = ..., max_cpu_loras: _Optional[int] = ..., max_lora_rank: _Optional[int] = ...) -> None: ...

class CacheGroup(_message.Message):
    __slots__ = ("kind", "window", "page_size", "num_tables", "num_pages")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FULL: _ClassVar[CacheGroup.Kind]
        WINDOW: _ClassVar[CacheGroup.Kind]
        RECURRENT: _ClassVar[CacheGroup.Kind]
    FULL: CacheGroup.Kind
    WINDOW: CacheGroup.Kind
    RECURRENT: CacheGroup.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    NUM_TABLES_FIELD_NUMBER: _ClassVar[int]
    NUM_PAGES_FIELD_NUMBER: _ClassVar[int]
    kind: CacheGroup.Kind
    window: int
    page_size: int
    num_tables: int
    num_pages: int
    def __init__(self, kind: _Optional[_Union[CacheGroup.Kind, str]] = ..., window: _Optional[int] = ..., page_size: _Optional[int] = ..., num_tables: _Optional[int] = ..., num_pages: _Optional[int] = ...) -> None: ...
