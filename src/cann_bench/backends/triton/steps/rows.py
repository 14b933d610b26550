"""Blocks of query rows. GQA is packed: the heads that share a KV head are consecutive rows of each token."""

from typing import NamedTuple

import triton
import triton.language as tl

from cann_bench.backends.triton.configs import AttentionConfig
from cann_bench.backends.triton.steps.memory import get_row_ptr
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo, WorkTile
from cann_bench.backends.triton.views import TensorView


class RowBlock(NamedTuple):
    token: tl.tensor  # [block_m], within the sequence
    head: tl.tensor  # [block_m], or a scalar
    is_valid: tl.tensor  # [block_m]
    first_token: tl.tensor
    last_token: tl.tensor  # less than `first_token` if the block lies past the end of its sequence


@triton.jit
def get_token_bounds(tile: WorkTile, first_row: tl.tensor, num_rows: tl.constexpr, config: AttentionConfig) -> tl.tuple:
    """Return the first and the last token of `num_rows` rows from `first_row`."""
    last_token = tl.minimum((first_row + num_rows - 1) // config.rows_per_token, tile.tokens.length - 1)
    return first_row // config.rows_per_token, last_token


@triton.jit
def get_packed_rows(tile: WorkTile, first_row: tl.tensor, lanes: tl.tensor, config: AttentionConfig) -> RowBlock:
    """Return the rows `first_row + lanes` of the tile's sequence and KV head."""
    rows_per_token: tl.constexpr = tl.constexpr(config.rows_per_token)  # the interpreter has no `int % constexpr`
    if rows_per_token % lanes.shape[0] == 0:  # spelled out, so that the compiler sees that all rows have one token
        token, local_head = first_row // rows_per_token + lanes * 0, first_row % rows_per_token + lanes
    else:
        token, local_head = (first_row + lanes) // rows_per_token, (first_row + lanes) % rows_per_token
    is_valid = token < tile.tokens.length
    if rows_per_token != config.q_heads_per_kv_head:
        is_valid &= local_head < config.q_heads_per_kv_head
    first_token, last_token = get_token_bounds(tile, first_row, lanes.shape[0], config)
    return RowBlock(token, tile.kv_head * config.q_heads_per_kv_head + local_head, is_valid, first_token, last_token)


@triton.jit
def get_query_ptrs(view: TensorView, seqlen: SeqlenInfo, rows: RowBlock) -> tl.tensor:
    return get_row_ptr(view, seqlen.batch_idx, seqlen.q_start + rows.token, rows.head)
