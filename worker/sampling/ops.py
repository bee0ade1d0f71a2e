"""Choosing tokens, exactly and without sorting the vocabulary.

Top-k, top-p and min-p all keep the tokens whose logit is within some distance of the row's best.
That distance is the row's *threshold*. Everywhere, `logits` is [rows, vocabulary] in float32.
"""

import numpy as np
import torch

# A threshold that keeps every token.
NO_THRESHOLD = float("inf")
# The bias that bans a token puts it further than this from the best.
_BANNED_GAP = 1e29


def top_k_top_p(
    logits: torch.Tensor,
    threshold: torch.Tensor,
    inverse_temperature: torch.Tensor,
    top_k: torch.Tensor,
    top_p: torch.Tensor,
) -> torch.Tensor:
    """The smallest threshold that keeps `top_k` tokens, or `top_p` of the probability.

    Only tokens within the given `threshold` count. The other arguments are [rows, 1]. A row asks
    for one of the two and gives 0 for the other; a row with two zeros keeps its threshold.
    Tied tokens are kept together.
    """
    gaps = logits.amax(-1, keepdim=True) - logits
    weights = torch.where(top_k > 0, 1.0, torch.exp(-gaps * inverse_temperature))
    weights = torch.where(gaps <= threshold, weights, 0.0)
    wanted = top_k + top_p * weights.sum(-1, keepdim=True)

    def extend(found: torch.Tensor, trial: torch.Tensor) -> torch.Tensor:
        held = torch.where(gaps < trial, weights, 0.0).sum(-1, keepdim=True)
        return torch.where(held < wanted, trial, found)

    # Builds the largest float32 below which too little lies, a bit at a time: first its
    # exponent, then its mantissa. That float is the gap of the last token to keep.
    found = torch.full_like(threshold, 2.0**-32)
    for bit in reversed(range(6)):
        found = extend(found, found * 2.0 ** (1 << bit))
    step = found
    for _ in range(23):
        step = step * 0.5
        found = extend(found, found + step)
    return torch.where(wanted > 0, torch.minimum(found, threshold), threshold)


def sample(
    logits: torch.Tensor,
    threshold: torch.Tensor,
    inverse_temperature: torch.Tensor,
    keys: torch.Tensor,
) -> torch.Tensor:
    """One token a row, by the Gumbel trick. An inverse temperature of 0 marks a greedy row.

    threshold, inverse_temperature: [rows, 1]. keys: [rows, 2], from `sampling_keys`.
    """
    gaps = logits.amax(-1, keepdim=True) - logits
    noisy = _gumbel(keys, logits.shape[1]) - gaps * inverse_temperature
    values = torch.where(inverse_temperature > 0, noisy, -gaps)
    return argmax(torch.where(gaps > threshold, -torch.inf, values))


def processed_logits(
    logits: torch.Tensor, threshold: torch.Tensor, inverse_temperature: torch.Tensor
) -> torch.Tensor:
    """Those of the distribution that `sample` draws from, with -inf for what it cannot draw.

    As in vLLM, a greedy row has a temperature of 1 here.
    """
    gaps = logits.amax(-1, keepdim=True) - logits
    scaled = -gaps * torch.where(inverse_temperature > 0, inverse_temperature, 1.0)
    return torch.where(gaps > threshold.clamp(max=_BANNED_GAP), -torch.inf, scaled)


def argmax(values: torch.Tensor) -> torch.Tensor:
    """Each row's first maximum, in int32. A row with NaN gives the size of the vocabulary."""
    size = values.shape[1]
    ids = torch.arange(size, dtype=torch.int32, device=values.device)
    return torch.where(values == values.amax(-1, keepdim=True), ids, size).amin(-1)


def sampling_keys(seeds: np.ndarray, choices: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """[rows, 2] in int32: a 64-bit hash of each row's three values."""
    key = np.zeros(len(seeds), np.uint64)
    for part in (seeds, choices, positions):
        # A round of SplitMix64.
        key = (key ^ part.astype(np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        key = (key ^ (key >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        key = (key ^ (key >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        key ^= key >> np.uint64(31)
    return key.view(np.int32).reshape(-1, 2)


def _gumbel(keys: torch.Tensor, size: int) -> torch.Tensor:
    ids = torch.arange(size, dtype=torch.int32, device=keys.device)
    bits = _mix(_mix(ids ^ keys[:, :1]) + keys[:, 1:]) & 0x7FFFFFFF
    # The large noise that lets an unlikely token win comes from a uniform value close to 1.
    # A float resolves its distance from 1 far better than the value itself.
    distance = ((bits.float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-distance))


def _mix(x: torch.Tensor) -> torch.Tensor:
    """MurmurHash3's finalizer, in int32, whose products wrap as those of uint32 do."""
    x = _fold_down(x, 16) * (0x85EBCA6B - (1 << 32))
    x = _fold_down(x, 13) * (0xC2B2AE35 - (1 << 32))
    return _fold_down(x, 16)


def _fold_down(x: torch.Tensor, bits: int) -> torch.Tensor:
    # Not `>>`, which torch_xla lowers to a division. The mask clears the copies of the sign.
    shifted = torch.bitwise_right_shift(x, torch.full_like(x, bits))
    return x ^ (shifted & ((1 << (32 - bits)) - 1))
