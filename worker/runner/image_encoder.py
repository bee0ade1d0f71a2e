"""The image encoder on a worker: its graph, and the buffers that carry tiles to it."""

import numpy as np
import torch

from ...protos.worker_pb2 import Encode
from ..backend.tensors import Graph, StateSpec, Tensors, TensorSpec, weight_specs
from ..config import WorkerConfig
from ..models.spec import VisionSpec
from ..models.vision import gemma3, idefics3, llava
from ..models.vision.weights import encoder_weights
from .buffers import HostBuffers
from .pixels import Pixels

_ENCODERS = {"llava": llava.encode, "idefics3": idefics3.encode, "gemma3": gemma3.encode}


def encoder_graph(config: WorkerConfig, tiles: int, image_cache: dict[str, StateSpec]) -> Graph:
    """From patches of 8-bit pixels, their scale and shift, to the given rows of the image cache."""
    spec = config.spec.vision
    assert spec is not None

    def encode(
        resident: Tensors, patches: torch.Tensor, scaling: torch.Tensor, rows: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        scale, shift = scaling.unbind()
        embeddings = _ENCODERS[spec.family](spec, resident, patches.float() * scale + shift)
        cache = resident["image_cache"]
        resident["image_cache"] = cache.index_put((rows,), embeddings.flatten(0, 1))
        return ()

    values = 3 * spec.patch_size**2
    inputs = (
        TensorSpec((tiles, spec.patches_per_side**2, values), "uint8"),
        TensorSpec((2, values), "float32"),
        TensorSpec((tiles * spec.tokens_per_tile,), "int32"),
    )
    weights = weight_specs(config.weight_format, encoder_weights(spec))
    return Graph("encode", tiles, encode, inputs, weights, image_cache)


class TileBuffers:
    """Allocated once, for `max_tiles`. Each run overwrites all of the part that it uses."""

    def __init__(self, spec: VisionSpec, max_tiles: int, buffers: HostBuffers) -> None:
        self._spec = spec
        side, patch = spec.patches_per_side, spec.patch_size
        self.patches = buffers.allocate((max_tiles, side, side, patch, patch * 3), np.uint8)
        self.scaling = buffers.allocate((2, patch * patch, 3), np.float32)
        self.rows = buffers.allocate((max_tiles, spec.tokens_per_tile), np.int32)

    def prepare_encode(self, encode: Encode, pixels: Pixels) -> tuple[np.ndarray, ...]:
        """The inputs of the encoder's graph. Padded tiles are black, and go to cache tile 0."""
        count, bucket = len(encode.cache_tiles), encode.tile_bucket
        patches, rows = self.patches[:bucket], self.rows[:bucket]
        patches[:count] = self._cut(pixels)[encode.first_tile : encode.first_tile + count]
        patches[count:] = 0
        self.scaling[0], self.scaling[1] = pixels.scale, pixels.shift
        per_tile = self._spec.tokens_per_tile
        cache_tiles = np.array([*encode.cache_tiles, *[0] * (bucket - count)])
        rows[:] = cache_tiles[:, None] * per_tile + np.arange(per_tile)
        scaling = self.scaling.reshape(2, -1)
        return patches.reshape(bucket, -1, scaling.shape[1]), scaling, rows.reshape(-1)

    def _cut(self, pixels: Pixels) -> np.ndarray:
        """A view by patches. The host cuts them, since a last dimension of 3 suits a TPU badly."""
        size, side, patch = self._spec.tile_size, self._spec.patches_per_side, self._spec.patch_size
        tiles = np.frombuffer(pixels.data, np.uint8).reshape(-1, size, size * 3)
        # Where patches do not divide the tile, the model ignores its last rows and columns.
        covered = tiles[:, : side * patch, : side * patch * 3]
        return covered.reshape(-1, side, patch, side, patch * 3).swapaxes(2, 3)
