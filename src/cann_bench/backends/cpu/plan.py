"""Builds a `Job` from a `Problem`: it selects an instruction for each product, and the micro-kernels."""

import math
from typing import Any

import torch

from cann_bench.backends.cpu import scratch
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.data.job import Job, MatmulKernels, Packing, PrefetchConfig, PVProduct, QKProduct
from cann_bench.backends.cpu.data.tiling import BLOCK_M, round_up
from cann_bench.backends.cpu.formats import CODECS
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.formats.floats import BFLOAT16, FLOAT32
from cann_bench.backends.cpu.isa import select_instruction
from cann_bench.backends.cpu.isa.fma import FMA
from cann_bench.backends.cpu.isa.instruction import MatmulInstruction
from cann_bench.backends.cpu.kernels import mainloop
from cann_bench.backends.cpu.kernels.append import AppendJob
from cann_bench.backends.cpu.launch import describe_operands
from cann_bench.backends.cpu.micro import decode, masking, matmul, packing, quantization
from cann_bench.backends.cpu.micro.captured_gradients import accumulate_captured_grads
from cann_bench.backends.cpu.micro.evaluation import ScoreVariant, make_job_type
from cann_bench.backends.cpu.micro.mask_mod import classify_tile, compute_row_bounds
from cann_bench.backends.cpu.micro.score_mod import apply_score_mod
from cann_bench.spec import dropout
from cann_bench.spec.formats import get_unpacked_width
from cann_bench.spec.problem import AppendProblem, Problem
from cann_bench.spec.scores.expressions import MAX_INDEX, SCORE
from cann_bench.spec.tensors import CAPTURED, Tensors, get_strides
from cann_bench.spec.window import MAX_OFFSET

MAX_HEAD_SIZE = 1024
_TASK_ROW_FLOATS = 1 << 17  # of a task's Q and `acc_o`, which should stay in L2
_MAX_TASK_ROWS = 512
_B_PANEL_FLOATS = 4096  # half of the smallest L1
# The packed path puts rows in the lanes and converts every key, which does not pay below 16 rows.
_MAX_DECODE_ROWS = 15
_CACHE_BYTES = 8 << 20
_TYPICAL_K = 80  # of a micro-kernel call: between a small `head_dim` and BLOCK_N


def make_attention_job(problem: Problem, tensors: Tensors, config: PrefetchConfig) -> Job:
    """Return the job of the forward pass, or of the backward pass if `tensors` has `grad_out`."""
    for name, size in ("head", problem.head_dim), ("rope", problem.rope_dim), ("value", problem.head_dim_v):
        if size > MAX_HEAD_SIZE:
            raise ValueError(f"the {name} size is {size}, but must be at most {MAX_HEAD_SIZE} on a CPU")
    settings, backward, scalars = problem.settings, "grad_out" in tensors, problem.get_aux_scalars(tensors)
    functions = problem.get_score_functions(tensors)
    variant = ScoreVariant(functions, tuple(tensors[name].dtype for name in CAPTURED if name in tensors))
    job = make_job_type(variant)(**{x.argument: scalars[x.argument] for x in functions.find_nodes("aux_scalar")})
    job.max_q_offset = MAX_INDEX if settings.functions else MAX_OFFSET
    for name in "batch_size", "seqlen_q", "seqlen_k", "num_kv_heads", "q_heads_per_kv_head":
        setattr(job.batch, name, getattr(problem, name))
    (job.batch.window_left, job.batch.window_right), job.decode.prefetch = settings.window, config
    job.batch.q_offset, job.batch.has_q_offset = settings.q_offset or 0, settings.q_offset is not None
    job.scales.k_scale, job.scales.v_scale = settings.k_scale, settings.v_scale
    job.dropout.threshold = dropout.get_threshold(settings.dropout_p)
    job.dropout.scale = dropout.get_scale(settings.dropout_p)
    describe_operands(job, tensors, settings.heads_first)

    for name in "kv":
        if f"{name}_stored_scales" in tensors:
            setattr(job, f"load_{name}_scales", quantization.load_scales(_get_codec(tensors, f"{name}_stored_scales")))
    _choose_scoring(job, problem, tensors, variant, backward)
    instructions = _choose_products(job, problem, tensors, backward)
    if backward:
        instructions += _choose_gradient_products(job, tensors)
    else:
        job.results.write_rows = packing.write_rows(_get_codec(tensors, "out"))
        if "out_residual" in tensors:
            job.results.write_residual = packing.write_residuals(_get_codec(tensors, "out"))
    if stateful := tuple(dict.fromkeys(x for x in instructions if x.has_thread_hooks)):
        job.has_thread_hooks = True
        job.set_up_thread, job.tear_down_thread = matmul.set_up_thread(stateful), matmul.tear_down_thread(stateful)

    row_floats = max(job.qk.b.width + problem.head_dim_v, 1) * (2 if backward else 1)
    total_rows = max(problem.seqlen_q * problem.q_heads_per_kv_head, 1)
    job.max_task_rows = round_up(min(_TASK_ROW_FLOATS // row_floats, _MAX_TASK_ROWS, total_rows), BLOCK_M)
    scratch.assign_offsets(job)
    return job


def make_append_job(append: AppendProblem, tensors: Tensors) -> AppendJob:
    job = AppendJob()
    job.batch.batch_size, job.batch.num_kv_heads = append.batch_size, append.num_kv_heads
    job.batch.seqlen_q, job.batch.seqlen_k = append.seqlen_new, append.capacity
    job.scales.k_scale, job.scales.v_scale = append.k_scale, append.v_scale
    job.schedule.scratch_bytes = scratch.WORKER_BYTES
    describe_operands(job, tensors)
    for name, writer in ("k", job.keys), ("v", job.values):
        if f"{name}_stored_scales" in tensors:
            dtypes = tuple(tensors[name + suffix].dtype for suffix in ("", "_cache", "_stored_scales"))
            writer.quantize_group = quantization.quantize_group(dtypes)
        elif name in tensors:
            writer.store_row = quantization.store_row(tensors[name].dtype, tensors[f"{name}_cache"].dtype)
    return job


def may_decode(problem: Problem, tensors: Tensors) -> bool:
    """Return whether some sequence may have few enough rows per KV head to take the decode path."""
    min_rows = problem.q_heads_per_kv_head if problem.is_varlen else _count_rows_per_key_list(problem, tensors)
    return min_rows <= _get_max_decode_rows(tensors)


def _get_max_decode_rows(tensors: Tensors) -> int:
    """Return the decode path's row limit, or -1 if a vector would span two scale groups, which it does not support."""
    group_sizes = (_get_group_size(tensors, name) for name in "kv")
    return -1 if any(group_size and group_size % LANES for group_size in group_sizes) else _MAX_DECODE_ROWS


def _get_group_size(tensors: Tensors, name: str) -> int | None:
    """Return the columns per stored scale of the tensor `name`: a count, `WHOLE_ROW`, or None without stored scales."""
    stored = tensors.get(f"{name}_stored_scales")
    if stored is None:
        return None
    return decode.WHOLE_ROW if stored.shape[-1] == 1 else get_unpacked_width(tensors[name]) // stored.shape[-1]


def exceeds_cache(tensors: Tensors) -> bool:
    """Return whether the keys are likely to be read from DRAM."""
    return tensors["k"].nbytes >= _CACHE_BYTES


def has_interleaved_heads(problem: Problem, tensors: Tensors) -> bool:
    _, token_stride, head_stride, _ = get_strides("k", tensors["k"], problem.settings.heads_first)
    return problem.num_kv_heads > 1 and head_stride < token_stride


def _count_rows_per_key_list(problem: Problem, tensors: Tensors) -> int:
    return problem.q_heads_per_kv_head if "indices" in tensors else problem.seqlen_q * problem.q_heads_per_kv_head


def _get_codec(tensors: Tensors, name: str) -> Codec:
    return CODECS[tensors[name].dtype]


def _choose_scoring(job: Job, problem: Problem, tensors: Tensors, variant: ScoreVariant, backward: bool) -> None:
    scoring, functions, mask = job.scoring, variant.functions, tensors.get("mask")
    has_bias = functions.score != SCORE or (mask is not None and mask.dtype != torch.bool)
    scoring.softmax_scale = problem.softmax_scale
    scoring.q_factor, scoring.score_factor, scoring.exponent_factor = _split_scale(problem.softmax_scale, has_bias)
    scoring.modifies_scores = functions.score != SCORE or scoring.score_factor != 1
    scoring.has_score_mod_grad = backward and functions.score_mod_grad is not None
    if scoring.modifies_scores or mask is not None or functions.mask is not None:
        scoring.apply_score_mod = apply_score_mod(variant, backward)
    if functions.mask is not None:
        job.masking.has_mask_mod = True
        job.masking.compute_row_bounds, job.masking.classify_tile = compute_row_bounds(variant), classify_tile(variant)
    if functions.captured_grads:
        job.gradients.has_captured_grads = True
        job.gradients.accumulate_captured_grads = accumulate_captured_grads(variant)
    if mask is not None:
        codec = CODECS[mask.dtype]
        job.masking.scan_mask, job.masking.gather_row = masking.scan_mask(codec), masking.gather_mask_row(codec)
        job.masking.pack_rows = packing.pack_rows(FMA, codec)


def _split_scale(scale: float, has_bias: bool) -> tuple[float, float, float]:
    """Factor `scale` into `(q_factor, score_factor, exponent_factor)`.

    `q_factor` has the sign and a power of two, which is exact in any dtype and keeps `Q @ K.T` from overflowing. The
    rest costs nothing in the softmax's exponent, unless a bias needs the scores in their true units.
    """
    if abs(scale) < 2.0**-100:
        return (0.0, 1.0, 1.0) if scale == 0 else (math.copysign(2.0**-100, scale), abs(scale) * 2.0**100, 1.0)
    q_factor = math.copysign(2.0 ** min(math.floor(math.log2(abs(scale))), 0), scale)
    return (q_factor, scale / q_factor, 1.0) if has_bias or abs(scale) > 2.0**100 else (q_factor, 1.0, scale / q_factor)


def _choose_products(job: Job, problem: Problem, tensors: Tensors, backward: bool) -> list[MatmulInstruction]:
    """Set the kernels of the paths that some sequence can take, which compiles them, and return their instructions."""
    q, k, v = (_get_codec(tensors, name) for name in "qkv")
    qk, pv = select_instruction("qk", q, k), select_instruction("pv", FLOAT32, v)
    decode_qk = select_instruction("qk", q, k, is_decode=True)
    decode_pv = select_instruction("pv", FLOAT32, v, is_decode=True)
    job.qk.a, job.qk.b = _make_packing(qk, tensors, "k"), _make_packing(qk, tensors, "q")
    job.decode.max_rows, non_temporal = _get_max_decode_rows(tensors), job.decode.prefetch.non_temporal
    may_pack = _count_rows_per_key_list(problem, tensors) > job.decode.max_rows
    if may_pack:
        job.qk.kernels = _make_kernels(qk)
    if may_decode(problem, tensors):
        job.decode.q_packing = _make_packing(decode_qk, tensors, "q")
        job.decode.matmul_qk = decode.matmul_qk_unpacked(decode_qk, k, _get_group_size(tensors, "k"), non_temporal)
        if "k_rope" in tensors:
            k_rope = _get_codec(tensors, "k_rope")
            job.decode.matmul_qk_rope = decode.matmul_qk_unpacked(decode_qk, k_rope, None, non_temporal)
    if backward:
        return [qk, decode_qk]

    job.pv.b = _make_packing(pv, tensors, "v")
    job.v_may_alias_k, job.kv_share_packing = _may_v_alias_k(problem, tensors), qk is pv
    if may_pack:
        job.pv.kernels, job.attend_packed = _make_kernels(pv, transpose_a=True), mainloop.attend_packed
        if exceeds_cache(tensors) and has_interleaved_heads(problem, tensors):
            job.fmas_per_register_tile = _TYPICAL_K * pv.max_accumulators * LANES
    if may_decode(problem, tensors):
        job.decode.matmul_pv = decode.matmul_pv_unpacked(decode_pv, v, _get_group_size(tensors, "v"), non_temporal)
        job.attend_unpacked = mainloop.attend_unpacked
    return [qk, pv, decode_qk, decode_pv]


def _may_v_alias_k(problem: Problem, tensors: Tensors) -> bool:
    """Return whether V is K's leading columns whenever their addresses are equal."""

    def get_layout(name: str) -> tuple[Any, ...]:
        names = [x for x in (name, f"{name}_stored_scales") if x in tensors]
        layouts = [(tensors[x].dtype, get_strides(x, tensors[x], problem.settings.heads_first)) for x in names]
        return layouts, _get_group_size(tensors, name)

    return get_layout("k") == get_layout("v") and problem.head_dim_v <= problem.head_dim


def _choose_gradient_products(job: Job, tensors: Tensors) -> list[MatmulInstruction]:
    q, k, v, grad_out = (_get_codec(tensors, name) for name in ("q", "k", "v", "grad_out"))
    grads, dp = job.gradients, select_instruction("qk", grad_out, v)
    dq, dk, dv = (select_instruction("pv", FLOAT32, codec) for codec in (k, q, grad_out))
    grads.dp = QKProduct(_make_packing(dp, tensors, "v"), _make_packing(dp, tensors, "grad_out"), _make_kernels(dp))
    grads.dq = PVProduct(_make_packing(dq, tensors, "k"), _make_kernels(dq, transpose_a=True))
    grads.dk = PVProduct(_make_packing(dk, tensors, "q"), _make_kernels(dk))
    grads.dv = PVProduct(_make_packing(dv, tensors, "grad_out"), _make_kernels(dv))
    grads.shares_packing = select_instruction("qk", q, k) is dp is dq is dv
    grads.pack_out, grads.write_rows = packing.pack_rows(FMA, grad_out), packing.write_rows(q)
    if "out_residual" in tensors:
        grads.pack_residual = packing.pack_rows(FMA, BFLOAT16)
    return [dp, dq, dk, dv]


def _make_packing(instruction: MatmulInstruction, tensors: Tensors, name: str) -> Packing:
    width, rope = instruction.count_words(get_unpacked_width(tensors[name])), tensors.get(f"{name}_rope")
    result = Packing(rope_start=round_up(width, LANES), width=width)
    result.pack_rows = packing.pack_rows(instruction, _get_codec(tensors, name))
    if rope is not None:
        result.pack_rope = packing.pack_rows(instruction, CODECS[rope.dtype])
        result.width = result.rope_start + instruction.count_words(rope.shape[-1])
    return result


def _make_kernels(instruction: MatmulInstruction, transpose_a: bool = False) -> MatmulKernels:
    kernels = MatmulKernels(nr_vectors=instruction.nr_vectors, kc=_B_PANEL_FLOATS // (instruction.nr_vectors * LANES))
    if transpose_a:
        kernels.matmul_transposed = matmul.matmul_transposed(instruction)
    else:
        kernels.matmul = matmul.matmul(instruction)
    return kernels
