"""Checks that a checkpoint can replace the weights of a running model. No torch is needed."""

from dataclasses import replace

from ...protos.errors import StartError
from ..files.model_files import ModelFiles
from ..files.stores import FilesChangedError
from ..models.spec import ModelSpec
from ..models.stages import stage_weights
from .tensor_lookup import find_kv_scale, find_tensor
from .weight_files import WeightFiles


def check_weights(files: ModelFiles, spec: ModelSpec) -> ModelFiles:
    """`files`, pinned as they are now, if they hold every weight of `spec`. Raises StartError."""
    files.check_latest()
    # Earlier pins may be of what a trainer saved to the same path before.
    checkpoint = WeightFiles(replace(files, pins=(), absent=()))
    try:
        check_tensors(checkpoint, spec, range(spec.decoder.num_layers))
        _check_tied_head(checkpoint, spec)
        return checkpoint.pinned()
    except FilesChangedError as error:
        raise StartError(
            f"{error.url} changed while it was read. Try again once it has been saved."
        ) from None


def check_tensors(checkpoint: WeightFiles, spec: ModelSpec, layers: range) -> None:
    """From the headers, for the stage that holds `layers`. Raises StartError."""
    fp8 = spec.decoder.fp8_checkpoint
    for weight in stage_weights(spec, layers).values():
        if weight.is_kv_scale:
            find_kv_scale(checkpoint, fp8, weight)
            continue
        for expert in range(weight.shape[0]) if weight.is_stacked else [None]:
            find_tensor(checkpoint, fp8, weight, expert)


def _check_tied_head(checkpoint: WeightFiles, spec: ModelSpec) -> None:
    if not spec.pooling and spec.decoder.tied_embeddings and checkpoint.has_own_head(spec.decoder):
        raise StartError(
            "The checkpoint's lm_head differs from its embedding, and the running model has the "
            "two tied. Restart the server to serve it."
        )
