"""The fingerprint in a row's id: a digest of each file and setting that shaped the row's answer.

Each digest follows a capital letter that says what it is of, so an error can name what differs,
and a row leaves out what did not apply to it. Outputs store these, so what a letter covers can
never change. A new setting takes a new letter.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import Any, Self

from ....protos.engine_state_pb2 import EngineState, LoraAdapter
from ....worker.files.model_files import VOCABULARY_FILES, ModelFiles
from ....worker.files.serialization import deserialize_files
from ....worker.models.pooling.spec import PoolingSpec
from ...config.engine import EngineConfig
from ..inputs.requests import RESPONSES_URL, BatchRequest
from .answers import ended_with_length, token_counts
from .model_digest import model_digest_v1, weights_digest

_NAMES = {
    "W": "the model (its weights or their version, config.json or --revision)",
    "A": "the adapter of some rows",
    "T": "the tokenizer (--tokenizer)",
    "C": "the chat template (--chat-template, --default-chat-template-kwargs)",
    "G": "the sampling defaults or end tokens (--generation-config, --override-generation-config), "
    "or --logprobs-mode",
    "D": "the dtype (--dtype, --kv-cache-dtype)",
    "Q": "the quantization (--quantization)",
    "S": "the seed (--seed)",
    "R": "the reasoning parser (--reasoning-parser)",
    "I": "the image processor (--mm-processor-kwargs)",
    "E": "the pooling (--runner, --convert, or the model's sentence-transformers files)",
    "P": "the tool call parser (--tool-call-parser)",
    "M": "the maximum length (--max-model-len), which cut some rows short",
    "L": "the limits on requests",
}
_DIGEST = re.compile(r"([A-Z])([0-9a-f]+)")
_TEMPLATE_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/default.jinja",
    "additional_chat_templates/tool_use.jinja",
)
# What transformers writes beside the settings of a config.
_PROVENANCE = ("transformers_version", "_from_model_config", "_name_or_path")


@dataclass(frozen=True)
class Fingerprint:
    # By letter, in hex.
    digests: dict[str, str]
    max_model_len: int
    # What rows of version 1 hold in place of a fingerprint. It is read only if there are some.
    model_v1: Callable[[], str]
    # By name: the digest under the letter A, which only the rows of that adapter have.
    adapters: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, engine_config: EngineConfig, state: EngineState | None = None) -> Self:
        """Replicas, parallel sizes, the TPU type and the scheduler's settings change no answer.

        `state` has the weights and adapters, if they may have changed since the launch.
        """
        settings, shapes = engine_config.settings, engine_config.shapes
        state = state or engine_config.initial_state()
        files = deserialize_files(state.weights.files)
        adapters = {adapter.name: _adapter(adapter) for adapter in state.loras}
        mode = [] if settings.logprobs_mode == "raw_logprobs" else [settings.logprobs_mode]
        template = engine_config.chat_template or [
            *map(_templates, _template_sources(engine_config))
        ]
        variables = settings.default_chat_template_kwargs
        dtype = engine_config.parallel_config.dtype
        kv_dtype = engine_config.kv_cache_dtype
        covered = {
            "W": [weights_digest(files), _without_provenance(engine_config.hf_config)],
            "T": _tokenizer(engine_config.tokenizer_files),
            "C": [template, variables] if variables else template,
            "G": [
                _without_provenance(engine_config.generation_config),
                engine_config.eos_tokens,
                *mode,
            ],
            "D": dtype if kv_dtype == dtype else [dtype, kv_dtype],
            "Q": settings.quantization,
            "S": settings.seed,
            "R": settings.reasoning_parser,
            "I": _image_processor(engine_config) if engine_config.spec.has_processor else None,
            "E": _pooling(engine_config.spec.pooling),
            "P": settings.tool_call_parser,
            "M": shapes.max_model_len,
            "L": [
                engine_config.served_names,
                shapes.max_logprobs,
                shapes.num_cached_tiles,
                {"image": 0} if settings.language_model_only else settings.limit_mm_per_prompt,
                settings.allowed_media_domains,
                *sorted(adapters.values()),
            ],
        }
        digests = {
            letter: _sha256(json.dumps(value, sort_keys=True).encode())[
                : 12 if letter == "W" else 6
            ]
            for letter, value in covered.items()
        }
        model_v1 = cache(partial(model_digest_v1, files, settings.quantization, settings.model))
        return cls(digests, shapes.max_model_len, model_v1, adapters)

    def for_answer(self, request: BatchRequest, status: int, body: dict[str, Any]) -> str:
        """An error gets every digest, since any setting may have caused it."""
        applies = {}
        if status == 200:
            applies = {
                "P": bool(request.body.get("tools")),
                "M": self._may_be_cut_by_context(request, body),
                "L": False,
            }
        digests = self.digests
        if adapter := self.adapters.get(str(request.body.get("model"))):
            digests = digests | {"A": adapter}
        return "".join(
            letter + digest for letter, digest in digests.items() if applies.get(letter, True)
        )

    def differences(self, stored: str) -> list[str]:
        """In words, what was otherwise when a row got the fingerprint `stored`."""
        return [
            _NAMES.get(letter, "a setting of a later release")
            for letter, digest in _DIGEST.findall(stored)
            if digest
            not in (self.adapters.values() if letter == "A" else [self.digests.get(letter)])
        ]

    def _may_be_cut_by_context(self, request: BatchRequest, body: dict[str, Any]) -> bool:
        is_full = sum(token_counts(body)) >= self.max_model_len and ended_with_length(body)
        asked = request.body
        truncates = request.url == RESPONSES_URL and asked.get("truncation") == "auto"
        return is_full or truncates or asked.get("truncate_prompt_tokens") == -1


def _adapter(adapter: LoraAdapter) -> str:
    return _sha256(adapter.digest + adapter.name.encode())[:12]


def _tokenizer(files: ModelFiles) -> list[Any]:
    folder = files.small_files()
    config = (files.read_json("tokenizer_config.json") or {}) | {"chat_template": None}
    # Only files that are used: the hub's cache may hold others on one machine, and not on the next.
    names = ["tokenizer.json"] if (folder / "tokenizer.json").exists() else [*VOCABULARY_FILES]
    names += ["special_tokens_map.json", "added_tokens.json"]
    names += [Path(name).name for name in config.get("fast_tokenizer_files") or ()]
    return [config, _file_digests(folder, names)]


def _template_sources(engine_config: EngineConfig) -> list[ModelFiles]:
    """A vision model's processor has a template of its own, which stays with the model."""
    return [
        engine_config.tokenizer_files,
        *([engine_config.files] if engine_config.spec.has_processor else []),
    ]


def _templates(files: ModelFiles) -> list[Any]:
    config = files.read_json("tokenizer_config.json") or {}
    return [config.get("chat_template"), _file_digests(files.small_files(), _TEMPLATE_FILES)]


def _image_processor(engine_config: EngineConfig) -> list[Any]:
    configs = map(
        engine_config.files.read_json, ("preprocessor_config.json", "processor_config.json")
    )
    return [*configs, engine_config.settings.mm_processor_kwargs]


def _pooling(spec: PoolingSpec | None) -> list[Any] | None:
    if spec is None:
        return None
    head = [spec.task, spec.pooling_type, spec.use_activation, spec.classifier_tokens]
    return [*head, spec.default_prompt, spec.dimensions, spec.max_seq_length, spec.message_format]


def _without_provenance(config: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in _PROVENANCE}


def _file_digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    found = (name for name in names if (folder / name).exists())
    return {name: _sha256((folder / name).read_bytes()) for name in found}


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
