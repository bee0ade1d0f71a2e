"""The least time that a step can take: its bytes or its FLOPs, at the chip's published peak."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

from ...protos.buckets import bucket_for
from ...protos.cache_groups import max_concurrency
from ...worker.config import WorkerConfig
from ...worker.models.declarations.decoder import layer_weights
from ...worker.models.declarations.weight import Weight
from ...worker.models.spec import AttentionSpec, MoeSpec
from ...worker.models.stages import output_weights
from ...worker.weights.formats import FP4_PER_WORD, WeightFormat
from ...worker.weights.sharding import shard_shape
from ...worker.weights.sizing import page_bytes, stored_bytes
from ..config.tpus import Chip


@dataclass(frozen=True)
class StepBound:
    step: str
    tokens: int
    # On one device.
    bytes: int
    flops: int
    seconds: float
    limited_by: str


@dataclass(frozen=True)
class _Cost:
    """The bytes of a device's shards, and the FLOPs of multiplying one row by their matrices."""

    bytes: float
    flops: float


def step_bounds(config: WorkerConfig, chip: Chip) -> list[StepBound]:
    """For one stage.

    A step reads the fewest experts when all of its tokens choose the same. For a model with
    experts, one more bound has them choose evenly at random.
    """
    shapes, decoder, weight_format = config.shapes, config.spec.decoder, config.weight_format
    seqs, budget = shapes.max_num_seqs, shapes.max_num_batched_tokens
    live_bytes = round(min(max_concurrency(shapes), seqs) * _request_bytes(config))
    weights = {i: layer_weights(decoder, i).values() for i in config.layers}
    dense = _cost((w for i in weights for w in weights[i] if not w.is_stacked), weight_format)
    head = _cost(
        output_weights(config.spec).values() if config.is_last_stage else (), weight_format
    )
    # For each layer with experts: the share of them that one token chooses, and the cost of all.
    experts = [
        (mlp.top_k / mlp.num_experts, _cost((w for w in weights[i] if w.is_stacked), weight_format))
        for i in config.layers
        if isinstance(mlp := decoder.layers[i].mlp, MoeSpec)
    ]
    # No chip's peak in 8 bits is more than twice that in bfloat16.
    dense_speed_up = 2 if config.quantization == "w8a8" else 1

    def bound(step: str, tokens: int, rows: int, kv_bytes: int = 0, choices: int = 1) -> StepBound:
        moved = dense.bytes + head.bytes + kv_bytes
        moved += sum(cost.bytes * (1 - (1 - share) ** choices) for share, cost in experts)
        flops = dense.flops * bucket_for(tokens, shapes.token_buckets)
        flops += head.flops * bucket_for(rows, shapes.row_buckets)
        compute = flops / (chip.device_flops * dense_speed_up)
        expert_flops = sum(cost.flops * share * tokens for share, cost in experts)
        compute += expert_flops / chip.device_flops
        flops += expert_flops
        seconds, limit = max((moved / chip.device_bandwidth, "memory"), (compute, "compute"))
        return StepBound(step, tokens, round(moved), round(flops), seconds, limit)

    if config.spec.pooling:
        return [bound("prefill", budget, 1)]
    even = bound("decode, full batch and KV, even routing", seqs, seqs, live_bytes, choices=seqs)
    return [
        bound("decode, one sequence", 1, 1),
        bound("decode, full batch", seqs, seqs),
        bound("decode, full batch and KV", seqs, seqs, live_bytes),
        *([even] if decoder.moes else []),
        bound("prefill", budget, 1),
    ]


def _request_bytes(config: WorkerConfig) -> int:
    """The KV and the states that a device reads for a request of the longest length."""
    total, context = 0, config.shapes.max_model_len
    for index in config.layers:
        mixer = config.spec.decoder.layers[index].mixer
        window = mixer.sliding_window if isinstance(mixer, AttentionSpec) else None
        tokens = min(window or context, context)
        total += page_bytes(mixer, config.device, config.dtype, config.tensor_parallel_size, tokens)
    return total


def _cost(weights: Iterable[Weight], weight_format: WeightFormat) -> _Cost:
    size = flops = 0
    for weight in weights:
        size += stored_bytes(weight, weight_format)
        values, _ = weight_format.stored_as(weight)
        if len(values.shape) > 1 + weight.is_stacked:
            packed = FP4_PER_WORD if weight.is_mxfp4 else 1
            flops += 2 * packed * prod(shard_shape(values, weight_format.shards))
    return _Cost(size, flops)
