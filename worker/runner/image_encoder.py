"""Runs the image encoder, on tiles that it carries to the device."""

import jax
import numpy as np

from ...protos.shapes_pb2 import Shapes
from ...protos.worker_pb2 import Encode
from ..models.spec import VisionSpec
from .buffers import HostBuffers
from .encoder_graphs import SUBLAYER_GRAPHS
from .pixels import Pixels, PixelStore
from .programs import Programs


class ImageEncoder:
    """Its buffers hold the largest bucket. Each run overwrites all of the part that it uses."""

    def __init__(
        self,
        spec: VisionSpec,
        shapes: Shapes,
        programs: Programs,
        pixels: PixelStore,
        buffers: HostBuffers,
    ) -> None:
        self._spec, self._programs, self._pixels = spec, programs, pixels
        tiles, side, patch = shapes.tile_buckets[-1], spec.patches_per_side, spec.patch_size
        self.patches = buffers.allocate((tiles, side, side, patch, patch * 3), np.uint8)
        self.scaling = buffers.allocate((2, patch * patch, 3), np.float32)
        self.rows = buffers.allocate((tiles, spec.tokens_per_tile), np.int32)
        # Of a run that a later step goes on with.
        self._hidden: jax.Array | None = None

    def run(self, encode: Encode) -> None:
        programs, bucket = self._programs, encode.tile_bucket
        hidden, self._hidden = self._hidden, None
        if not encode.sublayers_before:
            inputs = list(map(programs.device.upload, self._prepare_patches(encode)))
            (hidden,) = programs.run_pass("encode_patches", bucket, 0, inputs)
        assert hidden is not None
        end = self._spec.num_sublayers - encode.sublayers_after
        for number in range(encode.sublayers_before, end):
            layer, half = divmod(number, len(SUBLAYER_GRAPHS))
            (hidden,) = programs.run_pass(SUBLAYER_GRAPHS[half], bucket, layer, [hidden])
        if encode.sublayers_after:
            self._hidden = hidden
        else:
            programs.run("encode_projector", bucket, hidden, self._prepare_rows(encode))

    def _prepare_patches(self, encode: Encode) -> tuple[np.ndarray, np.ndarray]:
        """Padded tiles are black."""
        count, pixels = len(encode.cache_tiles), self._pixels[encode.ticket]
        patches = self.patches[: encode.tile_bucket]
        patches[:count] = self._cut(pixels)[encode.first_tile : encode.first_tile + count]
        patches[count:] = 0
        self.scaling[0], self.scaling[1] = pixels.scale, pixels.shift
        scaling = self.scaling.reshape(2, -1)
        return patches.reshape(len(patches), -1, scaling.shape[1]), scaling

    def _prepare_rows(self, encode: Encode) -> np.ndarray:
        """Padded tiles go to cache tile 0."""
        rows, per_tile = self.rows[: encode.tile_bucket], self._spec.tokens_per_tile
        cache_tiles = np.array([*encode.cache_tiles, *[0] * (len(rows) - len(encode.cache_tiles))])
        rows[:] = cache_tiles[:, None] * per_tile + np.arange(per_tile)
        return rows.reshape(-1)

    def _cut(self, pixels: Pixels) -> np.ndarray:
        """A view by patches. The host cuts them, since a last dimension of 3 suits a TPU badly."""
        size, side, patch = self._spec.tile_size, self._spec.patches_per_side, self._spec.patch_size
        tiles = np.frombuffer(pixels.data, np.uint8).reshape(-1, size, size * 3)
        # Where patches do not divide the tile, the model ignores its last rows and columns.
        covered = tiles[:, : side * patch, : side * patch * 3]
        return covered.reshape(-1, side, patch, side, patch * 3).swapaxes(2, 3)
