"""Estimates run time, in multiply-adds."""

from cann_bench.backends.cpu.compiler.functions import routine
from cann_bench.backends.cpu.data.job import Job
from cann_bench.backends.cpu.data.sequences import SequenceInfo

MIN_THREAD_COST = 400_000  # less work takes less time than waking a thread
_KEY_LOAD_COST = 8  # reading a key from memory takes as long as multiplying it by this many rows
_ROW_OVERHEAD = 16  # loading a query and storing its result take as long as this many keys


@routine
def estimate_cost(job: Job, sequence: SequenceInfo, row_begin: int, num_rows: int) -> int:
    """Return the cost of `num_rows` rows of one KV head, from the windows of the first and the last."""
    batch, num_keys = job.batch, 0
    for row in row_begin, row_begin + num_rows - 1:
        window = batch.get_window(sequence, row // batch.q_heads_per_kv_head)
        window_keys = max(window.end - window.begin, 0)
        num_keys += min(batch.indices.width, sequence.seqlen_k) if batch.indices.is_present() else window_keys
    row_width = job.q.width + job.q_rope.width + job.v.width + 1
    return (num_keys // 2 + _ROW_OVERHEAD) * (num_rows + _KEY_LOAD_COST) * row_width


@routine
def estimate_total_cost(job: Job) -> int:
    batch, total = job.batch, 0
    for batch_idx in range(batch.batch_size if batch.q_heads_per_kv_head else 0):
        sequence = batch.get_sequence(batch_idx)
        num_key_lists = sequence.seqlen_q if batch.indices.is_present() else 1
        if sequence.seqlen_q:
            num_rows = sequence.seqlen_q * batch.q_heads_per_kv_head // num_key_lists
            total += batch.num_kv_heads * num_key_lists * estimate_cost(job, sequence, 0, num_rows)
    return total
