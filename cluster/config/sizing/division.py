"""Whether a model's layers, heads and experts divide among the devices of a replica."""

from collections.abc import Iterable

from ....protos.errors import StartError
from ....worker.models.spec import DecoderSpec, ModelSpec
from ....worker.weights.sharding import ZEROS, stored_heads
from ..parallel import ParallelConfig, tensor_parallel_sizes


def check_division(spec: ModelSpec, parallel_config: ParallelConfig) -> None:
    """Raises StartError, with the sizes that would work."""
    _check_decoder(spec.decoder, "model", parallel_config)
    if spec.draft:
        _check_decoder(spec.draft.decoder, "draft model", parallel_config)


def _check_decoder(decoder: DecoderSpec, what: str, parallel_config: ParallelConfig) -> None:
    if parallel_config.num_stages > decoder.num_layers:
        raise StartError(
            f"--pipeline-parallel-size {parallel_config.num_stages} exceeds the model's "
            f"{decoder.num_layers} layers."
        )
    tpu, shards = parallel_config.tpu, parallel_config.shards
    heads = min(layer.mixer.num_heads for layer in decoder.layers)
    sizes = tensor_parallel_sizes(tpu, parallel_config.num_stages) if tpu else range(1, heads + 1)
    sizes = [size for size in sizes if size <= heads]
    if shards > heads:
        raise StartError(
            f"A tensor parallel size of {shards} exceeds the {what}'s {heads} attention heads. "
            f"Use --tensor-parallel-size {_either(sizes) if tpu else f'{heads} or less'}."
        )
    for moe in decoder.moes if parallel_config.expert_parallel else ():
        if moe.num_experts % shards:
            dividing = _either(size for size in sizes if moe.num_experts % size == 0)
            raise StartError(
                f"The {what}'s {moe.num_experts} experts do not divide among {shards} devices. "
                f"Use --tensor-parallel-size {dividing}, or leave out --enable-expert-parallel."
            )


def division_notices(decoder: DecoderSpec, parallel_config: ParallelConfig) -> list[str]:
    notices, shards = [], parallel_config.shards
    if parallel_config.expert_parallel and not decoder.moes:
        notices.append("--enable-expert-parallel changes nothing: the model has no experts.")
    for mixer in dict.fromkeys(layer.mixer for layer in decoder.layers):
        stored = stored_heads(mixer, shards)
        if ZEROS in stored.queries:
            notices.append(
                f"The model's {mixer.num_heads} attention heads and {mixer.num_kv_heads} KV "
                f"heads do not divide among {shards} devices, so they are padded to "
                f"{len(stored.queries)} and {len(stored.kv)}."
            )
    return notices


def _either(sizes: Iterable[int]) -> str:
    return " or ".join(map(str, sizes))
