"""Whether a model generates, embeds or scores: by --runner and --convert, or by its own files."""

from collections.abc import Callable
from dataclasses import replace

from ....protos.errors import StartError
from ....worker.files.model_files import ModelFiles
from ....worker.files.tokenizer import load_tokenizer
from ....worker.models.config_values import HfConfig, invalid, unsupported
from ....worker.models.pooling.spec import PoolingSpec
from ....worker.models.registry import read_spec
from ....worker.models.spec import ModelSpec
from ..settings import Settings
from .sentence_transformers import SentenceTransformersFolder, is_sigmoid

_CLASSIFIER = "ForSequenceClassification"
_ENCODER_TYPES = (
    *("bert", "distilbert", "roberta", "xlm-roberta", "camembert", "modernbert", "nomic_bert"),
    *("albert", "deberta", "deberta-v2", "electra", "mpnet", "new", "gte", "t5", "llama_bidirec"),
)
# How many tokens each of vLLM's methods makes a score from.
_METHOD_TOKENS = {"from_2_way_softmax": 2, "no_post_processing": 1}


def read_model_spec(
    settings: Settings,
    files: ModelFiles,
    config: HfConfig,
    tokenizer_files: Callable[[], ModelFiles],
) -> tuple[ModelFiles, ModelSpec]:
    """The files come back with those pinned that tell how the model pools. Raises StartError."""
    converts = settings.convert in ("embed", "classify")
    if settings.runner == "generate":
        if converts:
            raise StartError(f"--convert {settings.convert} needs --runner pooling.")
        return files, read_spec(config)
    is_classifier = any(name.endswith(_CLASSIFIER) for name in config.get("architectures") or ())
    if not (settings.runner == "pooling" or converts or is_classifier or _is_embedder(files)):
        return files, read_spec(config)

    _check_causal(config)
    spec = read_spec(as_generative(config))
    folder = SentenceTransformersFolder(files)
    if config.get("classifier_from_token") and settings.convert != "embed":
        tokens = _classifier_tokens(config, tokenizer_files())
        pooling = PoolingSpec("classify", "last", _uses_sigmoid(config), tokens)
    else:
        scores = is_classifier and settings.convert != "embed"
        pooling = _converted(settings, folder.read_pooling(_score_head(config) if scores else None))
    if not all(0 <= token < spec.decoder.vocab_size for token in pooling.classifier_tokens):
        raise StartError(
            f"The classifier's tokens {list(pooling.classifier_tokens)} are not all in the "
            f"vocabulary of {spec.decoder.vocab_size}."
        )
    # Only text is pooled, so an image encoder is not loaded.
    return files.pin_files(folder.file_names()), replace(spec, vision=None, pooling=pooling)


def _is_embedder(files: ModelFiles) -> bool:
    """A cached model that generates must start without the hub, though it lacks modules.json."""
    if files.snapshot and files.offline:
        files = replace(files, snapshot=replace(files.snapshot, cache_only=True))
    return SentenceTransformersFolder(files).has("Pooling")


def _check_causal(config: HfConfig) -> None:
    if config.get("model_type") in _ENCODER_TYPES:
        cause = f"the model type {config['model_type']!r}"
    elif config.get("is_causal") is False:
        cause = "is_causal=False of config.json"
    elif config.get("use_bidirectional_attention"):
        cause = "use_bidirectional_attention of config.json"
    elif "AutoModel" in (config.get("auto_map") or {}):
        raise unsupported(
            "the model's own code, which auto_map of config.json names",
            "Such code often turns on bidirectional attention. If this model's is causal, use "
            """--hf-overrides '{"auto_map": null}'.""",
        )
    else:
        return
    raise unsupported(
        f"bidirectional attention, which {cause} calls for",
        "Use a causal model, such as Qwen3-Embedding or Qwen3-Reranker.",
    )


def as_generative(config: HfConfig) -> HfConfig:
    """A classifier has the same layers as the model that generates."""
    names = config.get("architectures") or ()
    return {**config, "architectures": [name.replace(_CLASSIFIER, "ForCausalLM") for name in names]}


def _uses_sigmoid(config: HfConfig) -> bool:
    named = (config.get("sentence_transformers") or {}).get("activation_fn")
    return is_sigmoid(named or config.get("sbert_ce_default_activation_function"))


def _converted(settings: Settings, own: PoolingSpec | None) -> PoolingSpec:
    """`own` is what the model's files say."""
    if own and settings.convert in ("auto", "none", own.task):
        return own
    if settings.convert == "none":
        raise StartError(f"{settings.shown_model} is made to generate text. Use --convert embed.")
    if settings.convert == "classify":
        raise StartError(
            "--convert classify needs a score head, which this model lacks. Name the tokens whose "
            """logits make the score, as in --hf-overrides '{"classifier_from_token": ["no", """
            """"yes"], "method": "from_2_way_softmax"}'."""
        )
    return PoolingSpec("embed")


def _score_head(config: HfConfig) -> PoolingSpec:
    # transformers writes no labels for its default of two.
    labels = config.get("num_labels") or len(config.get("id2label") or ()) or 2
    if labels != 1:
        raise unsupported(f"a classifier with {labels} labels", "A score needs exactly one.")
    return PoolingSpec("classify", "last", _uses_sigmoid(config))


def _classifier_tokens(config: HfConfig, tokenizer_files: ModelFiles) -> tuple[int, ...]:
    names = config["classifier_from_token"]
    is_qwen3 = config.get("is_original_qwen3_reranker")
    method = "from_2_way_softmax" if is_qwen3 else config.get("method")
    if method not in _METHOD_TOKENS:
        raise invalid(
            "classifier_from_token needs is_original_qwen3_reranker, or a method of "
            f"{' or '.join(_METHOD_TOKENS)}"
        )
    if not isinstance(names, list) or len(names) != _METHOD_TOKENS[method]:
        raise invalid(
            f"for {method}, classifier_from_token must be a list of {_METHOD_TOKENS[method]}"
        )
    vocabulary = load_tokenizer(tokenizer_files.small_files()).get_vocab()
    if missing := [name for name in names if name not in vocabulary]:
        raise invalid(f"{missing[0]!r:.80} of classifier_from_token is no token of the tokenizer")
    return tuple(vocabulary[name] for name in names)
