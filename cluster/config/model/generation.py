"""A model's defaults for generation. Each that changes the output is honoured or refused."""

from collections.abc import Mapping
from typing import Any

from ....protos.errors import StartError
from ....protos.shapes_pb2 import Shapes
from ....worker.files.model_files import VOCABULARY_FILES, ModelFiles
from ....worker.files.tokenizer import load_tokenizer
from ..settings import Settings
from ..values import SAMPLING_DEFAULTS, check_sampling_default

# Keys of transformers' GenerationConfig that are not implemented, each with the values at which it
# has no effect. Null has none either.
UNIMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "num_beams": (1,),
    "num_return_sequences": (1,),
    "penalty_alpha": (0,),
    "dola_layers": (),
    "constraints": (),
    "force_words_ids": (),
    "guidance_scale": (1,),
    "top_h": (),
    "typical_p": (1,),
    "epsilon_cutoff": (0,),
    "eta_cutoff": (0,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "sequence_bias": ([], {}),
    "begin_suppress_tokens": ([],),
    "forced_bos_token_id": (),
    "force_bos_token_to_be_generated": (False,),
    "forced_eos_token_id": (),
    "stop_strings": ([],),
    "max_time": (),
    "token_healing": (False,),
    "watermarking_config": (),
    "is_assistant": (False,),
}
# Older versions of transformers wrote this default of theirs into config.json.
_OLD_MAX_LENGTH = 20


class GenerationConfig:
    """generation_config.json, or without one config.json, as transformers chooses."""

    def __init__(self, files: ModelFiles, config: Mapping[str, Any]) -> None:
        self._from_config = _without_nulls(config.get("text_config") or {}) | _without_nulls(config)
        own = files.read_json("generation_config.json")
        self._source = "config.json" if own is None else "generation_config.json"
        self._values = dict(self._from_config) if own is None else _without_nulls(own)
        if own is None and self._values.get("max_length") == _OLD_MAX_LENGTH:
            del self._values["max_length"]

    def eos_tokens(self, tokenizer_files: ModelFiles, vocab_size: int) -> tuple[int, ...]:
        """The model's end tokens, and the tokenizer's, which a chat model's config may lack."""
        tokens = self._model_eos_tokens()
        if any(map(tokenizer_files.exists, ("tokenizer.json", *VOCABULARY_FILES))):
            tokens.append(load_tokenizer(tokenizer_files.small_files()).eos_token_id)
        return tuple(sorted({t for t in tokens if t is not None and 0 <= t < vocab_size}))

    def sampling_defaults(
        self, settings: Settings, shapes: Shapes, vocab_size: int
    ) -> dict[str, Any]:
        """Those of SAMPLING_DEFAULTS that are set, by the model or by the flags."""
        values = dict(self._values) if settings.generation_config == "auto" else {}
        if values.get("do_sample") is False:
            values["temperature"] = 0
        values = _without_nulls(values | settings.override_generation_config)
        if unimplemented := _unimplemented(values, shapes.max_model_len):
            listed = ", ".join(f"{name}={values[name]!r:.60}" for name in unimplemented)
            raise StartError(
                f"podserve does not implement {listed} of {self._source}. Use --generation-config "
                "vllm to serve without the model's defaults, and --override-generation-config for "
                "those that you want."
            )
        defaults = {name: values[name] for name in SAMPLING_DEFAULTS if name in values}
        try:
            for name, value in defaults.items():
                check_sampling_default(name, value)
        except ValueError as error:
            raise StartError(
                f"In {self._source}, {error}. Set it with --override-generation-config."
            ) from None
        # transformers bans no end token as a bad word, and skips ids outside the vocabulary.
        banned = {word[0] for word in values.get("bad_words_ids", ())}
        banned -= set(self._model_eos_tokens())
        banned = {t for t in (*banned, *defaults.pop("suppress_tokens", ())) if 0 <= t < vocab_size}
        if len(banned) > (limit := min(shapes.max_bias_entries, vocab_size - 1)):
            raise StartError(
                f"suppress_tokens and bad_words_ids name {len(banned):,} tokens, and the limit is "
                f"{limit:,}. Name fewer with --override-generation-config, or use "
                "--generation-config vllm."
            )
        return defaults | ({"suppress_tokens": sorted(banned)} if banned else {})

    def _model_eos_tokens(self) -> list[int]:
        named = (self._from_config | self._values).get("eos_token_id", [])
        tokens = list(named) if isinstance(named, list) else [named]
        if not all(type(token) is int for token in tokens):
            raise StartError(f"The model's eos_token_id must be token ids, and is {named!r:.80}.")
        return tokens


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _unimplemented(values: Mapping[str, Any], context: int) -> list[str]:
    """The keys that would change transformers' output, and not podserve's."""
    found = [n for n, inert in UNIMPLEMENTED.items() if n in values and values[n] not in inert]
    # These two lengths include the prompt, and give way to the counts of new tokens.
    longest, shortest = values.get("max_length", context), values.get("min_length", 0)
    if "max_new_tokens" not in values and not (type(longest) is int and longest >= context):
        found.append("max_length")
    if "min_new_tokens" not in values and shortest not in (0, 1):
        found.append("min_length")
    words = values.get("bad_words_ids", [])
    if not isinstance(words, list) or not all(map(_is_one_token, words)):
        found.append("bad_words_ids")
    if values.get("cache_implementation") == "quantized":
        found.append("cache_implementation")
    if not isinstance(values.get("do_sample", True), bool):
        found.append("do_sample")
    return found


def _is_one_token(word: Any) -> bool:
    return isinstance(word, list) and len(word) == 1 and type(word[0]) is int
