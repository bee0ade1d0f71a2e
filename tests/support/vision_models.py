"""Tiny random checkpoints of the vision families, and what transformers makes of a chat."""

import atexit
import base64
import json
import shutil
import tempfile
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from pathlib import Path

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

# Expects string content, as the usual template for LLaVA does, and leaves BOS to the tokenizer.
STRING_TEMPLATE = (
    "{% for m in messages %}{{ m.role.upper() + ': ' + m.content + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}ASSISTANT:{% endif %}"
)
# Walks a list of parts, and prints nothing of a string.
PARTS_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'image' and m.role == 'user' %}<image>"
    "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}<end_of_utterance>"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
# Gemma 3's in small. An image's line feeds follow that of the role.
GEMMA3_TEMPLATE = (
    "<s>{% for m in messages %}{{ m.role + '\\n' }}{% for part in m.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}model{{ '\\n' }}{% endif %}"
)

_SPECIAL = ["<s>", "</s>", "<image>", "<fake_token_around_image>", "<global-img>"]
_SPECIAL += ["<end_of_utterance>", *(f"<row_{r}_col_{c}>" for r in (1, 2, 3) for c in (1, 2, 3))]
_IMAGE_TOKEN = _SPECIAL.index("<image>")
_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
_TEXT = _SIZES | {
    "model_type": "llama",
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_key_value_heads": 1,
    "vocab_size": len(_SPECIAL) + 256,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 1,
}


def tiny_llava(side=336, **config):
    """LLaVA 1.5 in small, with no chat template. A side of 336 gives its 576 tokens an image."""
    return _cached(_write_llava, side=side, **config)


def tiny_idefics3(**config):
    """Tiles of 32 pixels and 4 tokens. A square picture has 3 x 3 tiles and one overview."""
    return _cached(_write_idefics3, **config)


def tiny_gemma3():
    """An image is 16 tokens, which is more than the window. Its template is in the older file."""
    return _cached(_write_gemma3)


def _write_llava(folder, side, **config):
    tower = _SIZES | {"model_type": "clip_vision_model", "num_hidden_layers": 3}
    config = transformers.LlavaConfig(
        vision_config=tower | {"image_size": side, "patch_size": 14},
        text_config=dict(_TEXT),
        image_token_index=_IMAGE_TOKEN,
        **config,
    )
    _save_random(transformers.LlavaForConditionalGeneration(config), folder)
    transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=side),
        _tokenizer(),
        patch_size=14,
        num_additional_image_tokens=1,
        vision_feature_select_strategy=config.vision_feature_select_strategy,
    ).save_pretrained(folder)


def _write_idefics3(folder, **config):
    config = transformers.Idefics3Config(
        vision_config=_SIZES | {"num_hidden_layers": 2, "image_size": 32, "patch_size": 8},
        text_config=dict(_TEXT),
        image_token_id=_IMAGE_TOKEN,
        scale_factor=2,
        **config,
    )
    _save_random(transformers.Idefics3ForConditionalGeneration(config), folder)
    sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}}
    transformers.Idefics3Processor(
        transformers.Idefics3ImageProcessor(**sizes),
        _tokenizer(),
        image_seq_len=4,
        chat_template=PARTS_TEMPLATE,
    ).save_pretrained(folder)


def _write_gemma3(folder):
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    # As in Gemma's vocabulary, a run of line feeds is one token.
    merges = [("Ċ", "Ċ"), ("ĊĊ", "Ċ"), ("ĊĊ", "ĊĊ")]
    tokenizer = _tokenizer(merges, extra_special_tokens=marks | {"image_token": "<image>"})
    tokenizer.backend_tokenizer.pre_tokenizer.use_regex = False
    text = _TEXT | {"model_type": "gemma3_text", "vocab_size": len(tokenizer), "head_dim": 16}
    text |= {"sliding_window": 11, "layer_types": ["sliding_attention", "full_attention"]}
    tower = {"num_hidden_layers": 2, "image_size": 64, "patch_size": 8, "vision_use_head": False}
    config = transformers.Gemma3Config(
        vision_config=_SIZES | tower,
        text_config=text | {"query_pre_attn_scalar": 24, "final_logit_softcapping": 2.0},
        mm_tokens_per_image=16,
        image_token_index=_IMAGE_TOKEN,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
    )
    _save_random(transformers.Gemma3ForConditionalGeneration(config), folder, embedding_scale=0.1)
    images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
    transformers.Gemma3Processor(images, tokenizer, image_seq_length=16).save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": GEMMA3_TEMPLATE}))


def _save_random(model, folder, embedding_scale=1.0):
    """A fresh model's norms are 1 and its biases 0, which would hide a mistake in either."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 1:
            weight.data = 0.2 * noise + name.endswith("weight")
        elif "embed_tokens" in name:
            weight.data = embedding_scale * noise
        else:
            weight.data = 1.5 * noise / noise[0].numel() ** 0.5
    model.save_pretrained(folder)


def _tokenizer(merges=(), **options):
    """A token for each byte. Like Llama's, it puts BOS first."""
    tokens = _SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()) + [*map("".join, merges)]
    backend = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, list(merges)))
    backend.add_special_tokens(_SPECIAL)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    backend.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", **options
    )


@cache
def _cached(write, **options):
    folder = Path(tempfile.mkdtemp(prefix="podserve-test-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    write(folder, **options)
    return folder


@cache
def reference_processor(model):
    return transformers.AutoProcessor.from_pretrained(model)


@cache
def reference_model(model):
    return transformers.AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)


def reference_inputs(model, messages, template=None, **processor_options):
    """What the model's processor gives for OpenAI messages whose images are data: URLs."""
    processor, pictures, converted = reference_processor(model), [], []
    for message in messages:
        parts = message["content"]
        parts = [{"type": "text", "text": parts}] if isinstance(parts, str) else parts
        for url in (part["image_url"]["url"] for part in parts if "image_url" in part):
            pictures.append(Image.open(BytesIO(base64.b64decode(url.partition(",")[2]))))
        if template == STRING_TEMPLATE:
            content = "\n".join(part.get("text", "<image>") for part in parts)
        else:
            content = [part if "text" in part else {"type": "image"} for part in parts]
        converted.append(message | {"content": content})
    text = processor.tokenizer.apply_chat_template(
        converted,
        chat_template=template or processor.chat_template,
        add_generation_prompt=True,
        tokenize=False,
    )
    return processor(
        text=text,
        images=pictures or None,
        add_special_tokens=not text.startswith(processor.tokenizer.bos_token),
        return_tensors="pt",
        **processor_options,
    )


@dataclass(frozen=True)
class Answer:
    prompt_length: int
    tokens: list[int]
    logprobs: list[float]


def reference_answer(model, messages, count, template=None, **processor_options):
    """The first `count` greedy tokens of transformers, past any end of the text."""
    inputs = reference_inputs(model, messages, template, **processor_options)
    output = reference_model(model).generate(
        **inputs,
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=[],
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    length = inputs["input_ids"].shape[1]
    best = torch.cat(output.logits).log_softmax(-1).max(-1)
    return Answer(length, output.sequences[0, length:].tolist(), best.values.tolist())
