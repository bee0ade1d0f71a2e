"""The tensors that stay on the device between steps, beside the weights and the layers' caches."""

from ..backend.tensors import StateSpec
from ..config import WorkerConfig
from .pooler import pooler_state


def runner_state(config: WorkerConfig) -> dict[str, StateSpec]:
    shapes, decoder = config.shapes, config.spec.decoder
    # Padded rows use one more slot, past the real ones.
    slots = shapes.max_num_seqs + 1
    state = {"last_samples": StateSpec((slots,), "int32", indexed_by="slot")}
    if config.is_last_stage and config.spec.pooling:
        state |= pooler_state(config)
    elif config.is_last_stage:
        state["history"] = StateSpec((slots, decoder.vocab_size), "int32", indexed_by="slot")
        state["biases"] = StateSpec((slots, decoder.vocab_size), "float32", indexed_by="slot")
    if config.is_first_stage and shapes.num_cached_tiles:
        shape = (shapes.num_cached_tiles * shapes.tokens_per_tile, decoder.hidden_size)
        state["image_cache"] = StateSpec(shape, config.dtype, indexed_by="image_token")
    return state


def some_state(config: WorkerConfig, *names: str) -> dict[str, StateSpec]:
    state = runner_state(config)
    return {name: state[name] for name in names}
