"""The forward pass from the last layer's hidden states to embeddings or scores, in float32."""

import torch

from ...backend.tensors import Tensors
from ..layers.norm import rms_norm
from ..spec import DecoderSpec


def token_states(spec: DecoderSpec, weights: Tensors, hidden: torch.Tensor) -> torch.Tensor:
    """[tokens, hidden] to the same: what transformers calls the last hidden state."""
    return rms_norm(spec.final_norm, hidden, weights["final_norm"]).float()


def score(weights: Tensors, pooled: torch.Tensor) -> torch.Tensor:
    """[rows, hidden] to logits of [rows, 1]. A softmax over two tokens is a sigmoid of their
    difference."""
    head = weights["score"].float()
    row = head[1] - head[0] if len(head) == 2 else head[0]
    return (pooled * row).sum(-1, keepdim=True)
