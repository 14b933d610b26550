"""The counter-based random number generator of dropout, which is the same on every back end.

A probability's 32 random bits are the seed mixed with its batch, query head, query and key indices, in that order.
Query and key indices are relative to the sequence. It is kept if the bits are at least `get_threshold(dropout_p)`. No
mask is stored: the backward pass regenerates the bits.
"""

from typing import Any

import torch


def draw_seed(device: torch.device) -> torch.Tensor:
    """Return one int32 from PyTorch's generator. It stays on `device`, so a replayed CUDA graph gets a new seed."""
    return torch.randint(2**31 - 1, (1,), dtype=torch.int32, device=device)


def mix_counter(state: Any, counter: Any) -> Any:
    """Return `state` hashed with `counter`. Both are unsigned 32-bit values of any array type."""
    x = state ^ (counter * 0x61C88647)
    x = (x ^ (x >> 16)) * 0x21F0AAAD  # a low-bias mixer, from Chris Wellons's hash prospector
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


def get_threshold(dropout_p: float) -> int:
    return min(round(dropout_p * 2**32), 2**32 - 1)


def get_scale(dropout_p: float) -> float:
    """Return the factor by which dropout multiplies the probabilities that it keeps."""
    return 1 / (1 - dropout_p) if dropout_p < 1 else 0.0
