"""The sliding window and the causal mask. Each back end compiles `get_key_begin` and `get_key_end`.

Both are monotonic in `position`, so a tile's keys run from its first row's begin to its last row's end. Their arguments
have 64 bits. Their results lie in `[0, seqlen_k]`, so they are safe to divide and to narrow.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

MAX_OFFSET = 1 << 60
UNBOUNDED = 1 << 61  # exceeds every position, but cannot overflow when added to one


class Window(NamedTuple):
    """A query at position p attends to keys `p - left` to `p + right`. A causal mask is a window with `right=0`."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED


FULL_WINDOW, CAUSAL = Window(), Window(right=0)


def get_key_begin(position: int, left: int, seqlen_k: int) -> int:
    return min(max(position - left, 0), seqlen_k)


def get_key_end(position: int, right: int, seqlen_k: int) -> int:
    """Return one past the last unmasked key of the query at `position`."""
    return min(max(position + right + 1, 0), seqlen_k)


def iter_window_masks(window: Window, positions: Tensor, keys: Tensor) -> Iterator[Tensor]:
    """Yield, for each bounded side of `window`, a mask of the `keys` beyond it. `positions` broadcasts with `keys`."""
    if window.left < UNBOUNDED:
        yield keys < positions - window.left
    if window.right < UNBOUNDED:
        yield keys > positions + window.right
