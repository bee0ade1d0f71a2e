"""What a layer's forward pass leaves to the back end, which knows the step and the caches."""

from typing import NamedTuple, Protocol

import torch


class DeltaNetInputs[T](NamedTuple):
    """What the convolution and the recurrence take. All are cut among devices by their heads."""

    # [tokens, heads * head_dim]
    q: T
    k: T
    v: T
    # [tokens, value heads]: the logits of how much a token writes, and of how much decays.
    b: T
    a: T
    # [heads * head_dim, 1, kernel size]
    q_conv: T
    k_conv: T
    v_conv: T
    # [value heads]
    a_log: T
    dt_bias: T


class LayerContext(Protocol):
    """Of one layer in one step."""

    @property
    def rotary(self) -> torch.Tensor:
        """[tokens, rotary_dim]: the tokens' rows of the layer's `rotary_table`."""
        ...

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None
    ) -> torch.Tensor:
        """Over the layer's KV cache. q, k, v and the result: [tokens, heads, head_dim]."""
        ...

    def gated_delta_rule(self, inputs: DeltaNetInputs[torch.Tensor]) -> torch.Tensor:
        """From each sequence's state, which it updates. Gives [tokens, value heads, head_dim]."""
        ...

    def run_experts(
        self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor
    ) -> torch.Tensor:
        """The weighted sum of each token's experts, in the shape of x."""
        ...
