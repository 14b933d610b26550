"""Validates the values of a call's index tensors and scales. Every address is computed from validated values."""

import math

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.data.errors import ErrorCode
from cann_bench.backends.cpu.data.job import BaseJob, ErrorRecord, Job
from cann_bench.backends.cpu.data.operand import Operand
from cann_bench.backends.cpu.data.sequences import SequenceInfo
from cann_bench.backends.cpu.data.tiling import ceil_div


@routine
def validate_common(job: BaseJob) -> bool:
    """Return whether `cu_seqlens` and the per-head scales are valid, which `Batch.get_sequence` requires."""
    batch, scales = job.batch, job.scales
    _validate_cu_seqlens(job, batch.cu_seqlens_q, batch.seqlen_q, ErrorCode.Q_START.value, ErrorCode.Q_ENTRY.value)
    _validate_cu_seqlens(job, batch.cu_seqlens_k, batch.seqlen_k, ErrorCode.K_START.value, ErrorCode.K_ENTRY.value)
    for head in range(batch.num_kv_heads if scales.k_scales.is_present() or scales.v_scales.is_present() else 0):
        k_scale, v_scale = scales.get_k_scale(head), scales.get_v_scale(head)
        for scale, code in (k_scale, ErrorCode.K_SCALE.value), (v_scale, ErrorCode.V_SCALE.value):
            validate_range(job.error, 2.0**-126 <= scale < math.inf, True, True, code, head)
    return job.error.code == 0


@routine
def validate_attention(job: Job) -> bool:
    batch, mask, error = job.batch, job.masking.mask, job.error
    mask_length = mask.width if mask.is_present() and mask.width != 1 else batch.seqlen_k
    for batch_idx in range(batch.batch_size if validate_common(job) else 0):
        sequence, max_offset = batch.get_sequence(batch_idx), job.max_q_offset
        if not (
            validate_range(error, sequence.seqlen_k, 0, batch.seqlen_k, ErrorCode.LENGTH.value, batch_idx)
            and validate_range(error, sequence.seqlen_k, 0, mask_length, ErrorCode.MASK_LENGTH.value, batch_idx)
            and validate_range(error, sequence.q_offset, -max_offset, max_offset, ErrorCode.OFFSET.value, batch_idx)
            and validate_pages(job, batch_idx, 0, sequence.seqlen_k)
            and _validate_indices(job, sequence)
        ):
            break
    return error.code == 0


@routine
def validate_pages(job: BaseJob, batch_idx: int, begin: int, end: int) -> bool:
    """Return whether the pages of positions `[begin, end)` are valid. Other entries of the block table are ignored."""
    batch = job.batch
    if batch.block_table.is_present() and begin < end:
        for entry in range(begin // batch.page_size, ceil_div(end, batch.page_size)):
            page = batch.block_table.load_index(batch_idx, 0, entry)
            if not 0 <= page < batch.num_pages:
                return validate_range(job.error, page, 0, batch.num_pages - 1, ErrorCode.PAGE.value, batch_idx)
    return True


@routine
def _validate_indices(job: BaseJob, sequence: SequenceInfo) -> bool:
    indices, batch_idx = job.batch.indices, sequence.batch_idx
    for token in range(sequence.seqlen_q if indices.is_present() else 0):
        for entry in range(indices.width):
            position = indices.load_index(batch_idx, sequence.q_start + token, entry)
            if not -1 <= position < sequence.seqlen_k:
                return validate_range(job.error, position, -1, sequence.seqlen_k - 1, ErrorCode.INDEX.value, batch_idx)
    return True


@routine
def _validate_cu_seqlens(job: BaseJob, cu_seqlens: Operand, num_tokens: int, start_code: int, code: int) -> None:
    """Record an error unless `cu_seqlens` rises from 0 to at most `num_tokens`. Any later rows are padding."""
    if cu_seqlens.is_present():
        validate_range(job.error, cu_seqlens.load_index(0, 0, 0), 0, 0, start_code, 0)
        for i in range(1, job.batch.batch_size + 1):
            previous = cu_seqlens.load_index(i - 1, 0, 0)
            validate_range(job.error, cu_seqlens.load_index(i, 0, 0), previous, num_tokens, code, i)


@routine
def validate_range(error: ErrorRecord, value: int, min_value: int, max_value: int, code: int, index: int) -> bool:
    """Record `code` if `value` is out of range and is the first error. Return whether no error is recorded."""
    if not min_value <= value <= max_value and error.code == 0:
        error.code, error.index = code, index
        error.value, error.min_value, error.max_value = value, min_value, max_value
    return error.code == 0
