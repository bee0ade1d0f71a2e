"""The models that speculative decoding works with, and reading its draft model."""

import json
from dataclasses import replace
from typing import cast

from tokenizers import Tokenizer

from ....protos.errors import StartError
from ....protos.urls import without_secrets
from ....worker.files.model_files import ModelFiles
from ....worker.files.tokenizer import read_tokenizer_json
from ....worker.models.registry import read_spec
from ....worker.models.spec import AttentionSpec, ModelSpec
from ....worker.weights.weight_files import WeightFiles
from ..settings import Settings
from .quantization import online_quantization, with_kv_cache_dtype


def locate_draft(settings: Settings) -> ModelFiles | None:
    """Raises StartError."""
    if (name := settings.draft_model) is None:
        return None
    revision = cast("str | None", settings.speculative_config.get("revision"))
    return ModelFiles.locate(name, revision, settings.download_dir)


def with_speculation(settings: Settings, spec: ModelSpec, files: ModelFiles | None) -> ModelSpec:
    """Adds the draft model whose `files` are given. Raises StartError for what cannot work."""
    if not settings.speculative_config:
        return spec
    if spec.pooling:
        raise _refusal("this model generates no text")
    _check_layers(spec, "this model")
    if settings.pipeline_parallel_size > 1:
        raise _refusal(
            "--pipeline-parallel-size keeps several steps in flight, and a draft allows one"
        )
    if files is None:
        return spec
    config = files.read_json("config.json") or {}
    try:
        draft = replace(read_spec(config), vision=None)
        quantization = online_quantization(settings, draft)
    except (StartError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise StartError(f"The draft model {_shown(settings)}: {error}") from None
    _check_layers(draft, "the draft model")
    if quantization != online_quantization(settings, spec):
        raise _refusal("--quantization applies to both models, and only one is quantized already")
    return replace(spec, draft=with_kv_cache_dtype(settings, draft))


def pin_draft(settings: Settings, files: ModelFiles, tokenizer_files: ModelFiles) -> ModelFiles:
    """Raises StartError if a token id means something else to it than to the served model."""
    files = files.pin_small_files()
    own, served = _vocabulary(files), _vocabulary(tokenizer_files)
    # A later model of a family may add special tokens at the end.
    differing = sum(own[id] != served[id] for id in own.keys() & served.keys())
    if differing:
        raise StartError(
            f"The draft model {_shown(settings)} has another vocabulary: {differing:,} token ids "
            f"mean something else in {settings.shown_model}. Use a model of the same family."
        )
    return WeightFiles(files).pinned()


def _vocabulary(files: ModelFiles) -> dict[int, str]:
    tokenizer = Tokenizer.from_str(json.dumps(read_tokenizer_json(files)))
    return {id: token for token, id in tokenizer.get_vocab().items()}


def _check_layers(spec: ModelSpec, what: str) -> None:
    if not all(isinstance(layer.mixer, AttentionSpec) for layer in spec.decoder.layers):
        raise _refusal(
            f"{what} has recurrent layers, whose state cannot take a rejected draft back"
        )


def _refusal(cause: str) -> StartError:
    return StartError(f"--speculative-config does not work here: {cause}. Leave it out.")


def _shown(settings: Settings) -> str:
    return without_secrets(settings.draft_model or "")
