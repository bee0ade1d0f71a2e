"""Which weights a worker holds, and reading them onto its device a tensor at a time."""

from collections.abc import Iterator
from functools import partial

import torch

from .checkpoint import Checkpoint
from .config import WorkerConfig
from .device import Device
from .errors import StartError
from .models import decoder
from .models.weights import Weight
from .tensors import TensorSpec


def model_dtype(config: WorkerConfig) -> torch.dtype:
    return getattr(torch, config.dtype)


def stage_weights(config: WorkerConfig) -> dict[str, Weight]:
    """The weights of this worker's stage, as the checkpoint has them."""
    spec = config.spec.decoder
    weights = decoder.embedding_weights(spec) if config.is_first_stage else {}
    for index in config.layers:
        weights |= decoder.layer_weights(spec, index)
    if config.is_last_stage:
        weights |= decoder.head_weights(spec)
    return weights


def stored_as(config: WorkerConfig, weights: dict[str, Weight]) -> dict[str, TensorSpec]:
    """The tensors that hold these weights on the device."""
    dtype = model_dtype(config)
    return {name: TensorSpec(weight.shape, dtype, weight.axes) for name, weight in weights.items()}


def load_weights(config: WorkerConfig, device: Device) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor of `stored_as(config, stage_weights(config))`."""
    checkpoint = Checkpoint(config.files)
    for name, weight in stage_weights(config).items():
        source = _find(checkpoint, weight)
        spec = stored_as(config, {name: weight})[name]
        yield name, device.place(spec, partial(_read, checkpoint, source, spec.dtype))


def _read(
    checkpoint: Checkpoint, source: str, dtype: torch.dtype, index: tuple[slice, ...]
) -> torch.Tensor:
    return checkpoint.read(source, index).to(dtype)


def _find(checkpoint: Checkpoint, weight: Weight) -> str:
    source = next((name for name in weight.sources if name in checkpoint), weight.sources[0])
    shape = checkpoint.shape(source)
    if shape != weight.shape:
        raise StartError(
            f"{source} has the shape {list(shape)} in the checkpoint, but config.json makes it "
            f"{list(weight.shape)}. Check that both are of the same model."
        )
    return source
