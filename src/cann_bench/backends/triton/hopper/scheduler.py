"""The persistent tile scheduler. Each warp group of a program runs it, and all find the same work tiles.

A program that takes several tiles loads the next one's operands during this one's epilogue.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cann_bench.backends.triton.configs import AttentionConfig
from cann_bench.backends.triton.hopper.configs import HopperSizes
from cann_bench.backends.triton.hopper.layouts import WGMMA_M, make_row_lanes, make_search_lanes
from cann_bench.backends.triton.steps.ranges import LoopRange, get_key_range, get_n_block_min_max
from cann_bench.backends.triton.steps.rows import RowBlock, get_packed_rows, get_token_bounds
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo, WorkTile, get_m_tile
from cann_bench.backends.triton.views import Views


class KeyLoopTile(NamedTuple):
    """A work tile of a kernel that loops over keys."""

    tile: WorkTile
    seqlen: SeqlenInfo
    key_range: LoopRange
    n_block_min: gl.tensor
    num_n_blocks: gl.tensor  # at least 1: a tile without keys takes one block, all of which is masked


@gluon.jit
def count_program_tiles(sizes: HopperSizes) -> gl.tensor:
    tiles_per_wave = gl.num_programs(0) * sizes.tiles_per_round
    remaining = sizes.num_work_tiles % tiles_per_wave - gl.program_id(0) * sizes.tiles_per_round
    return sizes.num_work_tiles // tiles_per_wave * sizes.tiles_per_round + gl.minimum(
        gl.maximum(remaining, 0), sizes.tiles_per_round
    )


@gluon.jit
def get_tile_index(tile_count: gl.tensor, sizes: HopperSizes) -> gl.tensor:
    """Return the program's work tile number `tile_count`.

    Pairs are the longest tile and the shortest, then the second longest and the second shortest, and so on. Under a
    causal mask they all cost the same.
    """
    tile_idx = tile_count * gl.num_programs(0) + gl.program_id(0)
    if sizes.tiles_per_round > 1:
        tile_idx = ((tile_count >> 1) * gl.num_programs(0) + gl.program_id(0)) * 2 + (tile_count & 1)
        rank = tile_idx % sizes.num_blocks
        tile_idx += gl.where(rank & 1 == 0, rank >> 1, sizes.num_blocks - 1 - (rank >> 1)) - rank
    return tile_idx


@gluon.jit
def get_key_loop_tile(tile_count: gl.tensor, views: Views, sizes: HopperSizes, config: AttentionConfig) -> KeyLoopTile:
    tile, seqlen = get_m_tile(get_tile_index(tile_count, sizes), make_search_lanes(), views, sizes, config)
    first_token, last_token = get_token_bounds(tile, tile.block_idx * config.block_m, config.block_m, config)
    key_range = get_key_range(first_token, last_token, seqlen, sizes)
    n_block_min, n_block_max = get_n_block_min_max(tile, key_range, last_token < first_token, views, sizes, config)
    if views.indices is not None:  # a tile without tokens has no row of `indices`, so it must read no entry
        n_block_min = gl.where(n_block_min < n_block_max, n_block_min, gl.cdiv(sizes.topk, config.block_n))
    return KeyLoopTile(tile, seqlen, key_range, n_block_min, gl.maximum(n_block_max - n_block_min, 1))


@gluon.jit
def get_consumer_rows(
    work: KeyLoopTile, row_group: gl.constexpr, layout: gl.constexpr, config: AttentionConfig
) -> RowBlock:
    """Return the tile's rows from `64 * row_group`."""
    first_row = work.tile.block_idx * config.block_m + row_group * WGMMA_M
    return get_packed_rows(work.tile, first_row, make_row_lanes(WGMMA_M, layout), config)
