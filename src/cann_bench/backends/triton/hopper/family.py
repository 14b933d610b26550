"""Plans the Hopper kernels: the calls that they support, their tiles and their grids. Gluon is imported lazily."""

import os
from dataclasses import fields, replace
from importlib import import_module

import torch
from triton import cdiv

from cann_bench.backends.triton import partition
from cann_bench.backends.triton.call import DeviceCall
from cann_bench.backends.triton.configs import AttentionConfig
from cann_bench.backends.triton.hopper.configs import (
    HopperBackwardConfig,
    HopperForwardConfig,
    HopperSizes,
    WarpGroupConfig,
)
from cann_bench.backends.triton.launch import KernelLaunch
from cann_bench.backends.triton.sizes import TiledSizes
from cann_bench.spec.window import UNBOUNDED

_COPIED_TENSORS = frozenset({"q", "q_rope", "k", "k_rope", "v", "grad_out"})
_MAX_CHUNK_WIDTH = 128  # each chunk has its own barriers, so a matmul can start on one while the next is loading
_MAX_ACCUMULATOR_WIDTH = 256  # float32 columns of 64 rows that fit in a warp group's registers, beside the scores
_RESERVED_SHARED_BYTES = 2560  # barriers, statistics and the warp groups' arguments
_MIN_PAIRED_EFFICIENCY = 0.9  # the share of SMs that are busy, on average, if each takes whole pairs of tiles

# An SM has 512 registers for each thread of a warp group.
_TWO_CONSUMERS = WarpGroupConfig(num_consumers=2, consumer_registers=232, producer_registers=40, num_stages=2)
_THREE_CONSUMERS = WarpGroupConfig(num_consumers=3, consumer_registers=160, producer_registers=32, num_stages=2)
_MLA_CONSUMERS = WarpGroupConfig(num_consumers=3, consumer_registers=168, producer_registers=56, num_stages=2)


def can_implement(call: DeviceCall) -> bool:
    problem, tensors = call.problem, call.tensors
    if call.target.vendor != "cuda" or call.target.compiler.arch != 90 or os.environ.get("CANN_BENCH_HOPPER") == "0":
        return False
    has_unsupported_option = bool(problem.graph) or "mask" in tensors or "seed" in tensors
    if has_unsupported_option or call.dtype == torch.float32 or call.layout.needs_int64_offsets:
        return False
    for name in _COPIED_TENSORS & tensors.keys():  # rows are copied without conversion, 16 bytes at a time
        width, is_aligned = tensors[name].shape[-1], call.layout.specializations[name].is_aligned
        if tensors[name].dtype != call.dtype or not is_aligned or width == 0 or width % 8:
            return False
    # With fewer rows the tensor cores are mostly idle, and the portable kernels' small tiles suit the call better.
    if _estimate_rows(call) <= (16 if _needs_mla_kernel(call) else 64):
        return False
    if "grad_out" in tensors:
        dkv_width = sum(_get_padded_widths(_make_dq_config(call)))  # one warp group accumulates both dK and dV
        return dkv_width <= _MAX_ACCUMULATOR_WIDTH and problem.seqlen_k > 0 and not problem.settings.alibi_requires_grad
    return _fits_shared_memory(call, _make_forward_config(call))


def plan_forward(call: DeviceCall) -> KernelLaunch:
    config = _make_forward_config(call)
    name = "forward_mla" if _needs_mla_kernel(call) else "forward"
    return _make_launch(call, name, config, partition.make_forward_sizes(call, config))


def plan_backward(call: DeviceCall) -> list[KernelLaunch]:
    dq = _make_dq_config(call)
    base = call.make_config(64, 128, _MAX_CHUNK_WIDTH, dq.score_mod_ir, row_axis=1)
    dkv = HopperBackwardConfig(**vars(base), **vars(replace(_TWO_CONSUMERS, num_stages=3)))
    dq_sizes = partition.make_tiled_sizes(call, call.problem.seqlen_q * dq.rows_per_token, dq.block_m)
    dkv_sizes = partition.make_tiled_sizes(call, call.problem.seqlen_k, dkv.block_n)
    return [_make_launch(call, "backward_dq", dq, dq_sizes), _make_launch(call, "backward_dkv", dkv, dkv_sizes)]


def _needs_mla_kernel(call: DeviceCall) -> bool:
    return call.problem.head_dim_v > _MAX_ACCUMULATOR_WIDTH


def _estimate_rows(call: DeviceCall) -> int:
    """Return about how many rows share a KV head's keys."""
    return call.estimate_seqlens()[0] * call.problem.q_heads_per_kv_head


def _get_padded_widths(config: AttentionConfig) -> tuple[int, int]:
    """Return the columns in shared memory of a row of Q or K, with its rope part, and of a row of V."""
    rope_width = config.rope_dim.padded_size if config.rope_dim else 0
    return config.head_dim.padded_size + rope_width, config.head_dim_v.padded_size


def _fits_shared_memory(call: DeviceCall, config: HopperForwardConfig) -> bool:
    qk_width, v_width = _get_padded_widths(config)
    if _needs_mla_kernel(call):  # one block of K, one of V or a second stage of K's leading columns, and P
        block_size = config.block_n * (qk_width + v_width + config.block_m * config.num_p_terms)
    else:
        block_size = config.block_n * (qk_width + v_width) * config.num_stages
    num_bytes = (config.block_m * qk_width + block_size) * call.dtype.itemsize
    return num_bytes + _RESERVED_SHARED_BYTES <= call.target.max_shared_bytes


def _make_forward_config(call: DeviceCall) -> HopperForwardConfig:
    """Return the config with the largest tile that fits in registers and, if any does, in shared memory."""

    def make_config(block_m: int, block_n: int, warp_groups: WarpGroupConfig) -> HopperForwardConfig:
        base = call.make_forward_config(block_m, block_n, _MAX_CHUNK_WIDTH)
        return HopperForwardConfig(**vars(base), **vars(warp_groups))

    if _needs_mla_kernel(call):
        return make_config(64, 64, replace(_MLA_CONSUMERS, num_stages=2 if call.v_is_k else 1))
    config = make_config(128, 128, _TWO_CONSUMERS)
    # In narrow heads the softmax takes longer than the matmuls, so a third consumer is needed to hide it.
    has_plain_softmax = config.score_mod_ir.score is None and config.num_p_terms == 1
    if call.max_head_dim <= 64 and has_plain_softmax and _estimate_rows(call) > 256:
        return make_config(192, 128, _THREE_CONSUMERS)
    if call.problem.head_dim_v <= 128 and _fits_shared_memory(call, config):
        return config
    # With too few registers for the accumulator and two terms of P, ptxas would serialize every wgmma.
    return make_config(128, 32 if call.problem.head_dim_v > 192 and config.num_p_terms > 1 else 64, _TWO_CONSUMERS)


def _make_dq_config(call: DeviceCall) -> HopperBackwardConfig:
    ir = call.build_score_mod_ir(with_score_grad=True)
    # A score function's derivative takes as many registers again as the scores.
    block_n = 128 if ir.score is None and call.max_head_dim <= 128 else 64
    return HopperBackwardConfig(**vars(call.make_config(128, block_n, _MAX_CHUNK_WIDTH, ir)), **vars(_TWO_CONSUMERS))


def _make_launch(call: DeviceCall, name: str, config: AttentionConfig, sizes: TiledSizes) -> KernelLaunch:
    """Return a persistent launch if the host can give every SM equal work, and otherwise a program for each tile."""
    window, num_sms, num_tiles = call.problem.settings.window, call.target.num_sms, sizes.num_work_tiles
    arguments = {field.name: getattr(sizes, field.name) for field in fields(sizes) if field.init}
    has_device_lengths = call.problem.is_varlen or call.tensors.keys() & {"cache_seqlens", "q_offsets"}
    grid_size, tiles_per_round = num_tiles if has_device_lengths else min(num_tiles, num_sms), 1
    if window.right < UNBOUNDED <= window.left and not has_device_lengths:  # causal, so tiles differ in length
        num_pairs = cdiv(num_tiles, 2)
        if sizes.num_splits == 1 and num_pairs >= _MIN_PAIRED_EFFICIENCY * cdiv(num_pairs, num_sms) * num_sms:
            grid_size, tiles_per_round, arguments["l2_swizzle_size"] = min(num_pairs, num_sms), 2, 1
        else:
            grid_size = num_tiles
    function = getattr(import_module(f"{__package__}.{name}"), f"hopper_{name}")
    kernel = call.make_kernel(function, HopperSizes, config, num_warps=4, num_stages=1)
    sizes = HopperSizes(**arguments, tiles_per_round=tiles_per_round)
    return KernelLaunch(kernel, call.layout.strides, sizes, grid_size)
