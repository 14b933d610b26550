"""Maps a sequence's tokens to addresses: dense, varlen or paged. `kernels.validation` checks every value read here."""

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import microkernel, routine
from cann_bench.backends.cpu.compiler.records import Record, View
from cann_bench.backends.cpu.compiler.staging import Ints
from cann_bench.backends.cpu.data.matrices import KeyRange
from cann_bench.backends.cpu.data.operand import Operand
from cann_bench.backends.cpu.data.tiling import KEY_UNROLL
from cann_bench.spec import window

get_key_begin, get_key_end = routine(window.get_key_begin), routine(window.get_key_end)


class SequenceInfo(View):
    """Describes one sequence of the batch."""

    batch_idx: int
    q_start: int  # the first token in varlen tensors
    seqlen_q: int
    k_start: int
    seqlen_k: int
    q_offset: int  # the position of the first query


class Batch(Record):
    """Holds a call's sizes and the index tensors that locate its sequences."""

    batch_size: int
    seqlen_q: int  # as in `Problem`; in `append_kv`, the number of new tokens
    seqlen_k: int
    num_kv_heads: int
    q_heads_per_kv_head: int
    window_left: int
    window_right: int
    q_offset: int
    has_q_offset: bool
    num_pages: int
    page_size: int
    q_offsets: Operand
    cu_seqlens_q: Operand
    cu_seqlens_k: Operand
    cache_seqlens: Operand
    block_table: Operand
    indices: Operand

    @routine
    def get_sequence(self, batch_idx: int) -> SequenceInfo:
        queries = _get_token_range(self.cu_seqlens_q, batch_idx, self.seqlen_q)
        keys = _get_token_range(self.cu_seqlens_k, batch_idx, self.seqlen_k)
        seqlen_q, seqlen_k = queries.end - queries.begin, keys.end - keys.begin
        if self.cache_seqlens.is_present():
            seqlen_k = self.cache_seqlens.load_index(batch_idx, 0, 0)
        q_offset = self.q_offset if self.has_q_offset else seqlen_k - seqlen_q
        if self.q_offsets.is_present():
            q_offset = self.q_offsets.load_index(batch_idx, 0, 0)
        return SequenceInfo(batch_idx, queries.begin, seqlen_q, keys.begin, seqlen_k, q_offset)

    @routine
    def get_window(self, sequence: SequenceInfo, token: int) -> KeyRange:
        position = sequence.q_offset + token
        begin = get_key_begin(position, self.window_left, sequence.seqlen_k)
        return KeyRange(begin, get_key_end(position, self.window_right, sequence.seqlen_k))

    @routine
    def locate_tokens(self, sequence: SequenceInfo, tensor: Operand, positions: Ints, count: int, out: Ints) -> None:
        """Write to `out` the address of head 0 of `tensor` at the first `count` key `positions`."""
        stride, batch_idx = tensor.token_stride, sequence.batch_idx
        if not self.block_table.is_present():
            _locate_contiguous(tensor.get_address(batch_idx, sequence.k_start, 0), stride, positions, count, out)
            return
        page_begin = page_end = base = 0
        for t in range(count):
            position = positions[t]
            if not page_begin <= position < page_end:
                entry = position // self.page_size
                page_begin, page_end = entry * self.page_size, (entry + 1) * self.page_size
                base = tensor.get_address(self.block_table.load_index(batch_idx, 0, entry), -page_begin, 0)
            out[t] = base + position * stride


@microkernel
def _locate_contiguous(base: int, stride: int, positions: Ints, count: int, addresses: Ints) -> None:
    """Write `base + positions * stride` to `addresses`, for `count` rounded up to `KEY_UNROLL`."""
    for t in st.for_range(0, count, KEY_UNROLL):
        (addresses + t).store((positions + t).load(lanes=KEY_UNROLL) * stride + base)


@routine
def _get_token_range(cu_seqlens: Operand, batch_idx: int, default_length: int) -> KeyRange:
    if cu_seqlens.is_present():
        return KeyRange(cu_seqlens.load_index(batch_idx, 0, 0), cu_seqlens.load_index(batch_idx + 1, 0, 0))
    return KeyRange(0, default_length)
