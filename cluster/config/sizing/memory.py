"""How a device's memory is divided. The server and `podserve plan` both size the pool by it."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ....protos.cache_groups import MAIN_POOL, draft_shapes, pool_sizes
from ....protos.shapes_pb2 import Shapes
from ....worker.backend.layers.cache_layout import layer_caches
from ....worker.lora.slots import slot_bytes
from ....worker.models.spec import MlpSpec, ModelSpec, MoeSpec
from ....worker.models.stages import stage_layers
from ....worker.weights.formats import ITEM_BYTES, TPU_LANES, OnlineQuantization, WeightFormat
from ....worker.weights.sizing import page_bytes, weight_bytes
from ..parallel import ParallelConfig

_MIB = 1 << 20
# A container's limit, in versions 2 and 1 of cgroups.
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class DeviceMemory:
    """Bytes on one device of a pipeline stage."""

    weights: int
    # The slots of LoRA adapters.
    loras: int
    # What lasts between steps beside weights and KV: penalty counts and biases, or the sums of mean
    # pooling, and image embeddings.
    tables: int
    # Allowances, which `podserve plan` checks against the compiled programs.
    programs: int
    scratch: int
    # One page of each pool.
    pages: dict[int, int]

    @property
    def fixed(self) -> int:
        return self.weights + self.loras + self.tables + self.programs + self.scratch

    def pools(self, shapes: Shapes) -> dict[int, int]:
        return {pool: size * self.pages[pool] for pool, size in pool_sizes(shapes).items()}

    def own_pools(self, shapes: Shapes) -> int:
        """All but the main pool."""
        return sum(size for pool, size in self.pools(shapes).items() if pool != MAIN_POOL)

    def total(self, shapes: Shapes) -> int:
        return self.fixed + sum(self.pools(shapes).values())


@cache
def machine_memory() -> int:
    """The bytes of this machine, or of the container if that has fewer."""
    limits = (path.read_text().strip() for path in map(Path, _MEMORY_LIMITS) if path.exists())
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdecimal())])


def stage_memories(
    spec: ModelSpec,
    parallel_config: ParallelConfig,
    quantization: OnlineQuantization | None,
    shapes: Shapes,
) -> list[DeviceMemory]:
    """One for each stage. It does not read the sizes of the pools from `shapes`."""
    decoder, item = spec.decoder, ITEM_BYTES[parallel_config.dtype]
    # One more row takes the padding, and a TPU stores rows by eights.
    slots = (shapes.max_num_seqs // 8 + 1) * 8
    slot_tables = slots * (decoder.hidden_size if spec.pooling else 2 * decoder.vocab_size) * 4
    embeddings = shapes.num_cached_tiles * shapes.tokens_per_tile * decoder.hidden_size * item
    device, dtype, shards = parallel_config.device, parallel_config.dtype, parallel_config.shards
    num_stages = parallel_config.num_stages
    weight_format = WeightFormat(
        dtype, quantization, shards, device, parallel_config.expert_parallel
    )
    lora_sizes = shapes.max_loras, shapes.max_lora_rank

    def memory(stage: int) -> DeviceMemory:
        layers = stage_layers(decoder.num_layers, num_stages, stage)
        is_first, is_last = stage == 0, stage == num_stages - 1
        pages = dict.fromkeys(pool_sizes(shapes), 0)
        models = [(spec, shapes, layers)]
        if spec.draft:
            models.append((spec.draft, draft_shapes(shapes), range(spec.draft.decoder.num_layers)))
        for model, its_shapes, its_layers in models:
            for index, each in layer_caches(model.decoder, its_shapes, its_layers).items():
                if each.owner == index:
                    mixer = model.decoder.layers[index].mixer
                    pages[each.pool] += page_bytes(mixer, device, dtype, shards, shapes.page_size)
        return DeviceMemory(
            weights=sum(weight_bytes(model, weight_format, held) for model, _, held in models),
            loras=slot_bytes(decoder, weight_format, layers, *lora_sizes),
            tables=(embeddings if is_first else 0) + (slot_tables if is_last else 0),
            programs=_program_allowance(spec, shapes),
            scratch=_scratch_allowance(spec, parallel_config, shapes),
            pages=pages,
        )

    return [memory(stage) for stage in range(num_stages)]


def _program_allowance(spec: ModelSpec, shapes: Shapes) -> int:
    # LoRA and a draft model each add a program of layers for each size.
    buckets = len(shapes.token_buckets) * (1 + bool(shapes.max_loras) + bool(spec.draft))
    buckets += len(shapes.row_buckets) + len(shapes.tile_buckets)
    return 128 * _MIB + buckets * 16 * _MIB


def _scratch_allowance(spec: ModelSpec, parallel_config: ParallelConfig, shapes: Shapes) -> int:
    """Room for the activations of the largest step, and for eight arrays of its logits.

    Each logits processor makes a new array, and two steps are in flight. The image encoder runs
    by itself, in the same room.
    """
    decoder = spec.decoder
    mlps = {layer.mlp for layer in decoder.layers}
    mlp = max(_mlp_activations(each, decoder.hidden_size, parallel_config) for each in mlps)
    # What adapters add to an MLP's projections is as large as those.
    lora = mlp + 2 * shapes.max_loras * shapes.max_lora_rank if shapes.max_loras else 0
    activations = shapes.token_buckets[-1] * (4 * decoder.hidden_size + mlp + lora) * 4
    logits = 0 if spec.pooling else shapes.row_buckets[-1] * decoder.vocab_size * 4
    return 256 * _MIB + max(
        activations + 8 * logits, _encoder_scores(spec, parallel_config, shapes)
    )


def _encoder_scores(spec: ModelSpec, parallel_config: ParallelConfig, shapes: Shapes) -> int:
    """The bytes of a tower's attention scores, in float32 and in the model's dtype."""
    if spec.vision is None:
        return 0
    scores = shapes.tile_buckets[-1] * spec.vision.num_heads * spec.vision.patches_per_side**4
    return scores * (4 + ITEM_BYTES[parallel_config.dtype])


def _mlp_activations(mlp: MlpSpec, hidden_size: int, parallel_config: ParallelConfig) -> int:
    """The values that one token has on a device, inside an MLP."""
    if not isinstance(mlp, MoeSpec):
        return 2 * mlp.intermediate_size // parallel_config.shards
    width = mlp.intermediate_size // (
        1 if parallel_config.expert_parallel else parallel_config.shards
    )
    # Each device has a row for each chosen expert, wherever that is: going in and coming out.
    routed = mlp.top_k * 2 * (hidden_size + max(width, TPU_LANES))
    shared = mlp.shared_expert
    return routed + (_mlp_activations(shared, hidden_size, parallel_config) if shared else 0)
