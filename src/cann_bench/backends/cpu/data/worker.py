"""The state of one thread: its task, its current tile and its scratch memory."""

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.compiler.records import Record
from cann_bench.backends.cpu.compiler.staging import Floats, Ints
from cann_bench.backends.cpu.data.matrices import BlockedMatrix, KeyRange, Matrix, OnlineSoftmax, Panel, RowAddresses
from cann_bench.backends.cpu.data.sequences import SequenceInfo
from cann_bench.backends.cpu.data.tiling import BLOCK_N


class Task(Record):
    """Covers a range of one sequence's rows and keys. Row r of a KV head is query `r // q_heads_per_kv_head`."""

    index: int
    batch_idx: int
    kv_head: int  # the first KV head
    num_kv_heads: int  # processed together on the decode path, and otherwise in sequence
    row_begin: int
    num_rows: int  # per KV head
    is_decode: bool
    split_idx: int  # the KV split; in the backward pass, a split of the rows
    num_splits: int
    shared_offset: int  # of the splits' partial results in `Schedule.shared_buffer`

    # Only in the forward pass
    key_begin: int  # where segment 0 starts
    keys_per_segment: int
    num_segments: int  # over all splits
    segments_per_split: int  # a power of two

    # Only in the backward pass
    shared_floats: int  # the size of dK and dV at `shared_offset`, or 0 if they are thread-local
    mask_predecessor: int  # the previous task that adds to the same elements of `grad_mask`, or -1


class Tile(Record):
    """Covers up to `BLOCK_M` rows and one block of `BLOCK_N` keys. Key indices are relative to `block_start`."""

    row_begin: int
    num_rows: int
    block_start: int
    key_begin: int  # a multiple of KEY_UNROLL
    key_end: int  # a multiple of KEY_UNROLL
    needs_mask: bool  # whether `Scratch.biases` changes any score


class DecodeLoop(Record):
    """Holds the loop sizes of the decode path, derived from a `PrefetchConfig` for heads that are read together."""

    num_heads: int
    keys_per_step: int  # `kernels.decode` defines pass, step and period
    keys_per_period: int
    prefetch_keys: int  # the keys past the end of a pass that are prefetched


class BlockPrefetcher(Record):
    """Tracks the keys and values of the next block that register tiles have yet to prefetch."""

    keys: RowAddresses  # with widths in bytes
    values: RowAddresses
    next_key: int
    key_end: int
    keys_per_register_tile: int


class Scratch(Record):
    """Points to a thread's buffers. `scratch.py` defines their sizes."""

    # [task rows], with the last row repeated to fill a vector
    token_idx: Ints
    head_idx: Ints
    key_begins: Ints  # each row's window is `[key_begins, key_ends)`
    key_ends: Ints
    nonempty_begins: Ints  # these three bound `mask_mod`: see `compute_row_bounds`
    nonempty_ends: Ints
    full_ends: Ints
    row_addresses: Ints
    # [BLOCK_M]
    row_factors: Floats  # a temporary, such as the epilogue's 1 / row_sum
    row_scale: Floats  # rescales `acc_o` to the new `row_max`
    vector_key_ends: Ints  # [BLOCK_M / LANES], the end of the keys in the windows of each vector of rows
    # [BLOCK_N + prefetched keys]
    positions: Ints  # of each key in its sequence
    k_addresses: Ints
    rope_addresses: Ints
    v_addresses: Ints
    scale_addresses: Ints
    topk_positions: Ints  # [top-k], the entries of `indices` that are in the query's window
    # The decode path: see `kernels.decode`
    key_addresses: Ints  # of head 0 for each key of this pass, then of the next pass
    prefetch_key_idx: Ints  # for each row of a period, the key and head to prefetch
    prefetch_head_idx: Ints
    prefetch_addresses: Ints  # [keys of a step]
    partial_scores: Floats  # [keys of a step, MAX_MR, LANES], before the reduction across lanes

    queries: BlockedMatrix  # [head_dim, BLOCK_M] per row block; not transposed on the decode path
    keys: Matrix  # [BLOCK_N, head_dim]
    values: Matrix  # [BLOCK_N, head_dim_v]
    scores: Panel  # [BLOCK_N, BLOCK_M], S and then P
    biases: Panel  # [BLOCK_N, BLOCK_M], the mask as an additive bias
    k_scales: Floats  # for `BlockScales`
    v_scales: Floats
    gathered_mask: Floats  # [BLOCK_M, BLOCK_N], for a mask whose columns are not contiguous
    temp_buffer: Matrix
    state_stack: OnlineSoftmax  # the partial results of segments that are not merged yet


class GradientScratch(Record):
    # [task rows]
    row_max: Floats
    log_row_sum: Floats
    delta: Floats

    queries: BlockedMatrix
    grad_out: BlockedMatrix  # [BLOCK_M, head_dim_v] per row block
    grad_out_transposed: BlockedMatrix  # [head_dim_v, BLOCK_M] per row block
    acc_dq: BlockedMatrix  # [BLOCK_M, head_dim] per row block, like `queries`
    keys: Matrix
    ds: Panel  # [BLOCK_N, BLOCK_M], dP and then dS
    score_mod_grad: Panel  # [BLOCK_N, BLOCK_M], the derivative of `score_mod`
    qk: Panel  # [BLOCK_N, BLOCK_M], the inputs of `score_mod`, if a captured gradient needs them


class PackedKVState(Record):
    """Identifies the finite K and V block in scratch memory, which the tasks of a one-block sequence can reuse."""

    batch_idx: int
    kv_head: int
    block_start: int
    begin: int
    end: int  # 0 if nothing is reusable


class Worker(Record):
    scratch: Scratch
    grad_scratch: GradientScratch
    task: Task
    tile: Tile
    decode_loop: DecodeLoop
    packed_kv: PackedKVState
    prefetcher: BlockPrefetcher
    sequence: SequenceInfo
    num_rows: int  # over all of the task's KV heads
    num_keys: int  # in the sequence, or in the query's top-k list
    key_end: int  # of the keys that the task reads
    uninitialized_blocks: int  # a bit for each row block whose `acc_o` has not been written yet
    num_retired_tasks: int  # the leading tasks that are known to have released `Schedule.shared_buffer`

    @routine
    def get_window_union(self, row: int, num_rows: int) -> KeyRange:
        """Return the keys of the current block that are in the window of any of `num_rows` rows from `row`."""
        begin, end = self.scratch.key_begins[row], self.scratch.key_ends[row + num_rows - 1]
        return KeyRange(max(begin - self.tile.block_start, 0), min(end - self.tile.block_start, BLOCK_N))

    @routine
    def get_window_intersection(self) -> KeyRange:
        """Return the keys that are in the window of every row of the tile."""
        scratch, tile = self.scratch, self.tile
        begin, end = scratch.key_begins[tile.row_begin + tile.num_rows - 1], scratch.key_ends[tile.row_begin]
        return KeyRange(begin - tile.block_start, end - tile.block_start)
