"""FP8 checkpoints in the published formats, each with a plain one of its dequantized values."""

import atexit
import json
import re
import shutil
import tempfile
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.support.models import reference

WEIGHTS = "model.safetensors"
# Of attention and of dense, shared and routed MLPs. Routers and the output head are not.
MATRICES = r".*layers\.\d+\..*(_proj|\.w\d|put_linear)(\.weight)?"


def _compressed_tensors(**weights):
    weights |= {"num_bits": 8, "type": "float", "symmetric": True, "dynamic": False}
    activations = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*gate$"],
        "quantization_status": "compressed",
    }


def in_blocks(rows, columns):
    fixed = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}
    return fixed | {"weight_block_size": [rows, columns]}


# By name: quantization_config, the suffix of scales, and the rows and columns that share one.
FORMATS = {
    "blocks": (in_blocks(16, 32), "_scale_inv", (16, 32)),
    "channels": (_compressed_tensors(strategy="channel"), "_scale", (1, None)),
    "compressed blocks": (
        _compressed_tensors(strategy="block", block_structure=[8, 24]),
        "_scale",
        (8, 24),
    ),
    "tensors": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (None, None)),
}


def quantized(matrix, block):
    """[..., rows, columns] to its FP8 values, its scales, and what the two stand for."""
    height, width = (size or whole for size, whole in zip(block, matrix.shape[-2:], strict=True))
    values, restored, scales = torch.empty_like(matrix), torch.empty_like(matrix), []
    for row in range(0, matrix.shape[-2], height):
        scales.append([])
        for column in range(0, matrix.shape[-1], width):
            part = (..., slice(row, row + height), slice(column, column + width))
            scale = matrix[part].abs().amax((-2, -1), keepdim=True) / 448
            values[part] = (matrix[part] / scale).to(torch.float8_e4m3fn).float()
            restored[part] = values[part] * scale
            scales[-1].append(scale)
    grid = torch.cat([torch.cat(row, -1) for row in scales], -2)
    return values.to(torch.float8_e4m3fn), grid, restored


def edited_copy(model, tensors=None, **config):
    """A copy of the folder with those tensors in place of its own, and with those keys set."""
    folder = Path(tempfile.mkdtemp(prefix="podserve-test-")) / model.name
    atexit.register(shutil.rmtree, folder.parent, ignore_errors=True)
    shutil.copytree(model, folder)
    if tensors is not None:
        save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


@cache
def stacked_model(model):
    """With the tensors' names and shapes that transformers has in memory."""
    return edited_copy(model, dict(reference(model).state_dict()))


@cache
def fp8_model(model, name, matrices=MATRICES):
    """The quantized folder, and the dequantized one."""
    config, suffix, block = FORMATS[name]
    stored, restored = load_file(model / WEIGHTS), load_file(model / WEIGHTS)
    for key in filter(re.compile(matrices).fullmatch, list(stored)):
        stored[key], scales, restored[key] = quantized(stored[key], block)
        stored[key + suffix] = scales.squeeze((-2, -1)) if name == "tensors" else scales
    return edited_copy(model, stored, quantization_config=config), edited_copy(model, restored)
