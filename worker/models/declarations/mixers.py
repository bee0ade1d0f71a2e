"""The weights of attention, and of a gated delta net."""

from dataclasses import replace

from ..spec import AttentionSpec, GatedDeltaNetSpec, MixerSpec
from .weight import Weight, Weights, fused, linear_weights, norm_weight


def mixer_weights(spec: MixerSpec, hidden: int) -> Weights:
    if isinstance(spec, AttentionSpec):
        weights = _attention_weights(spec, hidden)
    else:
        weights = _delta_net_weights(spec, hidden)
    return {
        name: replace(each, mixer=spec) if each.axes else each for name, each in weights.items()
    }


def _attention_weights(spec: AttentionSpec, hidden: int) -> Weights:
    size, kv_size = spec.num_heads * spec.head_dim, spec.num_kv_heads * spec.head_dim
    q_shape = (2 * size if spec.has_output_gate else size, hidden)
    weights = linear_weights("q", "self_attn.q_proj", q_shape, ("heads", None), spec.qkv_bias)
    for name in "k" if spec.k_eq_v else "kv":
        source, axes = f"self_attn.{name}_proj", ("kv_heads", None)
        weights |= linear_weights(name, source, (kv_size, hidden), axes, spec.qkv_bias)
    source, axes = "self_attn.o_proj", (None, "heads")
    weights |= linear_weights("out", source, (hidden, size), axes, spec.out_bias)
    if spec.qk_norm:
        for name in ("q_norm", "k_norm"):
            weights[name] = norm_weight(f"self_attn.{name}", spec.head_dim)
    if spec.has_sinks:
        weights["sinks"] = _per_head("self_attn.sinks", spec)
    if spec.cache_dtype == "fp8":
        for part in "kv":
            names = (f"{part}_scale", f"{part}_proj.{part}_scale", f"{part}_proj.output_scale")
            sources = tuple(f"self_attn.{name}" for name in (*names, "kv_scale"))
            weights[f"{part}_scale"] = Weight(sources, (1,), is_kv_scale=True, is_float32=True)
    return weights


def _delta_net_weights(spec: GatedDeltaNetSpec, hidden: int) -> Weights:
    """A checkpoint has q, k and v in one matrix and one convolution. Each is cut by its heads."""
    k_size, v_size = spec.num_kv_heads * spec.k_head_dim, spec.num_heads * spec.v_head_dim
    parts = ((k_size, "kv_heads"), (k_size, "kv_heads"), (v_size, "heads"))
    matrices = [Weight((), (size, hidden), (axis, None), is_matrix=True) for size, axis in parts]
    taps = [
        Weight((), (size, 1, spec.conv_kernel_size), (axis, None, None)) for size, axis in parts
    ]
    weights: Weights = {}
    for suffix, source, unfused in (
        (".weight", "in_proj_qkv", matrices),
        ("_conv", "conv1d", taps),
    ):
        names = (name + suffix for name in "qkv")
        weights |= zip(names, fused((f"linear_attn.{source}.weight",), unfused), strict=True)
    # The two gates are small, and their rounding would add up in the state.
    for name in "ba":
        sources = (f"linear_attn.in_proj_{name}.weight",)
        weights[f"{name}.weight"] = Weight(sources, (spec.num_heads, hidden), ("heads", None))
    return (
        weights
        | linear_weights("z", "linear_attn.in_proj_z", (v_size, hidden), ("heads", None), False)
        | linear_weights("out", "linear_attn.out_proj", (hidden, v_size), (None, "heads"), False)
        | {
            "a_log": _per_head("linear_attn.A_log", spec),
            "dt_bias": _per_head("linear_attn.dt_bias", spec),
            "delta_norm": norm_weight("linear_attn.norm", spec.v_head_dim),
        }
    )


def _per_head(source: str, spec: MixerSpec) -> Weight:
    return Weight((source,), (spec.num_heads,), ("heads",), is_float32=True)
