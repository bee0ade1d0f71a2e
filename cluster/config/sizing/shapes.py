"""Builds the one table of shapes: every padded size, the context, and the KV pool."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import partial

from ....protos.cache_groups import MAIN_POOL, kv_tokens, pages_needed
from ....protos.errors import StartError
from ....protos.shapes_pb2 import Shapes
from ....worker.backend.tpu.kernel_limits import PAGE_SIZES, fits_schedule
from ....worker.models.spec import ModelSpec
from ..model.quantization import checkpoint_quantization, kv_cache_notices, online_quantization
from ..parallel import ParallelConfig
from ..settings import Settings
from .cache_groups import make_cache_groups
from .division import check_division, division_notices
from .memory import DeviceMemory, machine_memory, stage_memories
from .pools import PoolSizer


@dataclass(frozen=True)
class _Defaults:
    max_num_seqs: int
    max_num_batched_tokens: int
    decode_buckets: tuple[int, ...]
    # Doubling goes on from the last of these.
    row_buckets: tuple[int, ...]
    tile_buckets: tuple[int, ...]


_DEFAULTS = {
    "cpu": _Defaults(32, 256, decode_buckets=(1, 4), row_buckets=(1, 4, 16), tile_buckets=(1,)),
    "tpu": _Defaults(128, 2048, decode_buckets=(), row_buckets=(8,), tile_buckets=(1, 2, 4)),
}
_CPU_PAGE_SIZE = 16

_FIRST_TOKEN_BUCKET = 16
_MAX_TOKEN_BUCKETS = 128
_MAX_BIAS_ENTRIES = 1024
_MAX_STOP_TOKENS = 64
# The cache of image embeddings holds at least this many tokens, and always two whole contexts.
_CACHED_IMAGE_TOKENS = 16384

# The TPU kernel copies each page on its own, so long sequences get large pages.
_TPU_USUAL_PAGE_LIMIT = 256
_TPU_PAGES_PER_SEQUENCE = 16


def default_max_num_seqs(device: str) -> int:
    return _DEFAULTS[device].max_num_seqs


def token_buckets(budget: int, gap: int) -> list[int]:
    """They double from 16, or double up to `gap` and then grow by it, until one holds `budget`."""
    buckets = [_FIRST_TOKEN_BUCKET]
    while (last := buckets[-1]) < budget:
        buckets.append(last + gap if 0 < gap < 2 * last else 2 * last)
    return buckets


@dataclass(frozen=True)
class Sizer:
    """Sizes one model for one parallel config. A `context` is a candidate for --max-model-len."""

    settings: Settings
    spec: ModelSpec
    parallel_config: ParallelConfig

    def choose(self) -> tuple[Shapes, list[str]]:
        """The table, and notices about what was lowered. Raises StartError."""
        check_division(self.spec, self.parallel_config)
        wanted, notices = self.wanted_context(), self.notices()
        if short := self.spec.decoder.short_context:
            notices.append(
                f"LongRoPE gives all requests its {'long' if wanted > short else 'short'} factors. "
                f"A --max-model-len above {short:,} chooses the long ones."
            )
        reason = self.fit_error(wanted)
        if reason is None:
            return self.shapes(wanted), notices
        longest = self.longest_context()
        if self.settings.max_model_len is not None or not longest:
            shorter = [f"--max-model-len {longest}"] if longest else []
            ways = " or ".join([*shorter, *self._ways_to_more_room(self.shapes(wanted))])
            raise StartError(f"{reason}. Use {ways}.")
        notices.append(f"--max-model-len is lowered from {wanted:,} to {longest:,}. {reason}.")
        return self.shapes(longest), notices

    def notices(self) -> list[str]:
        """Those that hold for any context."""
        return [
            *division_notices(self.spec.decoder, self.parallel_config),
            *kv_cache_notices(self.settings, self.spec, self.parallel_config),
            *self._encoder_notices(),
        ]

    def wanted_context(self) -> int:
        """--max-model-len, or else all that the model allows."""
        decoder, asked = self.spec.decoder, self.settings.max_model_len
        if asked is not None and asked > decoder.max_context:
            raise StartError(
                f"--max-model-len {asked} exceeds the context that the model's config.json "
                f"allows. Use {decoder.max_context} or less."
            )
        trained = self.spec.pooling and self.spec.pooling.max_seq_length
        return asked or min(filter(None, (decoder.max_context, trained, decoder.short_context)))

    def longest_context(self) -> int:
        """The longest context up to the wanted one that fits, or 0."""
        contexts = range(2, self.wanted_context() + 1)
        fitting = bisect_left(contexts, True, key=lambda each: self.fit_error(each) is not None)
        return contexts[fitting - 1] if fitting else 0

    def fit_error(self, context: int) -> str | None:
        """Why one request of `context` tokens does not fit, or None if it does."""
        shapes = self.shapes(context)
        pool, pools = shapes.num_pages - 1, self._pool_sizer(shapes)
        if self.parallel_config.device == "tpu":
            memory = max(pools.memories, key=lambda each: each.fixed)
            if memory.fixed + 2 * sum(memory.pages.values()) > self.budget():
                loras = f", LoRA slots of {gib(memory.loras)}" if memory.loras else ""
                others = memory.fixed - memory.weights - memory.loras
                return (
                    f"The model does not fit {self.parallel_config}: "
                    f"weights of {gib(memory.weights)}{loras} and "
                    f"{gib(others)} for programs and scratch leave no room "
                    f"for KV in the {gib(self.budget())} that it may use of each device"
                )
            if pool > (room := pools.pages_on_tpu(shapes)):
                return f"--num-gpu-blocks-override {pool} exceeds a device's {room} pages"
            if self._overflows_schedule(shapes):
                return (
                    f"A step of {shapes.max_num_batched_tokens:,} tokens from "
                    f"{shapes.max_num_seqs} sequences of {context:,}, in pages of "
                    f"{shapes.page_size}, would overflow the TPU kernel's schedule"
                )
        elif (loras := pools.cpu_lora_bytes()) > machine_memory():
            return (
                f"The slots of --max-loras and --max-lora-rank take {gib(loras)}, and this machine "
                f"has {gib(machine_memory())}"
            )
        elif self.settings.num_gpu_blocks_override:
            shards = self.parallel_config.shards
            weights = sum(each.weights for each in pools.memories) * shards + loras
            page, total = pools.cpu_page_bytes(), machine_memory()
            if pool > (room := max(0, total - weights) // page):
                return (
                    f"--num-gpu-blocks-override {pool} takes {gib(pool * page)}. Beside the "
                    f"weights, this machine's memory of {gib(total)} has room for {room} pages"
                )
        if pool < pages_needed(shapes, context)[MAIN_POOL]:
            return (
                f"The KV pool holds {kv_tokens(shapes):,} tokens, fewer than one request of "
                f"{context:,}"
            )
        return None

    def shapes(self, context: int) -> Shapes:
        """The table for `context`, whether or not that fits."""
        settings, defaults = self.settings, _DEFAULTS[self.parallel_config.device]
        seqs, budget = self._step_limits()
        page_size = self._page_size(context, seqs, budget)
        # There are rows for one sequence's whole draft, at least.
        rows = max(seqs, min(1 + settings.num_speculative_tokens, budget))
        shapes = Shapes(
            token_buckets=self._token_buckets(budget),
            decode_buckets=() if self.spec.pooling else _up_to(rows, defaults.decode_buckets),
            row_buckets=_up_to(rows, _doubling(defaults.row_buckets, rows)),
            max_num_batched_tokens=budget,
            max_num_seqs=seqs,
            max_model_len=context,
            page_size=page_size,
            pages_per_slot=-(-context // page_size),
            max_logprobs=min(settings.max_logprobs, self.spec.decoder.vocab_size),
            max_bias_entries=_MAX_BIAS_ENTRIES,
            max_stop_tokens=_MAX_STOP_TOKENS,
        )
        if settings.enable_lora:
            shapes.max_loras, shapes.max_lora_rank = settings.max_loras, settings.max_lora_rank
            shapes.max_cpu_loras = settings.max_cpu_loras or settings.max_loras
        if vision := self.spec.vision:
            # A run of the encoder takes tiles of one image.
            shapes.tile_buckets.extend(defaults.tile_buckets if vision.is_tiled else [1])
            shapes.tokens_per_tile = vision.tokens_per_tile
            shapes.bidirectional_tiles = vision.is_bidirectional
            tokens = max(2 * context, _CACHED_IMAGE_TOKENS)
            shapes.num_cached_tiles = 1 + -(-tokens // vision.tokens_per_tile)
        groups = make_cache_groups(settings, self.spec, self.parallel_config, shapes)
        shapes.cache_groups.extend(groups)
        self._pool_sizer(shapes).size_pools(shapes)
        return shapes

    def memories(self, shapes: Shapes) -> list[DeviceMemory]:
        quantization = online_quantization(self.settings, self.spec)
        return stage_memories(self.spec, self.parallel_config, quantization, shapes)

    def budget(self) -> int:
        """The bytes that may be used of one TPU device, or of this machine."""
        if self.parallel_config.tpu and self.parallel_config.device == "tpu":
            total = self.parallel_config.tpu.chip.device_hbm_bytes
        else:
            total = machine_memory()
        return int(total * self.settings.gpu_memory_utilization)

    def _step_limits(self) -> tuple[int, int]:
        """The most sequences in a step, and the most tokens. Raises StartError."""
        settings, defaults = self.settings, _DEFAULTS[self.parallel_config.device]
        asked, vision = settings.max_num_batched_tokens, self.spec.vision
        budget = asked or max(defaults.max_num_batched_tokens, settings.max_num_seqs or 0)
        seqs = settings.max_num_seqs or min(defaults.max_num_seqs, budget)
        if not (vision and vision.is_bidirectional):
            return seqs, budget
        tile = vision.tokens_per_tile
        if budget >= (least := tile + seqs - 1):
            return seqs, budget
        if not asked:
            return seqs, self._token_buckets(least)[-1]
        least = tile + (settings.max_num_seqs or defaults.max_num_seqs) - 1
        fewer = f", --max-num-seqs {asked - tile + 1}" if asked >= tile else ""
        raise StartError(
            f"--max-num-batched-tokens {asked} is too low. The {tile} tokens of an image attend to "
            f"each other, so one step must hold them beside a token of {least - tile} other "
            f"sequences. Use {least} or more{fewer} or --language-model-only."
        )

    def _encoder_notices(self) -> list[str]:
        if not self.spec.has_unsupported_encoders or not self.settings.takes_images:
            return []
        return [
            f"The encoders of {self.spec.model_type} are not implemented, so it takes text alone, "
            "as with --language-model-only."
        ]

    def _overflows_schedule(self, shapes: Shapes) -> bool:
        return self.parallel_config.device == "tpu" and not fits_schedule(shapes)

    def _pool_sizer(self, shapes: Shapes) -> PoolSizer:
        return PoolSizer(self.settings, self.parallel_config, self.memories(shapes), self.budget())

    def _page_size(self, context: int, seqs: int, budget: int) -> int:
        asked = self.settings.block_size
        if self.parallel_config.device == "cpu":
            return asked or _CPU_PAGE_SIZE
        if asked is not None and asked not in PAGE_SIZES:
            sizes = " or ".join(map(str, PAGE_SIZES))
            raise StartError(f"--block-size {asked} does not suit the TPU kernel. Use {sizes}.")
        usual = min(context // _TPU_PAGES_PER_SEQUENCE, _TPU_USUAL_PAGE_LIMIT)
        step = partial(
            Shapes, max_num_batched_tokens=budget, max_num_seqs=seqs, max_model_len=context
        )
        fitting = (
            size
            for size in PAGE_SIZES
            if size >= usual
            and fits_schedule(step(page_size=size, pages_per_slot=-(-context // size)))
        )
        return asked or next(fitting, PAGE_SIZES[-1])

    def _token_buckets(self, budget: int) -> list[int]:
        gap = self.settings.token_padding_gap
        buckets = token_buckets(budget, gap)
        if len(buckets) > _MAX_TOKEN_BUCKETS:
            raise StartError(
                f"--token-padding-gap {gap} makes {len(buckets)} token buckets, and each is a "
                f"graph to compile. Raise it until there are {_MAX_TOKEN_BUCKETS} at most."
            )
        return buckets

    def _ways_to_more_room(self, shapes: Shapes) -> list[str]:
        if self._overflows_schedule(shapes):
            larger_pages = ["no --block-size"] if self.settings.block_size else []
            return ["a lower --max-num-seqs or --max-num-batched-tokens", *larger_pages]
        if self.settings.num_gpu_blocks_override:
            return ["another --num-gpu-blocks-override"]
        if self.parallel_config.device == "cpu":
            return ["a higher --gpu-memory-utilization"]
        is_quantized = self.settings.quantization or checkpoint_quantization(self.spec)
        quantize = [] if is_quantized else ["--quantization int8"]
        return [*quantize, "more chips (`podserve plan` names the slices that would do)"]


def gib(count: int) -> str:
    return f"{count / (1 << 30):.2f} GiB"


def _doubling(first: tuple[int, ...], count: int) -> tuple[int, ...]:
    return first if first[-1] >= count else _doubling((*first, 2 * first[-1]), count)


def _up_to(count: int, buckets: tuple[int, ...]) -> tuple[int, ...]:
    """The buckets as far as the first that holds `count`."""
    return buckets[: bisect_left(buckets, count) + 1]
