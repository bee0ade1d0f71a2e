"""The weights that each image encoder declares. Nothing here needs torch."""

from collections.abc import Sequence

from ..declarations.weight import Weight, Weights
from ..spec import VisionSpec

# Shapes by the tensors' names in a checkpoint, after a prefix.
_Shapes = dict[str, tuple[int, ...]]

# transformers has moved LLaVA's tensors twice, and checkpoints of each age are in use. Gemma 3 has
# the same names.
_LLAVA_TOWER = tuple(f"{a}vision_tower.{b}" for a in ("", "model.") for b in ("vision_model.", ""))
_LLAVA_PROJECTOR = ("multi_modal_projector.", "model.multi_modal_projector.")
_IDEFICS3_TOWER = ("model.vision_model.",)
_IDEFICS3_PROJECTOR = ("model.connector.modality_projection.",)


def encoder_weights(spec: VisionSpec) -> Weights:
    """Of the tower and the projector together."""
    return {"llava": _llava, "idefics3": _idefics3, "gemma3": _gemma3}[spec.family](spec)


def _llava(spec: VisionSpec) -> Weights:
    hidden, out = spec.hidden_size, spec.output_size
    tower = _tower(spec, 1 + spec.patches_per_side**2, patch_bias=False)
    tower["embeddings.class_embedding"] = (hidden,)
    tower |= _affine("pre_layrnorm", hidden)  # So CLIP's checkpoints spell it.
    projector = _affine("linear_1", out, hidden, bias=spec.projector_bias)
    projector |= _affine("linear_2", out, out, bias=spec.projector_bias)
    return _declare(_LLAVA_TOWER, tower) | _declare(_LLAVA_PROJECTOR, projector)


def _idefics3(spec: VisionSpec) -> Weights:
    projector = _affine("proj", spec.output_size, spec.hidden_size * spec.shuffle**2, bias=False)
    return _declare(_IDEFICS3_TOWER, _siglip(spec)) | _declare(_IDEFICS3_PROJECTOR, projector)


def _gemma3(spec: VisionSpec) -> Weights:
    projector = _affine("mm_soft_emb_norm", spec.hidden_size, bias=False)
    projector["mm_input_projection_weight"] = (spec.hidden_size, spec.output_size)
    return _declare(_LLAVA_TOWER, _siglip(spec)) | _declare(_LLAVA_PROJECTOR, projector)


def _siglip(spec: VisionSpec) -> _Shapes:
    tower = _tower(spec, spec.patches_per_side**2, patch_bias=True)
    return tower | _affine("post_layernorm", spec.hidden_size)


def _tower(spec: VisionSpec, positions: int, *, patch_bias: bool) -> _Shapes:
    hidden, mlp, patch = spec.hidden_size, spec.mlp_size, spec.patch_size
    shapes = _affine("embeddings.patch_embedding", hidden, 3, patch, patch, bias=patch_bias)
    shapes["embeddings.position_embedding.weight"] = (positions, hidden)
    parts = {f"self_attn.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
    parts |= {"mlp.fc1": (mlp, hidden), "mlp.fc2": (hidden, mlp)}
    norms = {"layer_norm1": (hidden,), "layer_norm2": (hidden,)}
    for index in range(spec.num_layers):
        for name, shape in (parts | norms).items():
            shapes |= _affine(f"encoder.layers.{index}.{name}", *shape)
    return shapes


def _affine(name: str, *shape: int, bias: bool = True) -> _Shapes:
    """A matrix, a convolution or a norm, whose first dimension is that of its output."""
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def _declare(prefixes: Sequence[str], shapes: _Shapes) -> Weights:
    return {
        f"vision.{name}": Weight(tuple(prefix + name for prefix in prefixes), shape)
        for name, shape in shapes.items()
    }
