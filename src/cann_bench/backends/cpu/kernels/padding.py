"""Fills the rows of a result that no task writes, such as the padding after the last sequence of a varlen batch."""

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.data.operand import Operand
from cann_bench.backends.cpu.data.sequences import Batch
from cann_bench.backends.cpu.micro.row_ops import clear_bytes


@routine
def _clear_tokens(tensor: Operand, batch_idx: int, begin: int, end: int, num_heads: int) -> None:
    for token in range(begin, end if tensor.is_present() else begin):
        for head in range(num_heads):
            clear_bytes(tensor.get_address(batch_idx, token, head), tensor.width * tensor.itemsize)


@routine
def clear_padding_queries(batch: Batch, tensor: Operand) -> None:
    begin = _count_used_tokens(batch, batch.cu_seqlens_q, batch.seqlen_q)
    _clear_tokens(tensor, 0, begin, batch.seqlen_q, batch.num_kv_heads * batch.q_heads_per_kv_head)


@routine
def clear_unused_keys(batch: Batch, tensor: Operand) -> None:
    """Zero the padding rows of the gradient `tensor`, and the keys of each sequence that has no queries."""
    begin = _count_used_tokens(batch, batch.cu_seqlens_k, batch.seqlen_k)
    _clear_tokens(tensor, 0, begin, batch.seqlen_k, batch.num_kv_heads)
    for batch_idx in range(batch.batch_size):
        sequence = batch.get_sequence(batch_idx)
        if sequence.seqlen_q * batch.q_heads_per_kv_head == 0:
            _clear_tokens(tensor, batch_idx, sequence.k_start, sequence.k_start + sequence.seqlen_k, batch.num_kv_heads)


@routine
def fill_padding_statistics(batch: Batch, tensor: Operand, value: float) -> None:
    begin = _count_used_tokens(batch, batch.cu_seqlens_q, batch.seqlen_q)
    for token in range(begin, batch.seqlen_q if tensor.is_present() else 0):
        for head in range(batch.num_kv_heads * batch.q_heads_per_kv_head):
            tensor.get_float_ptr(0, token, head)[0] = value


@routine
def _count_used_tokens(batch: Batch, cu_seqlens: Operand, num_tokens: int) -> int:
    return cu_seqlens.load_index(batch.batch_size, 0, 0) if cu_seqlens.is_present() else num_tokens
