"""Changes of flags that would make a deployment fit, each checked by the server's sizing."""

from dataclasses import dataclass
from typing import Any

from ...protos.cache_groups import kv_tokens
from ...protos.errors import StartError
from ..config.parallel import make_parallel_config, tensor_parallel_sizes
from ..config.settings import flag_name
from ..config.sizing.shapes import Sizer
from ..config.tpus import SLICES, Slice

# With no --max-model-len the server takes what fits, and less than this is not worth advising.
_USEFUL_CONTEXT = 4096

_Change = dict[str, Any]


@dataclass(frozen=True)
class Remedy:
    flags: str
    max_model_len: int
    kv_tokens: int


def remedies(sizer: Sizer) -> list[Remedy]:
    """For each way to more room, the smallest step along it that is enough."""
    settings, parallel = sizer.settings, sizer.parallel_config
    assert parallel.tpu is not None
    longest, seqs = sizer.longest_context(), sizer.shapes(2).max_num_seqs
    loras = sizer.shapes(2).max_loras
    sizes = tensor_parallel_sizes(parallel.tpu, parallel.num_stages)
    generations = dict.fromkeys([parallel.tpu.chip, *(each.chip for each in SLICES)])
    others = [each for each in SLICES if each != parallel.tpu]
    ways: list[list[_Change]] = [
        [{"max_model_len": longest}] if longest else [],
        [] if settings.quantization else [{"quantization": "int8"}],
        [{"dtype": "bfloat16"}] if parallel.dtype == "float32" else [],
        [{"num_gpu_blocks_override": None}] if settings.num_gpu_blocks_override else [],
        [{"block_size": None}] if settings.block_size else [],
        [{"max_num_seqs": seqs >> halvings} for halvings in (1, 2, 3) if seqs >> halvings],
        [{"max_loras": loras >> halvings} for halvings in range(1, loras.bit_length())],
        [{"tensor_parallel_size": size} for size in sizes if size > parallel.tensor_parallel_size],
        *([_move_to(each, sizer) for each in others if each.chip == chip] for chip in generations),
    ]
    found = (
        next(filter(None, (try_change(sizer, change) for change in way)), None) for way in ways
    )
    return [remedy for remedy in found if remedy]


def _move_to(tpu: Slice, sizer: Sizer) -> _Change:
    """Sizes that were given for the old slice go, so that the model spreads over the new one."""
    stale = ("tensor_parallel_size", "nnodes")
    return {"tpu": tpu.name} | {name: None for name in stale if getattr(sizer.settings, name)}


def try_change(sizer: Sizer, change: _Change) -> Remedy | None:
    """What the settings come to with `change`, or None if they still do not fit."""
    settings = sizer.settings.model_copy(update=change)
    try:
        shapes, _ = Sizer(settings, sizer.spec, make_parallel_config(settings)).choose()
    except StartError:
        return None
    if not settings.max_model_len and shapes.max_model_len < min(
        sizer.wanted_context(), _USEFUL_CONTEXT
    ):
        return None
    flags = ", ".join(
        f"no {flag_name(name)}" if value is None else f"{flag_name(name)} {value}"
        for name, value in change.items()
    )
    return Remedy(flags, shapes.max_model_len, kv_tokens(shapes))
