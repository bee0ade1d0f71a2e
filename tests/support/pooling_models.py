"""Tiny embedding models and rerankers, and the libraries that are their references."""

import atexit
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

from tests.support.models import reference, tiny_model

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 16, "max_model_len": 200}
# Tokens of the tiny tokenizer, which has no "yes".
NO, YES = "no", "ok"
ORIGINAL_RERANKER = {
    "architectures": ["Qwen3ForSequenceClassification"],
    "classifier_from_token": [NO, YES],
    "is_original_qwen3_reranker": True,
}
SCORE_TEMPLATE = (
    "<|im_start|>user\n"
    "{% for role in ('system', 'query', 'document') %}"
    "<{{ role }}>: {{ messages | selectattr('role', 'eq', role) | map(attribute='content')"
    " | first | default('judge') }}\n"
    "{% endfor %}<|im_end|>\n<|im_start|>assistant"
)
_SENTENCE = "the rain in spain stays on the plain, and 7 naïve cats sat there. "
# From one character to several steps' worth of tokens.
TEXTS = [
    (_SENTENCE * 4)[start : start + size] for start, size in enumerate((1, 90, 9, 200, 30, 55))
]


def write_json(path: Path, value) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


def edit_json(path: Path, **changes) -> None:
    write_json(path, json.loads(path.read_text()) | changes)


def _new_folder(name: str) -> Path:
    parent = Path(tempfile.mkdtemp(prefix="podserve-test-"))
    atexit.register(shutil.rmtree, parent, ignore_errors=True)
    return parent / name


@cache
def qwen3_embedding() -> Path:
    """Laid out as Qwen3-Embedding: no head, a tokenizer that adds an end token, and older files."""
    from tokenizers import processors
    from transformers import AutoTokenizer

    base, folder = tiny_model("qwen3"), _new_folder("tiny-embedding")
    reference(base).model.save_pretrained(folder)
    edit_json(folder / "config.json", architectures=["Qwen3ForCausalLM"])
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
    )
    tokenizer.save_pretrained(folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": i, "name": str(i), "path": path, "type": f"sentence_transformers.models.{name}"}
        for i, (name, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    modes = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": 64, **modes})
    prompts = {"prompts": {"query": "Query:", "document": ""}, "default_prompt_name": None}
    write_json(folder / "config_sentence_transformers.json", prompts)
    return folder


@cache
def mean_embedding(*, with_template: bool = False) -> Path:
    """As sentence-transformers saves one today. It has a default prompt, and does not normalize."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    base, folder = _new_folder("base"), _new_folder("tiny-mean")
    ignored = () if with_template else ("*.jinja",)
    shutil.copytree(tiny_model("llama"), base, ignore=shutil.ignore_patterns(*ignored))
    modules = [Transformer(str(base)), Pooling(64, "mean")]
    prompts = {"prompts": {"passage": "text: "}, "default_prompt_name": "passage"}
    model = SentenceTransformer(modules=modules, device="cpu", **prompts)
    model.save(str(folder), create_model_card=False)
    return folder


@cache
def qwen3_classifier() -> Path:
    """A Qwen3ForSequenceClassification with one label."""
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    base, folder = tiny_model("qwen3"), _new_folder("tiny-classifier")
    model = AutoModelForSequenceClassification.from_pretrained(base, num_labels=1)
    with torch.no_grad():
        model.score.weight.normal_(0, 0.2, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return folder


@cache
def cross_encoder() -> Path:
    """A causal model that sentence-transformers saved as a reranker, with its own template."""
    from sentence_transformers import CrossEncoder
    from sentence_transformers.cross_encoder.modules import LogitScore, Transformer

    base, folder = _new_folder("base"), _new_folder("tiny-cross-encoder")
    shutil.copytree(tiny_model("qwen3"), base)
    (base / "chat_template.jinja").write_text(SCORE_TEMPLATE)
    transformer = Transformer(str(base), transformer_task="text-generation")
    no, yes = transformer.tokenizer.convert_tokens_to_ids([NO, YES])
    model = CrossEncoder(modules=[transformer, LogitScore(yes, no)], device="cpu")
    model.save(str(folder), create_model_card=False)
    return folder


@cache
def sentence_transformer(path: Path):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(str(path), device="cpu", local_files_only=True)


@cache
def _base_model(path: Path):
    import torch
    from transformers import AutoModel

    return AutoModel.from_pretrained(path, dtype=torch.float32).eval()


def hidden_states(path: Path, ids):
    """[len(ids), hidden]: transformers' last hidden state."""
    import torch

    with torch.no_grad():
        return _base_model(path)(torch.tensor([list(ids)])).last_hidden_state[0].numpy()
