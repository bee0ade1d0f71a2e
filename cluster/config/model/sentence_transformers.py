"""Reads the files of a sentence-transformers model, and refuses what is not implemented."""

from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, PositiveInt, TypeAdapter, ValidationError

from ....protos.errors import StartError
from ....worker.files.model_files import ModelFiles
from ....worker.models.config_values import unsupported
from ....worker.models.pooling.spec import PoolingSpec

_MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
_TRANSFORMER_FILE = "sentence_bert_config.json"

_PIPELINES = (
    ["Transformer"],
    ["Transformer", "Pooling"],
    ["Transformer", "Pooling", "Normalize"],
    ["Transformer", "LogitScore"],
)
# Older versions wrote a boolean for each mode.
_MODE_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


class _Module(BaseModel):
    type: str
    path: str = ""

    @property
    def name(self) -> str:
        """The library's classes have moved between its packages."""
        is_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_own else self.type

    @property
    def config_file(self) -> str:
        return f"{self.path}/config.json"


class _ModelConfig(BaseModel):
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None

    @property
    def default_prompt(self) -> str:
        return (self.prompts or {}).get(self.default_prompt_name or "") or ""


class _TransformerConfig(BaseModel):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    processing_kwargs: dict[str, Any] | None = None
    modality_config: dict[str, dict[str, Any]] | None = None

    @property
    def message_format(self) -> Literal["flat", "structured"] | None:
        if (message := (self.modality_config or {}).get("message")) is None:
            return None
        return "structured" if message.get("format") == "structured" else "flat"


class _PoolingConfig(BaseModel, extra="allow"):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True

    @property
    def modes(self) -> list[str]:
        if self.pooling_mode:
            return [self.pooling_mode] if isinstance(self.pooling_mode, str) else self.pooling_mode
        return [mode for key, mode in _MODE_KEYS.items() if getattr(self, key, False)] or ["mean"]


class _LogitScoreConfig(BaseModel):
    true_token_id: int
    false_token_id: int | None = None


class SentenceTransformersFolder:
    """The modules that modules.json lists. A model without that file has none."""

    def __init__(self, files: ModelFiles) -> None:
        self._files = files
        self._modules = self._read(_MODULES_FILE, list[_Module], "[]")
        for module in self._modules:
            if module.path.startswith("/") or ".." in module.path.split("/"):
                raise StartError(f"modules.json names {module.path!r:.80}, outside its folder.")

    def has(self, name: str) -> bool:
        return any(module.name == name for module in self._modules)

    def file_names(self) -> list[str]:
        """All that decide the model's results."""
        if not self._modules:
            return [_MODULES_FILE]
        configs = [module.config_file for module in self._modules if module.path]
        return [_MODULES_FILE, _MODEL_FILE, _TRANSFORMER_FILE, *configs]

    def read_pooling(self, classifier: PoolingSpec | None) -> PoolingSpec | None:
        """`classifier` is what config.json makes of a model with a score head.

        None if the model neither embeds nor scores. Raises StartError.
        """
        if not self._modules:
            return classifier
        self._check_modules()
        model = self._read(_MODEL_FILE, _ModelConfig, "{}")
        if self.has("Pooling"):
            spec = self._read_embedder(self._modules[1].config_file, model)
        elif self.has("LogitScore"):
            spec = self._read_scorer(self._modules[1].config_file)
        elif classifier:
            spec = classifier
        else:
            return None
        if spec.task == "classify" and model.activation_fn:
            spec = replace(spec, use_activation=is_sigmoid(model.activation_fn))
        transformer = self._read(_TRANSFORMER_FILE, _TransformerConfig, "{}")
        for key in ("do_lower_case", "processing_kwargs"):
            if value := getattr(transformer, key):
                raise unsupported(f"{key}={value!r:.80} of {_TRANSFORMER_FILE}")
        return replace(
            spec,
            default_prompt=model.default_prompt,
            max_seq_length=transformer.max_seq_length,
            message_format=transformer.message_format,
        )

    def _check_modules(self) -> None:
        names = [module.name for module in self._modules]
        if names not in _PIPELINES:
            unknown = [name for name in names if not any(name in each for each in _PIPELINES)]
            raise unsupported(
                f"the sentence-transformers module {', '.join(unknown or names):.200} in "
                f"{_MODULES_FILE}",
                "Supported: Transformer, then Pooling with or without Normalize, or LogitScore.",
            )
        if path := self._modules[0].path:
            raise unsupported(f"a Transformer module in the subfolder {path!r:.80}")

    def _read_embedder(self, name: str, model: _ModelConfig) -> PoolingSpec:
        pooling = self._read(name, _PoolingConfig)
        if pooling.modes not in (["lasttoken"], ["mean"]):
            raise unsupported(
                f"the pooling mode {' with '.join(pooling.modes):.80} of {name}",
                "Supported: lasttoken and mean.",
            )
        is_mean = pooling.modes == ["mean"]
        if is_mean and not pooling.include_prompt:
            raise unsupported(f"mean pooling with include_prompt=false of {name}")
        return PoolingSpec(
            "embed",
            "mean" if is_mean else "last",
            use_activation=self.has("Normalize"),
            dimensions=model.truncate_dim,
        )

    def _read_scorer(self, name: str) -> PoolingSpec:
        score = self._read(name, _LogitScoreConfig)
        tokens = (score.false_token_id, score.true_token_id)
        return PoolingSpec("classify", classifier_tokens=tuple(t for t in tokens if t is not None))

    def _read[Config](self, name: str, schema: type[Config], default: str | None = None) -> Config:
        text = self._files.read_text(name)
        text = default if text is None else text
        if text is None:
            raise StartError(f"{self._files} lacks {name}, which {_MODULES_FILE} calls for.")
        try:
            return TypeAdapter(schema).validate_json(text)
        except ValidationError as error:
            first = error.errors()[0]
            cause = ": ".join([*map(str, first["loc"]), first["msg"]])
            raise StartError(f"{name} of {self._files} is not valid: {cause}.") from None


def is_sigmoid(activation: str | None) -> bool:
    """For the class that a cross-encoder names as its activation. False stands for Identity."""
    name = (activation or "Sigmoid").rpartition(".")[2]
    if name not in ("Sigmoid", "Identity"):
        raise unsupported(f"the activation {activation!r:.80}", "Supported: Sigmoid and Identity.")
    return name == "Sigmoid"
