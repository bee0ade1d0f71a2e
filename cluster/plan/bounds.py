"""The least time that a step can take: its bytes or its FLOPs, at the chip's published peak."""

from dataclasses import dataclass
from math import prod

from ...protos.buckets import bucket_for
from ...worker.config import WorkerConfig
from ...worker.models.stages import output_weights
from ...worker.models.weights import Weights, layer_weights
from ...worker.weights.formats import ITEM_BYTES, WeightFormat
from ...worker.weights.sharding import shard_shape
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


def step_bounds(config: WorkerConfig, chip: Chip, page_bytes: int) -> list[StepBound]:
    """For one stage, where a page of KV takes `page_bytes` of a device."""
    shapes, decoder = config.shapes, config.spec.decoder
    seqs, budget = shapes.max_num_seqs, shapes.max_num_batched_tokens
    live_pages = min(shapes.num_pages - 1, seqs * shapes.pages_per_slot)
    layers = {n: each for i in config.layers for n, each in layer_weights(decoder, i).items()}
    layer_bytes, token_flops = _cost(layers, config.weight_format)
    head = output_weights(config.spec) if config.is_last_stage else {}
    head_bytes, row_flops = _cost(head, config.weight_format)

    def bound(step: str, tokens: int, rows: int, kv_bytes: int = 0) -> StepBound:
        moved = layer_bytes + head_bytes + kv_bytes
        flops = token_flops * bucket_for(tokens, shapes.token_buckets)
        flops += row_flops * bucket_for(rows, shapes.row_buckets)
        seconds, limit = max(
            (moved / chip.device_bandwidth, "memory"), (flops / chip.device_flops, "compute")
        )
        return StepBound(step, tokens, moved, flops, seconds, limit)

    if config.spec.pooling:
        return [bound("prefill", budget, 1)]
    return [
        bound("decode, one sequence", 1, 1),
        bound("decode, full batch", seqs, seqs),
        bound("decode, full batch and KV", seqs, seqs, live_pages * page_bytes),
        bound("prefill", budget, 1),
    ]


def _cost(weights: Weights, weight_format: WeightFormat) -> tuple[int, int]:
    """The bytes of a device's shards, and the FLOPs of multiplying one row by their matrices."""
    size = flops = 0
    for weight in weights.values():
        for tensor in filter(None, weight_format.stored_as(weight)):
            values = prod(shard_shape(tensor, weight_format.shards))
            size += values * ITEM_BYTES[tensor.dtype]
            flops += 2 * values if len(tensor.shape) == 2 else 0
    return size, flops
