"""Finding sequences that no replica could ever run."""

from ...protos.cache_groups import kv_tokens
from ...protos.shapes_pb2 import Shapes
from .sequence import Sequence


def validation_error(sequence: Sequence, shapes: Shapes, max_cached: int) -> str | None:
    """Why the sequence cannot run, or None. Queued, it would block all those behind it.

    `max_cached` is the `max_cached_length` of the shapes.
    """
    if not sequence.prompt_length:
        return "the prompt is empty"
    length = max(sequence.max_length, len(sequence.tokens))
    if length > shapes.max_model_len:
        return f"prompt and output take {length} tokens; --max-model-len is {shapes.max_model_len}"
    # The last output token is never fed back, so it takes no room.
    if length - (not sequence.pools) > max_cached:
        return f"prompt and output take {length} tokens; the KV cache holds {kv_tokens(shapes)}"
    if sequence.lora and not shapes.max_loras:
        return "an adapter needs --enable-lora"
    return _image_error(sequence, shapes) if sequence.images else None


def _image_error(sequence: Sequence, shapes: Shapes) -> str | None:
    if not shapes.tile_buckets:
        return "this model takes no images"
    end = 0
    for _, starts in sequence.images:
        if not 0 < len(starts) < shapes.num_cached_tiles:
            return f"an image has {len(starts)} tiles; the limit is {shapes.num_cached_tiles - 1}"
        for start in starts:
            if start < end:
                return f"image tiles overlap at position {start}"
            end = start + shapes.tokens_per_tile
    if end > sequence.prompt_length:
        return f"an image ends at position {end}, past the prompt"
    # The prompt's last token may be held back for a grammar, or never run at all.
    if end == sequence.prompt_length and shapes.bidirectional_tiles:
        return "the prompt ends with an image's tile, which this model needs a token after"
    return None
