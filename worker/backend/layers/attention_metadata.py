"""What attention and recurrent layers are told about a step."""

from typing import NamedTuple

import torch

from ....protos.cache_groups import max_entries
from ....protos.shapes_pb2 import CacheGroup, Shapes
from ..tensors import TensorSpec


class AttentionMetadata(NamedTuple):
    """All int32. The last four are the TPU kernel's own arguments, and are 0 past `num_seqs`,
    but for `cu_q_lens`, which repeats its last value.

    For a window, a sequence is given as if it began at the first page that the step reads.
    """

    # [tokens]: where each token's K and V go, as page * page_size + offset. Padding has page 0.
    slot_mapping: torch.Tensor
    # [max_num_seqs]: each sequence's length, this step's tokens included.
    kv_lens: torch.Tensor
    # [max_num_seqs, table width]
    page_indices: torch.Tensor
    # [max_num_seqs + 1]: where each sequence starts in the flat batch.
    cu_q_lens: torch.Tensor
    # [1]
    num_seqs: torch.Tensor


class RecurrentMetadata(NamedTuple):
    """All int32, and padded as AttentionMetadata is."""

    # [max_num_seqs]: a sequence that has only this step's tokens starts from zeros.
    kv_lens: torch.Tensor
    # [max_num_seqs]: the page that has each sequence's state, and the one that gets it.
    read_pages: torch.Tensor
    write_pages: torch.Tensor
    cu_q_lens: torch.Tensor
    num_seqs: torch.Tensor


def metadata_specs(seqs: int, tokens: int, table_width: int) -> dict[str, TensorSpec]:
    """For the fields of both, and for each token's `lookahead` and its adapter's slot."""
    sizes = {
        "slot_mapping": (tokens,),
        "lookahead": (tokens,),
        "lora_slots": (tokens,),
        "page_indices": (seqs, table_width),
        "cu_q_lens": (seqs + 1,),
        "num_seqs": (1,),
    } | dict.fromkeys(("kv_lens", "read_pages", "write_pages"), (seqs,))
    return {field: TensorSpec(size, "int32") for field, size in sizes.items()}


def table_width(shapes: Shapes, group: CacheGroup) -> int:
    """The most pages that a sequence reads in one step."""
    return max_entries(group, shapes.max_model_len, shapes.max_num_batched_tokens)
