"""A gpt-oss checkpoint in MXFP4 as it is published, and a plain one of its dequantized values."""

from functools import cache

import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.fp8 import WEIGHTS, edited_copy

QUANTIZATION_CONFIG = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}


@cache
def mxfp4_model(model):
    """The quantized folder, and the dequantized one. Their experts' matrices are drawn anew."""
    stored, restored = load_file(model / WEIGHTS), load_file(model / WEIGHTS)
    random = {"generator": torch.Generator().manual_seed(0), "dtype": torch.uint8}
    for name in [each for each in stored if each.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), **random)
        scales = torch.randint(121, 125, blocks.shape[:-1], **random)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        restored[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    quantized = edited_copy(model, stored, quantization_config=QUANTIZATION_CONFIG)
    # The published folders also hold the weights for two other runtimes.
    for other in ("original/model.safetensors", "metal/model.bin"):
        (quantized / other).parent.mkdir()
        (quantized / other).write_text("Not to be read")
    return quantized, edited_copy(model, restored)
