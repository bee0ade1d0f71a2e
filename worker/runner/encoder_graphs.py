"""The graphs of the image encoder. It runs a sublayer at a time, so that steps can share a tile."""

from dataclasses import replace

import torch

from ..backend.tensors import Graph, Tensors, TensorSpec, weight_specs
from ..config import WorkerConfig
from ..models.spec import VisionSpec
from ..models.vision import gemma3, idefics3, llava, transformer
from ..models.vision.weights import encoder_weights
from .state import some_state

# A layer's two halves in their order, and what the names of their weights start with.
_SUBLAYERS = {
    "encode_attention": (transformer.attention_sublayer, ("layer_norm1.", "self_attn.")),
    "encode_mlp": (transformer.mlp_sublayer, ("layer_norm2.", "mlp.")),
}
SUBLAYER_GRAPHS = tuple(_SUBLAYERS)
ENCODER_GRAPHS = ("encode_patches", *SUBLAYER_GRAPHS, "encode_projector")

# What comes before each family's layers, and what comes after them.
_ENDS = {
    "llava": (llava.embed, llava.projector),
    "idefics3": (transformer.embed_siglip, idefics3.projector),
    "gemma3": (transformer.embed_siglip, gemma3.projector),
}
_EMBEDDING_WEIGHTS = ("vision.embeddings.", "vision.pre_layrnorm.")
_LAYERS = "encoder.layers"


def encoder_graph(config: WorkerConfig, name: str, tiles: int) -> Graph:
    spec = config.spec.vision
    assert spec is not None
    weights = weight_specs(config.weight_format, encoder_weights(spec))
    positions = weights["vision.embeddings.position_embedding.weight"]
    hidden = TensorSpec((tiles, *positions.shape), config.dtype)
    if name == "encode_patches":
        return _patches_graph(spec, tiles, weights)
    if name == "encode_projector":
        graph = _projector_graph(spec, hidden, weights)
        return replace(graph, updates=some_state(config, "image_cache"))
    return _sublayer_graph(spec, name, hidden, weights)


def _patches_graph(spec: VisionSpec, tiles: int, weights: dict[str, TensorSpec]) -> Graph:
    """From patches of 8-bit pixels, and their scale and shift, to hidden states."""

    def embed(
        resident: Tensors, patches: torch.Tensor, scaling: torch.Tensor
    ) -> tuple[torch.Tensor]:
        scale, shift = scaling.unbind()
        return (_ENDS[spec.family][0](spec, resident, patches.float() * scale + shift),)

    values = 3 * spec.patch_size**2
    inputs = (
        TensorSpec((tiles, spec.patches_per_side**2, values), "uint8"),
        TensorSpec((2, values), "float32"),
    )
    reads = {name: each for name, each in weights.items() if name.startswith(_EMBEDDING_WEIGHTS)}
    return Graph("encode_patches", tiles, embed, inputs, reads)


def _sublayer_graph(
    spec: VisionSpec, name: str, hidden: TensorSpec, weights: dict[str, TensorSpec]
) -> Graph:
    """It traces the first layer, and has a pass for each."""
    function, parts = _SUBLAYERS[name]
    first = f"{_LAYERS}.0"

    def sublayer(resident: Tensors, hidden: torch.Tensor) -> tuple[torch.Tensor]:
        return (function(spec, resident, first, hidden),)

    starts = tuple(f"vision.{first}.{part}" for part in parts)
    reads = {name: each for name, each in weights.items() if name.startswith(starts)}
    passes = tuple(
        {name: name.replace(first, f"{_LAYERS}.{index}") for name in reads}
        for index in range(spec.num_layers)
    )
    return Graph(name, hidden.shape[0], sublayer, (hidden,), reads, passes=passes)


def _projector_graph(spec: VisionSpec, hidden: TensorSpec, weights: dict[str, TensorSpec]) -> Graph:
    """From the last layer's hidden states to the given rows of the image cache."""

    def project(resident: Tensors, hidden: torch.Tensor, rows: torch.Tensor) -> tuple[()]:
        embeddings = _ENDS[spec.family][1](spec, resident, hidden).flatten(0, 1)
        resident["image_cache"] = resident["image_cache"].index_put((rows,), embeddings)
        return ()

    tiles, others = hidden.shape[0], (*_EMBEDDING_WEIGHTS, f"vision.{_LAYERS}.")
    inputs = (hidden, TensorSpec((tiles * spec.tokens_per_tile,), "int32"))
    reads = {name: each for name, each in weights.items() if not name.startswith(others)}
    return Graph("encode_projector", tiles, project, inputs, reads)
