"""The kernel arguments of one call. A plan fills in pointers to the specialized micro-kernels that the call needs."""

from collections.abc import Callable
from typing import Any

from cann_bench.backends.cpu.compiler.records import Record, View
from cann_bench.backends.cpu.compiler.staging import Floats, Ints
from cann_bench.backends.cpu.data.matrices import BlockScales, KeyRange, Matrix, OnlineSoftmax, Panel, RowAddresses
from cann_bench.backends.cpu.data.operand import Operand, Scales
from cann_bench.backends.cpu.data.sequences import Batch
from cann_bench.backends.cpu.data.worker import GradientScratch, Scratch, Task, Worker

PackRows = Callable[[RowAddresses, float, Matrix], bool]
LoadScales = Callable[[RowAddresses, Operand, int, Floats], None]
WriteRows = Callable[[Matrix, Floats, RowAddresses], None]

OVERWRITE, ACCUMULATE, RESCALE = range(3)
"""How a micro-kernel updates C: `C = A @ B`, `C += A @ B`, or `C = row_scale * C + A @ B`."""


class MatmulShape(View):
    """Describes `C[m, n] = A[m, k] @ B[k, n]`, where n is `n_vectors * LANES` and k counts 32-bit words."""

    m: int
    n_vectors: int
    k: int


class Packing(Record):
    """Packs a tensor's rows for one instruction, each followed by its rope part. Columns count 32-bit words."""

    pack_rows: PackRows
    pack_rope: PackRows
    rope_start: int
    width: int  # including the rope part


class MatmulKernels(Record):
    """Holds one instruction's micro-kernels and blocking sizes."""

    matmul: Callable[[Worker, Matrix, Panel, Panel, MatmulShape, int], None]
    matmul_transposed: Callable[[Worker, Panel, Panel, Panel, int, int], None]
    nr_vectors: int  # the maximum width of a register tile
    kc: int  # the rows of B to process at a time, so that they stay in L1


class QKProduct(Record):
    """Reduces over the head dimension: `S.T = K @ Q.T`, or `dP.T = V @ dO.T`."""

    a: Packing
    b: Packing
    kernels: MatmulKernels


class PVProduct(Record):
    """Reduces over keys or query rows, with P or dS as the A operand: `O = P @ V`, dQ, dK or dV."""

    b: Packing
    kernels: MatmulKernels


class UnpackedRows(View):
    """Addresses the keys or values `[begin, end)` of a tile, in the caller's tensor."""

    addresses: Ints  # of each key, for head 0
    offset: int  # in bytes, to the first head that is read
    head_stride: int  # in bytes
    begin: int
    end: int
    width: int
    scales: BlockScales  # from the first head that is read, if the tensor has stored scales


class PrefetchConfig(Record):
    """Configures software prefetching on the decode path. `prefetch_tuning.py` selects one for the processor."""

    keys_per_step: int  # a power of two
    num_streams: int  # interleaved sequential prefetch streams; a power of two
    distance_bytes: int
    non_temporal: bool  # whether prefetches bypass L2 and L3


class DecodeKernels(Record):
    """Holds the micro-kernels of the decode path, which read keys and values in place, without packing."""

    max_rows: int  # per KV head; with more rows, packing the keys is faster
    prefetch: PrefetchConfig
    q_packing: Packing
    matmul_qk: Callable[[Worker, int, UnpackedRows, UnpackedRows, Matrix, int], None]
    matmul_qk_rope: Callable[[Worker, int, UnpackedRows, UnpackedRows, Matrix, int], None]
    matmul_pv: Callable[[Worker, int, UnpackedRows, UnpackedRows, Matrix], None]


class ScoreTransform(Record):
    """Describes the steps between `Q @ K.T` and the softmax."""

    softmax_scale: float  # the product of the next three: see `plan._split_scale`
    q_factor: float  # applied as Q is packed
    score_factor: float  # applied before `score_mod` and the mask
    exponent_factor: float  # applied inside the softmax's exp2
    modifies_scores: bool  # whether `apply_score_mod` is needed even on tiles that need no mask
    has_score_mod_grad: bool  # whether the derivative of `score_mod` differs from 1
    apply_score_mod: Callable[[Any, Worker], None]
    sinks: Operand


class Masking(Record):
    mask: Operand
    scan_mask: Callable[[RowAddresses, Worker], KeyRange]
    gather_row: Callable[[int, int, Ints, int, Floats], int]
    pack_rows: PackRows
    has_mask_mod: bool
    compute_row_bounds: Callable[[Any, Worker], None]
    classify_tile: Callable[[Any, Worker, KeyRange], KeyRange]


class Dropout(Record):
    seed: Operand
    threshold: int
    scale: float


class Results(Record):
    out: Operand
    out_residual: Operand  # the rounding error of `out`, for the backward pass
    lse: Operand
    lse_residual: Operand  # the rounding error of `lse`
    write_rows: WriteRows
    write_residual: WriteRows


class Gradients(Record):
    grad_out: Operand
    grad_lse: Operand
    grad_q: Operand
    grad_k: Operand
    grad_v: Operand
    grad_q_rope: Operand
    grad_k_rope: Operand
    grad_mask: Operand
    delta: Operand
    dp: QKProduct  # dP.T = V @ dO.T
    dq: PVProduct  # dQ = dS @ K
    dk: PVProduct  # dK = dS.T @ Q
    dv: PVProduct  # dV = P.T @ dO
    shares_packing: bool  # whether K and dO, once packed for one product, also serve their other product
    pack_out: PackRows
    pack_residual: PackRows
    write_rows: WriteRows
    has_captured_grads: bool  # whether a captured tensor requires a gradient
    accumulate_captured_grads: Callable[[Any, Worker], None]


class ErrorRecord(Record):
    """Holds the first invalid value that `kernels.validation` found, or any error of `score_mod` or `mask_mod`."""

    code: int
    index: int  # of the invalid entry, or of its sequence
    value: int
    min_value: int
    max_value: int


class Schedule(Record):
    """Distributes one launch among threads. The caller sets the first four fields, and the kernel sets the rest."""

    num_threads: int
    workspace: int
    workspace_bytes: int
    scratch_bytes: int  # per thread

    next_task: Task  # the template that `enqueue_task` copies
    num_tasks: int
    remaining_cost: int
    min_task_cost: int
    shared_buffer: Floats  # holds the partial results of splits
    num_shared_states: int  # its size in the forward pass, where each `OnlineSoftmax` also has a counter
    ring_floats: int  # its size in the backward pass
    counters: Ints  # atomic counters that synchronize the splits
    scratch: int  # the address of thread 0's scratch memory
    local_acc_offset: int  # in bytes, of the dK and dV accumulators in a thread's scratch memory


class BaseJob(Record):
    """Holds the arguments that attention and `append_kv` have in common."""

    batch: Batch
    scales: Scales
    schedule: Schedule
    error: ErrorRecord


class Job(BaseJob):
    """Holds the arguments of a forward or backward call. The scalars and tensors of `score_mod` follow it in memory."""

    q: Operand
    k: Operand
    v: Operand
    q_rope: Operand
    k_rope: Operand
    results: Results
    gradients: Gradients

    scoring: ScoreTransform
    masking: Masking
    dropout: Dropout

    qk: QKProduct
    pv: PVProduct
    decode: DecodeKernels
    load_k_scales: LoadScales
    load_v_scales: LoadScales
    v_may_alias_k: bool  # whether V is K's leading columns if their addresses are equal
    v_aliases_k: bool  # whether they are equal in this launch
    kv_share_packing: bool  # whether one packed copy can then serve both products
    fmas_per_register_tile: int  # typical; 0 unless register tiles prefetch the next key block
    max_q_offset: int
    max_task_rows: int  # the rows that a thread holds in scratch memory at a time
    attend_packed: Callable[[Any, Worker, OnlineSoftmax], None]
    attend_unpacked: Callable[[Any, Worker, OnlineSoftmax], None]
    has_thread_hooks: bool  # whether a matmul instruction needs `set_up_thread` and `tear_down_thread`
    set_up_thread: Callable[[], None]
    tear_down_thread: Callable[[], None]

    # Layout templates, with offsets from the start of a thread's scratch memory instead of addresses
    scratch: Scratch
    grad_scratch: GradientScratch
