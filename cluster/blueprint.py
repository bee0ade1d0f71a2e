"""All that the parts of one deployment must agree on, worked out once and before Ray starts."""

import hashlib
import json
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ..protos.handshake import PROTOCOL
from ..protos.handshake_pb2 import Hello
from ..protos.shapes_pb2 import Shapes
from ..worker.config import WorkerConfig
from ..worker.errors import StartError
from ..worker.files import ModelFiles
from ..worker.models.families import read_spec
from ..worker.models.spec import DecoderSpec, ModelSpec
from ..worker.text import decode_text
from .layout import Layout, make_layout
from .settings import Settings
from .shapes import Sizer
from .values import check_sampling_default


@dataclass(frozen=True)
class Blueprint:
    settings: Settings
    files: ModelFiles
    tokenizer_files: ModelFiles
    # config.json as it is.
    config: dict[str, Any]
    # generation_config.json, as --generation-config and --override-generation-config leave it.
    generation_config: dict[str, Any]
    eos_tokens: tuple[int, ...]
    spec: ModelSpec
    layout: Layout
    shapes: Shapes
    # The text of --chat-template.
    chat_template: str | None = None
    # What a user should be told at start.
    notices: tuple[str, ...] = ()

    @property
    def served_names(self) -> list[str]:
        return self.settings.served_model_name or [self.settings.model]

    def hello(self, secret: str) -> Hello:
        return Hello(
            secret=secret,
            protocol=PROTOCOL,
            model=str(self.files),
            shapes=self.shapes,
            settings_digest=self._digest(),
        )

    def worker_config(self, rank: int) -> WorkerConfig:
        """For the worker of a replica whose rank is stage * hosts_per_stage + host."""
        stage, host = divmod(rank, self.layout.hosts_per_stage)
        return WorkerConfig(
            spec=self.spec,
            shapes=self.shapes,
            files=self.files,
            tokenizer_files=self.tokenizer_files,
            eos_tokens=self.eos_tokens,
            device=self.layout.device,
            dtype=self.layout.dtype,
            quantization=self.settings.quantization,
            tensor_parallel_size=self.layout.shards,
            host=host,
            hosts_per_stage=self.layout.hosts_per_stage,
            stage=stage,
            num_stages=self.layout.num_stages,
            enforce_eager=self.settings.enforce_eager,
            check_recompilation=self.settings.check_recompilation,
        )

    def _digest(self) -> str:
        """Of all that a worker is built from, beside the model's name and the shapes."""
        settings = self.settings
        parts = [
            self.config,
            str(self.tokenizer_files),
            self.eos_tokens,
            str(self.layout),
            settings.quantization,
            settings.mm_processor_kwargs,
            settings.enforce_eager,
            settings.check_recompilation,
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def build_blueprint(settings: Settings) -> Blueprint:
    """Raises StartError. The checks that need no download come first."""
    layout = make_layout(settings)
    chat_template = _chat_template(settings.chat_template)
    files, config, spec = read_model(settings)
    if settings.mm_processor_kwargs and spec.vision is None:
        raise StartError(
            f"--mm-processor-kwargs is for images, which {settings.model} cannot take."
        )
    shapes, notices = Sizer(settings, spec, layout).choose()
    if files.offline:
        notices.append(f"The hub could not be asked, so this is the cached {files}.")
    tokenizer_files = files = files.surveyed()
    if settings.tokenizer not in (None, settings.model):
        tokenizer_files = ModelFiles.locate(
            settings.tokenizer, download_dir=settings.download_dir, probe="tokenizer_config.json"
        ).surveyed()
    generation = files.read_json("generation_config.json") or {}
    return Blueprint(
        settings=settings,
        files=files,
        tokenizer_files=tokenizer_files,
        config=config,
        generation_config=_sampling_defaults(generation, settings),
        eos_tokens=_eos_tokens(generation, config, tokenizer_files, spec.decoder.vocab_size),
        spec=spec,
        layout=layout,
        shapes=shapes,
        chat_template=chat_template,
        notices=tuple(notices),
    )


def read_model(settings: Settings) -> tuple[ModelFiles, dict[str, Any], ModelSpec]:
    """Finds the model and reads its config.json, and no other file."""
    files = ModelFiles.locate(settings.model, settings.revision, settings.download_dir)
    config = files.read_json("config.json") or {}
    try:
        spec = read_spec(config)
        _check_sizes(spec.decoder)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartError(f"config.json is not valid: {error}.") from None
    return files, config, spec


def _check_sizes(decoder: DecoderSpec) -> None:
    for field in fields(decoder):
        size = getattr(decoder, field.name)
        if field.type is int and (type(size) is not int or size < 1):
            raise ValueError(f"it makes {field.name} {size!r}")
    if decoder.num_heads % decoder.num_kv_heads:
        raise ValueError(f"{decoder.num_heads} heads cannot share {decoder.num_kv_heads} KV heads")


def _sampling_defaults(generation: dict[str, Any], settings: Settings) -> dict[str, Any]:
    defaults = generation if settings.generation_config == "auto" else {}
    defaults = defaults | settings.override_generation_config
    try:
        for name, value in defaults.items():
            check_sampling_default(name, value)
    except ValueError as error:
        raise StartError(
            f"In generation_config.json, {error}. Set it with --override-generation-config."
        ) from None
    return defaults


def _chat_template(value: str | None) -> str | None:
    """A value with Jinja's braces is a template; any other must name a file."""
    if value is None or "{{" in value or "{%" in value:
        return value
    try:
        text = decode_text(Path(value).expanduser().read_bytes())
    except OSError as error:
        raise StartError(
            f"--chat-template {value!r:.200} is not a Jinja template, nor a file that can be read: "
            f"{error.strerror}."
        ) from None
    except ValueError as error:
        raise StartError(f"Cannot read --chat-template {value}: {error}.") from None
    if not text.strip():
        raise StartError(f"--chat-template {value} is an empty file.")
    return text


def _eos_tokens(
    generation: dict[str, Any], config: dict[str, Any], tokenizer: ModelFiles, vocab_size: int
) -> tuple[int, ...]:
    """The model's end tokens, and the tokenizer's, which a chat model's config may lack."""
    sources = (generation, config, config.get("text_config") or {})
    found = (each.get("eos_token_id") for each in sources)
    named = next((value for value in found if value is not None), None)
    tokens = named if isinstance(named, list) else [] if named is None else [named]
    if not all(type(token) is int for token in tokens):
        raise StartError(f"The model's eos_token_id must be token ids, and is {named!r:.80}.")
    tokens = {*tokens, *_tokenizer_eos(tokenizer)}
    return tuple(sorted(token for token in tokens if 0 <= token < vocab_size))


def _tokenizer_eos(files: ModelFiles) -> list[int]:
    config = files.read_json("tokenizer_config.json") or {}
    eos = config.get("eos_token")
    text = eos.get("content") if isinstance(eos, dict) else eos
    if text is None:
        return []
    added = config.get("added_tokens_decoder") or {}
    ids = [int(index) for index, token in added.items() if token.get("content") == text]
    if ids:
        return ids
    listed = (files.read_json("tokenizer.json") or {}).get("added_tokens") or []
    return [token["id"] for token in listed if token.get("content") == text]
