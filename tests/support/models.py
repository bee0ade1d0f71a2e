"""Tiny random checkpoints of each family, and transformers as the reference for any model."""

import atexit
import copy
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# For processes that compile only tiny models, where LLVM's optimizer would take most of the time.
UNOPTIMIZED = {"XLA_FLAGS": "--xla_backend_optimization_level=0"}
_EXPERTS = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 48}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
_MULTIPLIERS = {"attention_multiplier": 0.2, "residual_multiplier": 0.7}
_MULTIPLIERS |= {"embedding_multiplier": 3.0, "logits_scaling": 0.8}
# Windows that divide no page.
QWEN_WINDOWS = {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}
_GEMMA = {"head_dim": 16, "sliding_window": 11, "num_hidden_layers": 3}
_GEMMA |= {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}
_GEMMA4 = _GEMMA | {"hidden_size_per_layer_input": 0, "global_head_dim": 32}
_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
_QWEN3_5 = {"head_dim": 32, "num_hidden_layers": 3, "full_attention_interval": 2}
_QWEN3_5 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_QWEN3_5 |= {"linear_key_head_dim": 16, "linear_value_head_dim": 8}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
GEMMA4_EXPERTS |= {"moe_intermediate_size": 32}
# Its width is three blocks of MXFP4, and its limit clamps a third of the values.
_GPT_OSS = {"head_dim": 16, "sliding_window": 11, "num_local_experts": 6, "num_experts_per_tok": 2}
_GPT_OSS |= {"swiglu_limit": 1.5, "max_position_embeddings": 131072}
# What each family's tiny model has beside the sizes of all.
FAMILIES = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {"head_dim": 32},
    "mixtral": _EXPERTS,
    "qwen2_moe": _QWEN_EXPERTS | {"shared_expert_intermediate_size": 40, "decoder_sparse_step": 2},
    "qwen3_moe": _QWEN_EXPERTS | {"head_dim": 32, "norm_topk_prob": True},
    "granitemoe": _EXPERTS | _MULTIPLIERS,
    "granitemoeshared": _EXPERTS | _MULTIPLIERS | {"shared_intermediate_size": 40},
    "gemma3_text": _GEMMA | {"query_pre_attn_scalar": 24},
    "gemma4_text": _GEMMA4 | {"final_logit_softcapping": 5.0},
    "gpt_oss": _GPT_OSS,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5 | _QWEN_EXPERTS | {"shared_expert_intermediate_size": 40},
}

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TINY = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}


def tiny_model(family="llama", *, max_shard_size="1GB", **config) -> Path:
    """A folder with random weights, a byte-level tokenizer and a chat template. Do not edit it."""
    return _tiny_model(family, max_shard_size, json.dumps(config, sort_keys=True))


@cache
def _tiny_model(family, max_shard_size, overrides) -> Path:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        family, **(_TINY | FAMILIES.get(family, {}) | json.loads(overrides))
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config)
        # transformers starts biases at 0 and norms at 1, which would hide their absence, and its
        # small matrices give every position the same flat distribution.
        for name, parameter in model.named_parameters():
            if "norm" in name or name.endswith("scale"):
                parameter.uniform_(0.5, 1.5)
            elif name.endswith("sinks"):
                parameter.uniform_(0, 4)
            elif name.endswith("A_log"):
                # Some heads remember hundreds of tokens.
                parameter.uniform_(-6, 0)
            else:
                parameter.normal_(0, 1.5 * config.hidden_size**-0.5)
        for name, buffer in model.named_buffers():
            if name.endswith("layer_scalar"):
                buffer.uniform_(0.5, 1.5)
    folder = Path(tempfile.mkdtemp(prefix="podserve-test-")) / f"tiny-{family}"
    atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
    model.save_pretrained(folder, max_shard_size=max_shard_size)
    _tiny_tokenizer().save_pretrained(folder)
    return folder


def _tiny_tokenizer():
    """512 tokens: the special ones, every byte, and pairs of a space or a letter with a letter."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    singles = [*_SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pairs = [(a, b) for a in "Ġetaoinshrd" for b in "abcdefghijklmnopqrstuvwxyz"]
    pairs = pairs[: _TINY["vocab_size"] - len(singles)]
    vocabulary = {token: i for i, token in enumerate([*singles, *map("".join, pairs)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, pairs))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL_TOKENS)
    pad, bos, eos = _SPECIAL_TOKENS
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token=pad,
        bos_token=bos,
        eos_token=eos,
        chat_template=CHAT_TEMPLATE,
    )


@cache
def sentencepiece_model() -> Path:
    """`tiny_model()` with SentencePiece's tokenizer.model in place of tokenizer.json, as Llama 2.

    It has `<unk>`, `<s>` and `</s>`, a token for each byte, and pieces such as `▁the`.
    """
    import sentencepiece

    folder = Path(tempfile.mkdtemp(prefix="podserve-test-")) / "tiny-sentencepiece"
    atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
    shutil.copytree(tiny_model(), folder, ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    words = [a + b + c for a in "tashw" for b in "heoia" for c in "etnrsd"]
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([" ".join(words), "the quick brown fox jumps over a lazy dog"]),
            model_writer=file,
            model_type="bpe",
            vocab_size=_TINY["vocab_size"],
            byte_fallback=True,
            character_coverage=1.0,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    template = (
        "{{ bos_token }}{% for message in messages %}{% if message['role'] == 'assistant' %}"
        " {{ message['content'] }}{{ eos_token }}"
        "{% else %}[INST] {{ message['content'] }} [/INST]{% endif %}{% endfor %}"
    )
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | special))
    return folder


@cache
def reference(path):
    """The model as transformers runs it, in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).eval()


def greedy(path, ids, count) -> list[int]:
    """The next `count` tokens by transformers. An end-of-sequence token does not end them."""
    import torch

    output, feed, past = [], list(ids), None
    with torch.no_grad():
        for _ in range(count):
            step = reference(path)(torch.tensor([feed]), cache=past, logits_to_keep=1)
            feed, past = [int(step.logits[0, -1].argmax())], step.cache
            output += feed
    return output


def logits(path, ids):
    """[len(ids), vocabulary] from one plain forward pass. Row i is for the token after ids[i]."""
    import torch

    with torch.no_grad():
        return reference(path)(torch.tensor([list(ids)])).logits[0]


def logprobs(path, ids):
    return logits(path, ids).log_softmax(-1)


def rounded_logprobs(path, ids, rounds_inputs=False):
    """With each row of each matrix rounded to 8 bits. So is an embedding that is tied to one."""
    import torch

    def rounded(rows):
        step = rows.abs().amax(-1, keepdim=True) / 127
        return (rows / step).round() * step

    model = copy.deepcopy(reference(path))
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.weight.copy_(rounded(layer.weight))
                if rounds_inputs and layer is not model.lm_head:
                    layer.register_forward_pre_hook(lambda _, inputs: rounded(*inputs))
        return model(torch.tensor([list(ids)])).logits[0].log_softmax(-1)


def w8a8_logprobs(path, ids):
    return rounded_logprobs(path, ids, rounds_inputs=True)


def assert_generated_as_transformers(path, sequences, reference=logprobs, tolerance=1e-3):
    """For what `engine.generate` gives, whose first sequence is greedy."""
    for index, (prompt, tokens, found) in enumerate(sequences):
        rows = reference(path, prompt + tokens[:-1])[-len(tokens) :]
        assert found == pytest.approx(rows[range(len(tokens)), tokens].tolist(), abs=tolerance)
        if index == 0:
            assert found == pytest.approx(rows.amax(1).tolist(), abs=tolerance)
