"""How a model's hidden states become an embedding or a score. Nothing here needs torch."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class PoolingSpec:
    task: Literal["embed", "classify"]
    pooling_type: Literal["last", "mean"] = "last"
    # Whether an embedding is normalized, and a score goes through a sigmoid.
    use_activation: bool = True
    # Empty for a classifier with a score head of its own. Otherwise the score is the logit of
    # the last of these tokens, less that of the first if there are two.
    classifier_tokens: tuple[int, ...] = ()

    # These are a sentence-transformers model's own defaults.
    default_prompt: str = ""
    dimensions: int | None = None
    max_seq_length: int | None = None
    # If its inputs go through the chat template: whether a message holds a string or parts.
    message_format: Literal["flat", "structured"] | None = None
