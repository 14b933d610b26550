"""The combine kernel of split-KV, which merges the splits' states in a fixed order. It serves every family."""

import triton
import triton.language as tl

from cann_bench.backends.triton.configs import CombineConfig
from cann_bench.backends.triton.sizes import CombineSizes
from cann_bench.backends.triton.steps.epilogue import get_statistics_ptrs, store_output
from cann_bench.backends.triton.steps.memory import get_row_ptr, load_tile, store_tile
from cann_bench.backends.triton.steps.rows import RowBlock
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo, for_each_work_tile, load_padding_start
from cann_bench.backends.triton.steps.softmax import ROW_MAX_INIT, SoftmaxState, init_state, rescale_state
from cann_bench.backends.triton.views import Views


@triton.jit
def _combine_row(row_idx: tl.tensor, views: Views, sizes: CombineSizes, config: CombineConfig) -> None:
    head, token = row_idx % sizes.num_q_heads, row_idx // sizes.num_q_heads
    batch_idx, token = token // sizes.seqlen_q, token % sizes.seqlen_q
    state = init_state(1, 1, config)
    for first in range(0, sizes.num_splits, config.block_splits):
        split_idx = first + tl.arange(0, config.block_splits)
        row_ptrs = get_row_ptr(views.out_partial, batch_idx, token, head * sizes.num_splits + split_idx)
        is_valid = split_idx < sizes.num_splits
        split_max = tl.load(get_statistics_ptrs(row_ptrs, views), mask=is_valid, other=ROW_MAX_INIT)  # [block_splits]
        split_o = load_tile(views.out_partial, row_ptrs, is_valid, config.head_dim_v, tl.float32)
        state, split_scale = rescale_state(state, split_max[None, :], 0, sizes, config)  # [1, block_splits]
        acc_o: tl.tuple = ()
        for i in tl.static_range(len(split_o)):
            acc_o += (state.acc_o[i] + tl.sum(tl.trans(split_scale) * split_o[i], 0, keep_dims=True),)
        row_sums: tl.tuple = ()
        for i in tl.static_range(config.num_row_sums):
            split_sum = tl.load(get_statistics_ptrs(row_ptrs, views) + (1 + i), mask=is_valid, other=0.0)
            row_sums += (state.row_sums[i] + tl.sum(split_scale * split_sum[None, :], 1, keep_dims=True),)
        state = SoftmaxState(state.row_max, row_sums, acc_o)

    state = SoftmaxState(state.row_max, [tl.sum(row_sum, 1) for row_sum in state.row_sums], state.acc_o)
    is_padding = False if views.cu_seqlens_q is None else token >= load_padding_start(views.cu_seqlens_q, sizes)
    seqlen, lane = SeqlenInfo(batch_idx, 0, 0, 0, 0, 0, False, is_padding), tl.arange(0, 1)
    row = RowBlock(token + lane, head + lane, lane == 0, token, token)
    kv_head = head // config.q_heads_per_kv_head
    store_output(state, seqlen, row, kv_head, store_tile, config.head_dim_v, views, sizes, config)


@triton.jit
def combine_splits(views: Views, sizes: CombineSizes, config: tl.constexpr) -> None:
    for_each_work_tile(_combine_row, views, sizes, config)
