"""Partitions a call into work tiles, on the host. `steps.scheduler` maps them to programs, on the device."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

from triton import cdiv

from cann_bench.backends.triton.call import MAX_COUNT, DeviceCall
from cann_bench.backends.triton.configs import ForwardConfig
from cann_bench.backends.triton.head_dim import MIN_DOT_SIZE
from cann_bench.backends.triton.sizes import SequenceSizes, TiledSizes

_L2_BUDGET_BYTES = 16 * 2**20  # of keys and values that concurrent programs should share
_MAX_SPLITS = 128
# Latencies, as the bytes that an SM could load meanwhile. They are estimates: about one and four microseconds.
_PROLOGUE_BYTES, _COMBINE_BYTES = 2**15, 2**17


def compute_grid(
    sizes: SequenceSizes, is_varlen: bool, num_rows: int, block_size: int, topk: int = 0
) -> dict[str, Any]:
    """Return the `TileGrid` fields for `num_rows` rows (or keys) of each (batch, KV head) in blocks of `block_size`."""
    num_blocks = num_rows // block_size + sizes.batch_size + 1 if is_varlen else cdiv(num_rows, block_size)
    num_batch_heads = sizes.num_kv_heads * (1 if is_varlen else sizes.batch_size)
    if (count := max(num_rows, sizes.seqlen_k, topk, num_blocks * num_batch_heads)) > MAX_COUNT:
        raise ValueError(f"the Triton back end counts tokens, rows and tiles to {MAX_COUNT}, but this call has {count}")
    return {"num_blocks": num_blocks, "num_batch_heads": num_batch_heads, "l2_swizzle_size": 1, "num_splits": 1}


def make_tiled_sizes(call: DeviceCall, num_rows: int, block_size: int) -> TiledSizes:
    """Return the sizes of a launch without KV splits, in which the heads that run together share L2."""
    sizes = call.make_sizes()
    grid = compute_grid(sizes, call.problem.is_varlen, num_rows, block_size, sizes.topk)
    heads_in_l2 = max(_L2_BUDGET_BYTES // max(call.estimate_seqlens()[1] * call.kv_bytes_per_token, 1), 1)
    grid["l2_swizzle_size"] = cdiv(grid["num_batch_heads"], cdiv(grid["num_batch_heads"], heads_in_l2))
    return TiledSizes(**vars(sizes), **grid)


def make_forward_sizes(call: DeviceCall, config: ForwardConfig) -> TiledSizes:
    """Return the sizes of a forward launch, with the number of KV splits that should be fastest."""
    problem, (seqlen_q, seqlen_k) = call.problem, call.estimate_seqlens()
    sizes = make_tiled_sizes(call, problem.seqlen_q * config.rows_per_token, config.block_m)
    num_tiles, num_rows = sizes.num_work_tiles, seqlen_q * problem.q_heads_per_kv_head
    if problem.is_varlen and "indices" not in call.tensors:  # the grid is an upper bound, and its other tiles are empty
        num_tiles = min(num_tiles, problem.batch_size * problem.num_kv_heads * cdiv(num_rows, config.block_m))
    # One program keeps an SM busy, unless it has so few rows that it mostly waits for memory.
    max_resident_programs = call.target.num_sms * (2 if config.block_m <= MIN_DOT_SIZE else 1)
    block_bytes = max(config.block_n * call.kv_bytes_per_token, 1)
    partial_bytes = 8 * min(num_rows, config.block_m) * problem.head_dim_v  # float32, written and read
    costs = (_PROLOGUE_BYTES + partial_bytes) / block_bytes, _COMBINE_BYTES / block_bytes
    if call.target.compiler is None:  # so that small tests under the interpreter reach the combine kernel
        costs = 0.0, 0.0
    num_splits = _choose_num_splits(max(num_tiles, 1), cdiv(seqlen_k, config.block_n), max_resident_programs, *costs)
    return replace(sizes, num_splits=num_splits)


@lru_cache(maxsize=4096)
def _choose_num_splits(
    num_tiles: int, num_n_blocks: int, max_resident_programs: int, prologue_cost: float, combine_cost: float
) -> int:
    """Return the `num_splits <= _MAX_SPLITS` with the lowest estimated latency. Costs are in main-loop iterations."""

    def estimate_latency(num_splits: int) -> float:
        num_waves = cdiv(num_tiles * num_splits, max_resident_programs)
        return num_waves * (cdiv(num_n_blocks, num_splits) + prologue_cost) + combine_cost * (num_splits > 1)

    max_splits = max(min(num_n_blocks, 4 * max_resident_programs // num_tiles, _MAX_SPLITS), 1)
    return min(range(1, max_splits + 1), key=estimate_latency)
