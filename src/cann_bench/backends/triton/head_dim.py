"""Splits a head dimension into chunks whose widths are powers of two, which Triton requires of every tile."""

from dataclasses import dataclass
from functools import cache

from triton import cdiv

MIN_DOT_SIZE = 16  # the smallest K of a matrix instruction


@dataclass(frozen=True)
class HeadDimSplit:
    """The chunks of a head dimension: 448 is 256 + 128 + 64. In a kernel, a tile is a tuple of its chunks."""

    size: int
    starts: tuple[int, ...]
    widths: tuple[int, ...]

    @property
    def padded_size(self) -> int:
        return sum(self.widths)


@cache
def split_head_dim(size: int, max_chunk_width: int, prefix_size: int = 0) -> HeadDimSplit:
    """Return the chunks of `size` columns. They begin with those that `prefix_size` columns alone would have."""
    widths = list(split_head_dim(prefix_size, max_chunk_width).widths) if prefix_size else []
    while not widths or sum(widths) < size:
        remaining = max(cdiv(size - sum(widths), MIN_DOT_SIZE), 1) * MIN_DOT_SIZE
        width = 1 << remaining.bit_length() - 1
        # Padding by 16 columns costs less than several narrow matmuls: 112 is one chunk of 128.
        should_pad = 2 * width - remaining == MIN_DOT_SIZE < width // 2 + 1
        widths.append(min(2 * width if should_pad else width, max_chunk_width))
    return HeadDimSplit(size, tuple(sum(widths[:i]) for i in range(len(widths))), tuple(widths))


@dataclass(frozen=True)
class ScaleGroups:
    """The quantization groups of a cache's row, each of which has a stored scale."""

    count: int
    size: int
    chunk_offsets: tuple[int, ...] | None = None  # group g is chunks [g] to [g + 1]; None if chunks straddle groups


def get_scale_groups(head_dim: HeadDimSplit, count: int) -> ScaleGroups:
    size = head_dim.size // count
    starts = [group * size for group in range(count)]
    if size == 0 or not set(starts) <= set(head_dim.starts):
        return ScaleGroups(count, max(size, 1))
    return ScaleGroups(count, size, (*map(head_dim.starts.index, starts), len(head_dim.starts)))
