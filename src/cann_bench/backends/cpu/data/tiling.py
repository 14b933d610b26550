"""Tile sizes, and the integer arithmetic that divides work into tiles."""

from cann_bench.backends.cpu.compiler.functions import microkernel
from cann_bench.backends.cpu.compiler.target import PANEL_WIDTH

BLOCK_M = PANEL_WIDTH  # query rows per tile: a transposed row block is one panel
BLOCK_N = 128  # keys per tile
KEY_UNROLL = 4  # keys are processed this many at a time, so key ranges are aligned to it
PREFETCH_ROWS = 8  # the prefetch distance of a copy; address tables have as many extra entries


@microkernel
def ceil_div(x: int, y: int) -> int:
    """Return `x / y` rounded up, for `x >= 0`."""
    return (x + y - 1) // y


@microkernel
def round_up(x: int, multiple: int) -> int:
    return ceil_div(x, multiple) * multiple
