"""The cache groups of a model, and how many pages those with a pool of their own could use."""

from ....protos.cache_groups import max_entries
from ....protos.errors import StartError
from ....protos.shapes_pb2 import CacheGroup, Shapes
from ....worker.backend.layers.kv_layout import kv_layout
from ....worker.models.spec import AttentionSpec, ModelSpec
from ..parallel import ParallelConfig
from ..settings import Settings

_SNAPSHOT_INTERVAL = 256
# In place of the size of a group's own pool, until the memory has been divided.
_UNSIZED = 1


def make_cache_groups(
    settings: Settings, spec: ModelSpec, parallel: ParallelConfig, shapes: Shapes
) -> list[CacheGroup]:
    """Raises StartError."""
    decoder = spec.decoder
    attention = [x.mixer for x in decoder.layers if isinstance(x.mixer, AttentionSpec)]
    context, page_size = shapes.max_model_len, shapes.page_size
    windowed = [mixer for mixer in attention if (mixer.sliding_window or context) < context]
    num_full, groups = len(attention) - len(windowed), []
    if num_full or spec.draft:
        groups.append(CacheGroup(kind=CacheGroup.FULL, page_size=page_size, num_tables=1))
    if windowed:
        (window,) = {mixer.sliding_window for mixer in windowed}
        group = CacheGroup(kind=CacheGroup.WINDOW, window=window, page_size=page_size, num_tables=1)
        layouts = {
            kv_layout(x, parallel.device, parallel.dtype, parallel.shards) for x in attention
        }
        # In one pool, memory goes to windows or to long contexts as the requests need it.
        if len(layouts) == 1 and 0 < num_full <= len(windowed):
            group.num_tables = -(-len(windowed) // num_full)
        elif groups:
            group.num_pages = _UNSIZED
        groups.append(group)
    if len(attention) < decoder.num_layers:
        size, num_pages = _snapshot_interval(settings, shapes), _UNSIZED if groups else 0
        groups.append(
            CacheGroup(kind=CacheGroup.RECURRENT, page_size=size, num_tables=1, num_pages=num_pages)
        )
    return groups


def useful_pages(settings: Settings, shapes: Shapes, group: CacheGroup) -> int:
    """For a full batch and a chunk, and with prefix caching as many again."""
    context, seqs = shapes.max_model_len, shapes.max_num_seqs
    if group.kind == CacheGroup.RECURRENT:
        # Beside its state, a sequence leaves two snapshots of its prompt and one of its output.
        return seqs * min(4, -(-context // group.page_size))
    running = seqs * max_entries(group, context)
    running += max_entries(group, context, shapes.max_num_batched_tokens)
    return 2 * running if settings.enable_prefix_caching else running


def _snapshot_interval(settings: Settings, shapes: Shapes) -> int:
    """Without prefix caching, one page spans the whole context."""
    asked, page_size = settings.mamba_block_size, shapes.page_size
    if asked and asked % page_size:
        raise StartError(
            f"--mamba-block-size {asked} is not a multiple of the block size, {page_size}."
        )
    wanted = asked or _SNAPSHOT_INTERVAL if settings.enable_prefix_caching else shapes.max_model_len
    return wanted + -wanted % page_size
