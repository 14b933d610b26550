"""The main loop of the portable kernels, with block sparsity: it skips empty blocks, and does not mask full ones.

A branch around an iteration's loads would take them out of the pipeline. So 32 blocks are classified at once into two
bitmasks, by the interval bounds of `mask_mod`, and a pipelined loop then visits the bits that are set. A kernel
without such bounds has one plain loop.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from cann_bench.backends.triton.configs import AttentionConfig
from cann_bench.backends.triton.portable.configs import LoopConfig
from cann_bench.backends.triton.sizes import AttentionSizes
from cann_bench.backends.triton.steps.ranges import LoopRange
from cann_bench.backends.triton.steps.rows import RowBlock
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo
from cann_bench.backends.triton.steps.score_mod import ScoreCoords, evaluate_function
from cann_bench.backends.triton.views import Views

BLOCKS_PER_BITMASK = tl.constexpr(32)


class KeyLoop(NamedTuple):
    """The invariants of a loop over key blocks."""

    seqlen: SeqlenInfo
    rows: RowBlock
    key_range: LoopRange
    kv_head: tl.tensor


@triton.jit
def get_key_block_coords(n_block: tl.tensor, loop: KeyLoop, config: AttentionConfig) -> ScoreCoords:
    """Return the coordinates of the blocks `n_block` [32, 1], with their rows and their keys both along axis 1."""
    # Keys past the range repeat its last, so that they do not widen the bounds.
    key = tl.minimum(n_block * config.block_n + tl.arange(0, config.block_n)[None, :], loop.key_range.end - 1)
    rows = loop.rows
    rows = RowBlock(rows.token[None, :], rows.head[None, :], rows.is_valid[None, :], rows.first_token, rows.last_token)
    return ScoreCoords(loop.seqlen, rows, key)


@triton.jit
def _classify_blocks(
    coords: ScoreCoords, blocks: tl.tensor, end: tl.tensor, views: Views, sizes: AttentionSizes, config: AttentionConfig
) -> tl.tuple:
    """Return the number of nonempty `blocks` before `end`, their bitmask, and the bitmask of the full ones."""
    mask_bounds: tl.constexpr = config.score_mod_ir.mask_bounds
    row_is_full, row_is_nonempty = evaluate_function(mask_bounds, 0.0, coords, views, sizes, config)  # [32, block_m]
    is_counted = coords.rows.is_valid & (blocks < end)
    is_nonempty = tl.max((is_counted & row_is_nonempty).to(tl.int32), 1)
    is_partial = tl.max((is_counted & ~row_is_full).to(tl.int32), 1)
    bit = tl.arange(0, BLOCKS_PER_BITMASK)
    return tl.sum(is_nonempty), tl.sum(is_nonempty << bit), ~tl.sum(is_partial << bit)


@triton.jit
def iterate_blocks(
    process_block: tl.constexpr,
    get_block_coords: tl.constexpr,
    state: tl.tuple,
    operands: tl.tuple,
    loop: tl.tuple,
    block_min: tl.tensor,
    block_max: tl.tensor,
    counts_from_zero: tl.constexpr,
    zero_masked_operands: tl.constexpr,
    views: Views,
    sizes: AttentionSizes,
    config: LoopConfig,
) -> tl.tuple:
    """Return `state` after `process_block` has updated it with each nonempty block in `[block_min, block_max)`.

    `operands` and `loop` hold the loop invariants for `process_block`. `counts_from_zero` makes the induction variable
    start at 0, at the cost of one register. Set it if `block_min` depends on an earlier loop, such as the search of
    `cu_seqlens`: Triton does not pipeline a loop with such a lower bound.
    """
    num_stages: tl.constexpr = 1 if zero_masked_operands else config.num_stages
    # With LICM, each matrix instruction's operand addresses would stay in registers. That spills, or makes ptxas
    # serialize wgmma.
    if config.score_mod_ir.mask_bounds is None:
        needs_mask_mod = tl.cast(config.score_mod_ir.mask is not None, tl.int1)
        base = block_min if counts_from_zero else 0
        begin = 0 if counts_from_zero else block_min
        for i in tl.range(begin, block_max - base, num_stages=num_stages, disable_licm=True):
            state = process_block(
                state, base + i, needs_mask_mod, operands, loop, zero_masked_operands, views, sizes, config
            )
    else:
        num_bitmasks = (block_max - block_min + BLOCKS_PER_BITMASK - 1) // BLOCKS_PER_BITMASK
        for bitmask_idx in tl.range(num_bitmasks, disable_licm=True):
            base = block_min + bitmask_idx * BLOCKS_PER_BITMASK
            blocks = base + tl.arange(0, BLOCKS_PER_BITMASK)[:, None]
            coords = get_block_coords(blocks, loop, config)
            num_nonempty, pending, full = _classify_blocks(coords, blocks, block_max, views, sizes, config)
            for _ in tl.range(num_nonempty, num_stages=num_stages, disable_licm=True):
                lowest_bit = pending & -pending
                # Count trailing zeros, by reading the exponent of `lowest_bit` as a float32.
                bit_index = (lowest_bit.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 0xFF) - 127
                block, is_partial = base + bit_index, (full & lowest_bit) == 0
                pending ^= lowest_bit
                state = process_block(
                    state, block, is_partial, operands, loop, zero_masked_operands, views, sizes, config
                )
    return state
