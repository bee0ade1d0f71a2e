"""All that the parts of one deployment must agree on, worked out once and before Ray starts."""

import hashlib
import json
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from ...protos.engine_state_pb2 import EngineState, LoraAdapter, Weights
from ...protos.errors import StartError
from ...protos.handshake import PROTOCOL
from ...protos.handshake_pb2 import Hello
from ...protos.shapes_pb2 import Shapes
from ...protos.urls import without_secrets
from ...worker.backend.compilation.cache import CompileCacheConfig
from ...worker.config import WorkerConfig
from ...worker.files.model_files import VOCABULARY_FILES, ModelFiles
from ...worker.files.serialization import deserialize_files, serialize_files
from ...worker.files.text import decode_text
from ...worker.lora.adapter import read_adapter
from ...worker.models.overrides import with_overrides
from ...worker.models.spec import ModelSpec
from ...worker.weights.weight_files import WeightFiles
from .compile_cache import make_compile_cache_config
from .ingresses import ingress_replicas
from .model.generation import GenerationConfig
from .model.pooling import read_model_spec
from .model.quantization import kv_cache_dtype, online_quantization, with_kv_cache_dtype
from .model.speculation import locate_draft, pin_draft, with_speculation
from .parallel import ParallelConfig, make_parallel_config
from .settings import Settings
from .sizing.shapes import Sizer

# What vLLM and SGLang call the weights that a server starts with.
FIRST_WEIGHT_VERSION = "default"


@dataclass(frozen=True)
class EngineConfig:
    settings: Settings
    files: ModelFiles
    tokenizer_files: ModelFiles
    # config.json, with --hf-overrides.
    hf_config: dict[str, Any]
    # The model's sampling defaults, as --generation-config and --override-generation-config leave
    # them. Its keys are among values.SAMPLING_DEFAULTS.
    generation_config: dict[str, Any]
    eos_tokens: tuple[int, ...]
    spec: ModelSpec
    parallel_config: ParallelConfig
    shapes: Shapes
    # The text of --chat-template.
    chat_template: str | None = None
    # None with --no-compile-cache.
    compile_cache: CompileCacheConfig | None = None
    # What a user should be told at start.
    notices: tuple[str, ...] = ()
    # Those of --lora-modules.
    loras: tuple[LoraAdapter, ...] = ()
    # Those of `spec.draft`.
    draft_files: ModelFiles | None = None

    @property
    def served_names(self) -> list[str]:
        return self.settings.served_names

    @property
    def kv_cache_dtype(self) -> str:
        return kv_cache_dtype(self.settings, self.parallel_config)

    @property
    def ingress_replicas(self) -> int:
        return ingress_replicas(self.settings, self.parallel_config)

    def initial_state(self) -> EngineState:
        weights = Weights(version=FIRST_WEIGHT_VERSION, files=serialize_files(self.files))
        return EngineState(revision=1, weights=weights, loras=self.loras)

    def hello(self, secret: str) -> Hello:
        return Hello(
            secret=secret,
            protocol=PROTOCOL,
            model=str(self.files),
            shapes=self.shapes,
            settings_digest=self._digest(),
        )

    def worker_config(self, rank: int, weights: Weights | None = None) -> WorkerConfig:
        """For the worker of a replica whose rank is stage * hosts_per_stage + host.

        It starts on `weights`, or else on those of the launch.
        """
        parallel = self.parallel_config
        return WorkerConfig(
            spec=self.spec,
            shapes=self.shapes,
            files=deserialize_files(weights.files) if weights else self.files,
            weights_id=weights.id if weights else 0,
            draft_files=self.draft_files,
            logprobs_mode=self.settings.logprobs_mode,
            tokenizer_files=self.tokenizer_files,
            eos_tokens=self.eos_tokens,
            device=parallel.device,
            tpu=parallel.target,
            dtype=parallel.dtype,
            quantization=online_quantization(self.settings, self.spec),
            tensor_parallel_size=parallel.shards,
            expert_parallel=parallel.expert_parallel,
            hosts_per_stage=parallel.hosts_per_stage,
            stage=rank // parallel.hosts_per_stage,
            num_stages=parallel.num_stages,
            enforce_eager=self.settings.enforce_eager,
            check_recompilation=self.settings.check_recompilation,
            compile_cache=self.compile_cache,
        )

    def _digest(self) -> str:
        """Of all that a worker is built from, beside the model's name and the shapes."""
        settings, draft = self.settings, self.draft_files
        parts = [
            self.hf_config,
            str(self.spec.pooling),
            str(self.tokenizer_files),
            [(pin.name, pin.digest) for pin in (*self.files.pins, *self.tokenizer_files.pins)],
            self.eos_tokens,
            str(self.parallel_config),
            settings.quantization,
            settings.kv_cache_dtype,
            settings.mm_processor_kwargs,
            settings.logprobs_mode,
            settings.enforce_eager,
            settings.check_recompilation,
            draft and [str(draft), *(pin.digest for pin in draft.pins)],
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def build_engine_config(settings: Settings) -> EngineConfig:
    """Raises StartError. The checks that need no download come first."""
    parallel_config = make_parallel_config(settings)
    chat_template = _chat_template(settings.chat_template)
    compile_cache = make_compile_cache_config(settings)
    draft_files = locate_draft(settings)
    files, config, spec = read_model(settings, draft_files)
    if settings.mm_processor_kwargs and not spec.has_processor:
        raise StartError(
            f"--mm-processor-kwargs is for images, which {settings.shown_model} cannot take."
        )
    files = files.pin_small_files()
    weights = WeightFiles(files)
    spec = _untie_own_head(spec, weights)
    shapes, notices = Sizer(settings, spec, parallel_config).choose()
    if files.offline:
        notices.append(f"The hub could not be asked, so this is the cached {files}.")
    generation, vocab_size = GenerationConfig(files, config), spec.decoder.vocab_size
    defaults = {} if spec.pooling else generation.sampling_defaults(settings, shapes, vocab_size)
    tokenizer_files = _tokenizer_files(settings, files)
    return EngineConfig(
        settings=settings,
        files=weights.pinned(),
        tokenizer_files=tokenizer_files,
        hf_config=config,
        generation_config=defaults,
        eos_tokens=generation.eos_tokens(tokenizer_files, vocab_size),
        spec=spec,
        parallel_config=parallel_config,
        shapes=shapes,
        chat_template=chat_template,
        compile_cache=compile_cache,
        notices=tuple(notices),
        loras=tuple(read_lora(settings, spec, m.name, m.path) for m in settings.lora_modules),
        draft_files=draft_files and pin_draft(settings, draft_files, tokenizer_files),
    )


def read_lora(settings: Settings, spec: ModelSpec, name: str, location: str) -> LoraAdapter:
    """Checks an adapter against the model, and pins its files. Raises StartError."""
    if name in settings.served_names:
        raise StartError(f"{name!r} is a name of the base model. Give the adapter another.")
    return read_adapter(name, location, spec, settings.max_lora_rank, settings.download_dir)


def read_model(
    settings: Settings, draft_files: ModelFiles | None = None
) -> tuple[ModelFiles, dict[str, Any], ModelSpec]:
    """Finds the model and reads its config.json, and the files that tell whether it pools."""
    files = ModelFiles.locate(settings.model, settings.revision, settings.download_dir)
    config = files.read_json("config.json") or {}
    try:
        config = with_overrides(config, settings.hf_overrides)
        tokenizer_files = partial(_tokenizer_files, settings, files)
        files, spec = read_model_spec(settings, files, config, tokenizer_files)
        files = replace(files, weights_name=weights_name(config))
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartError(f"config.json is not valid: {error}.") from None
    if not settings.takes_images:
        spec = replace(spec, vision=None, skipped_vision=spec.vision)
    spec = with_speculation(settings, spec, draft_files or locate_draft(settings))
    return files, config, with_kv_cache_dtype(settings, spec)


def weights_name(config: dict[str, Any]) -> str | None:
    """The file or index that config.json names in place of the usual ones. Raises ValueError."""
    name = config.get("transformers_weights")
    if name is None:
        return None
    is_safetensors = str(name).endswith((".safetensors", ".safetensors.index.json"))
    if not is_safetensors or name.startswith("/") or ".." in name.split("/"):
        raise ValueError(f"transformers_weights={name!r:.80} names no safetensors in its folder")
    return name


def _untie_own_head(spec: ModelSpec, weights: WeightFiles) -> ModelSpec:
    """transformers uses a head that differs from the embedding, whatever config.json says."""
    decoder = spec.decoder
    if spec.pooling or not decoder.tied_embeddings or not weights.has_own_head(decoder):
        return spec
    return replace(spec, decoder=replace(decoder, tied_embeddings=False))


def _tokenizer_files(settings: Settings, model: ModelFiles) -> ModelFiles:
    if settings.tokenizer is None or settings.tokenizer == settings.model:
        return model
    probes = ("tokenizer_config.json", "tokenizer.json", *VOCABULARY_FILES)
    return ModelFiles.locate(
        settings.tokenizer, None, settings.download_dir, probes
    ).pin_small_files()


def _chat_template(value: str | None) -> str | None:
    """A value with Jinja's braces is a template; any other must name a file."""
    if value is None or "{{" in value or "{%" in value:
        return value
    try:
        text = decode_text(Path(value).expanduser().read_bytes())
    except OSError as error:
        raise StartError(
            f"--chat-template {without_secrets(value)!r:.200} is not a Jinja template, nor a file "
            f"that can be read: {error.strerror}."
        ) from None
    except ValueError as error:
        raise StartError(f"Cannot read --chat-template {value}: {error}.") from None
    if not text.strip():
        raise StartError(f"--chat-template {value} is an empty file.")
    return text
