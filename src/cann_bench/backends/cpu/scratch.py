"""The size and offset of each buffer in a thread's scratch memory."""

import ctypes
from typing import Any, NamedTuple

from cann_bench.backends.cpu.compiler.records import Record, View, is_subclass
from cann_bench.backends.cpu.compiler.target import CACHE_LINE, LANES, PAGE_BYTES, PANEL_WIDTH
from cann_bench.backends.cpu.data.job import Job
from cann_bench.backends.cpu.data.matrices import KV_PANEL_STRIDE, Q_PANEL_STRIDE, ROW_STRIDE
from cann_bench.backends.cpu.data.tiling import BLOCK_M, BLOCK_N, PREFETCH_ROWS, ceil_div, round_up
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.kernels.decode import MAX_PREFETCH_KEYS, MAX_STEP_KEYS
from cann_bench.backends.cpu.micro.decode import MAX_MR
from cann_bench.backends.cpu.schedule.forward import MAX_SEGMENTS

WORKER_BYTES = round_up(ctypes.sizeof(Worker), PAGE_BYTES)


class Buffer(NamedTuple):
    bytes: int
    strides: tuple[int, ...] = ()  # the fields of its view that follow the address


def _make_float_buffer(count: int, *strides: int) -> Buffer:
    return Buffer(4 * count, strides)


def _make_int_buffer(count: int) -> Buffer:
    return Buffer(8 * count)


def _count_block_floats(width: int) -> int:
    return ceil_div(width, PANEL_WIDTH) * Q_PANEL_STRIDE


def _make_kv_buffer(width: int) -> Buffer:
    """Return the buffer of a `Matrix` [BLOCK_N, width]."""
    return _make_float_buffer(ceil_div(width, PANEL_WIDTH) * KV_PANEL_STRIDE, KV_PANEL_STRIDE, 0)


def _make_row_buffer(job: Job, width: int) -> Buffer:
    """Return the buffer of a `BlockedMatrix` [max_task_rows, width], transposed or not."""
    return _make_float_buffer(job.max_task_rows // BLOCK_M * _count_block_floats(width), _count_block_floats(width))


_SCORE_TILE = _make_float_buffer((BLOCK_N + LANES) * ROW_STRIDE)  # transposing a mask writes up to LANES extra rows


def get_common_buffers(job: Job, stack_depth: int = MAX_SEGMENTS.bit_length()) -> dict[str, Buffer]:
    """Return the buffers of `Scratch`. `stack_depth` is the depth of the tree in which segments merge."""
    num_rows, block_floats = job.max_task_rows, 2 * ROW_STRIDE + _count_block_floats(job.v.width)  # of `OnlineSoftmax`
    qk_width = max(job.qk.a.width, job.decode.q_packing.width)
    key_table = _make_int_buffer(2 * BLOCK_N + PREFETCH_ROWS)
    state_floats, num_scale_rows = num_rows // BLOCK_M * block_floats, BLOCK_N * min(job.batch.num_kv_heads, BLOCK_M)
    temp_floats = _count_block_floats(max(qk_width, job.v.width, BLOCK_N))
    mask_rows = num_rows * job.masking.has_mask_mod
    return {
        **dict.fromkeys(("token_idx", "head_idx", "key_begins", "key_ends"), _make_int_buffer(num_rows)),
        **dict.fromkeys(("nonempty_begins", "nonempty_ends", "full_ends"), _make_int_buffer(mask_rows)),
        "row_addresses": _make_int_buffer(BLOCK_M + PREFETCH_ROWS),
        **dict.fromkeys(("row_factors", "row_scale"), _make_float_buffer(BLOCK_M)),
        "vector_key_ends": _make_int_buffer(BLOCK_M // LANES),
        **dict.fromkeys(("positions", "k_addresses", "rope_addresses", "v_addresses", "scale_addresses"), key_table),
        "topk_positions": _make_int_buffer(job.batch.indices.width),
        **dict.fromkeys(("prefetch_key_idx", "prefetch_head_idx"), _make_int_buffer(BLOCK_M * MAX_STEP_KEYS)),
        "key_addresses": _make_int_buffer(BLOCK_N + MAX_PREFETCH_KEYS),
        "prefetch_addresses": _make_int_buffer(MAX_STEP_KEYS),
        "partial_scores": _make_float_buffer(MAX_STEP_KEYS * MAX_MR * LANES),
        "queries": _make_row_buffer(job, qk_width),
        "keys": _make_kv_buffer(qk_width),
        "values": _make_kv_buffer(job.v.width),
        "scores": _SCORE_TILE,
        "biases": _SCORE_TILE,
        "k_scales": _make_float_buffer(num_scale_rows * job.scales.k_stored_scales.width),
        "v_scales": _make_float_buffer(num_scale_rows * job.scales.v_stored_scales.width),
        "gathered_mask": _make_float_buffer(BLOCK_M * BLOCK_N),
        "temp_buffer": _make_float_buffer(temp_floats, Q_PANEL_STRIDE, 0),
        "state_stack": _make_float_buffer(stack_depth * state_floats, block_floats, state_floats),
    }


def get_gradient_buffers(job: Job) -> dict[str, Buffer]:
    width = job.gradients.dk.b.width
    return {
        **dict.fromkeys(("row_max", "log_row_sum", "delta"), _make_float_buffer(job.max_task_rows)),
        **dict.fromkeys(("queries", "acc_dq"), _make_row_buffer(job, width)),
        **dict.fromkeys(("grad_out", "grad_out_transposed"), _make_row_buffer(job, job.v.width)),
        "keys": _make_kv_buffer(width),
        **dict.fromkeys(("ds", "score_mod_grad", "qk"), _SCORE_TILE),
    }


def get_buffers(job: Job) -> list[tuple[Record, dict[str, Buffer]]]:
    """Return each record of offsets that `job` uses, with its buffers."""
    if job.gradients.grad_out.is_present():
        return [(job.scratch, get_common_buffers(job, 0)), (job.grad_scratch, get_gradient_buffers(job))]
    return [(job.scratch, get_common_buffers(job))]


def assign_offsets(job: Job) -> None:
    """Fill in the buffer offsets and `scratch_bytes` of `job`."""
    end = ctypes.sizeof(Worker)
    for offsets, buffers in get_buffers(job):
        end = _assign_record_offsets(offsets, buffers, end)
    job.schedule.scratch_bytes = round_up(end + CACHE_LINE, PAGE_BYTES)


def _assign_record_offsets(offsets: Record, buffers: dict[str, Buffer], end: int) -> int:
    """Lay out `buffers` from `end` on, separated by guard lines that tests check, and return the new end."""
    if unmatched := buffers.keys() ^ offsets.fields.keys():
        raise LookupError(f"each buffer must have one size, but these do not: {sorted(unmatched)}")
    for name, field_type in offsets.fields.items():
        start = round_up(end, CACHE_LINE) + CACHE_LINE
        offset: Any = field_type(start, *buffers[name].strides) if is_subclass(field_type, View) else start
        setattr(offsets, name, offset)
        end = start + buffers[name].bytes
    return end
