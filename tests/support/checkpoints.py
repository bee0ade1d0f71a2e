"""Later versions of a tiny model's weights, as a trainer would save them."""

import shutil

import torch
from safetensors.torch import load_file, save_file


def retrained(model, folder, seed=1, edit=lambda tensors: None):
    """A copy of the model in `folder`, which may exist, with noise on each of its tensors."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: each + 0.05 * torch.randn(each.shape, generator=generator)
        for name, each in load_file(model / "model.safetensors").items()
    }
    edit(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
