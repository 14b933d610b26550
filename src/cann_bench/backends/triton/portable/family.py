"""Plans the portable kernels: their tiles, configs and launches."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from triton import cdiv

from cann_bench.backends.triton.call import DeviceCall
from cann_bench.backends.triton.head_dim import MIN_DOT_SIZE, HeadDimSplit, ScaleGroups, split_head_dim
from cann_bench.backends.triton.kernel import Kernel, find_resource_error
from cann_bench.backends.triton.launch import KernelLaunch, make_launch
from cann_bench.backends.triton.layout import PointerAlignment, count_scale_groups, get_layout, get_page_geometry
from cann_bench.backends.triton.partition import compute_grid, make_forward_sizes, make_tiled_sizes
from cann_bench.backends.triton.portable import backward
from cann_bench.backends.triton.portable.append import append_tokens
from cann_bench.backends.triton.portable.configs import AppendConfig, BackwardConfig, MaskGrad, PortableForwardConfig
from cann_bench.backends.triton.portable.forward import attention_forward
from cann_bench.backends.triton.portable.tiles import TileConfig, get_default_tile, iter_fallback_tiles
from cann_bench.backends.triton.sizes import AppendSizes, MaskGradSizes, SequenceSizes, TiledSizes
from cann_bench.backends.triton.targets import Target
from cann_bench.spec.problem import AppendProblem
from cann_bench.spec.tensors import Tensors


def can_implement(call: DeviceCall) -> bool:
    return True


def plan_forward(call: DeviceCall, first_tile: TileConfig | None = None) -> KernelLaunch:
    kernel = _select_kernel(partial(make_forward_kernel, call), first_tile or choose_forward_tile(call), call.device)
    return make_launch(kernel, call.layout.strides, make_forward_sizes(call, kernel.config))


def choose_forward_tile(call: DeviceCall) -> TileConfig:
    problem, (seqlen_q, seqlen_k) = call.problem, call.estimate_seqlens()
    num_rows = seqlen_q * problem.q_heads_per_kv_head
    has_p_terms = problem.settings.precise or "v_stored_scales" in call.tensors
    if num_rows <= MIN_DOT_SIZE:
        return _get_tile(call, "decode")
    # With several terms of P, the latent tiles spill if V has more than two chunks.
    is_latent = call.v_is_k and not (has_p_terms and len(call.split_head_dims(256)[1].widths) > 2)
    small = _get_tile(call, "latent" if is_latent else "prefill_small")
    large = _get_tile(call, "precise" if has_p_terms else "prefill_large")
    # Large tiles read keys less often, but start more slowly, waste more on the diagonal, and have no free
    # registers for a user's functions.
    fills_device = num_rows // large.block_m * problem.batch_size * problem.num_kv_heads >= call.target.num_sms
    return large if large.block_m > small.block_m and fills_device and seqlen_k >= 1024 and not problem.graph else small


def _get_tile(call: DeviceCall, kind: str) -> TileConfig:
    tile = get_default_tile(call.target.name, kind, call.max_head_dim, call.uses_float32_matmul)
    # With a user's functions, Ascend's compiler can stall on wider tiles instead of rejecting them.
    is_limited = call.problem.graph and call.target.vendor == "npu" and kind != "backward"
    return tile._replace(block_n=32) if is_limited else tile


def make_forward_kernel(call: DeviceCall, tile: TileConfig) -> Kernel:
    base = call.make_forward_config(tile.block_m, tile.block_n, _get_max_chunk_width(call, tile))
    # A row sum for each score takes registers, which large tiles with several terms of P do not have.
    is_short_of_registers = base.num_p_terms > 1 and min(tile.block_m, tile.block_n) > 32
    config = PortableForwardConfig(
        **vars(base),
        num_stages=_count_stages(call, tile),
        split_warpgroups_n=_splits_warpgroups_n(call, tile),
        defer_row_sum_reduce=tile.block_m < 16 * tile.num_warps and not is_short_of_registers,
    )
    return call.make_kernel(attention_forward, TiledSizes, config, tile.num_warps, config.num_stages)


def make_backward_kernel(call: DeviceCall, function: Any, tile: TileConfig) -> Kernel:
    """Return the kernel of `function`. For dK/dV, `tile` is that of the transposed scores."""
    row_axis = int(function is backward.attention_backward_dkv)
    ir = call.build_score_mod_ir(with_score_grad=True, with_captured_grads=function is backward.attention_backward_dq)
    terms = call.problem.get_score_functions(call.tensors).captured_grads if ir.captured_grads else ()
    config = BackwardConfig(
        **vars(call.make_config(tile[row_axis], tile[1 - row_axis], _get_max_chunk_width(call, tile), ir, row_axis)),
        num_stages=None,
        split_warpgroups_n=_splits_warpgroups_n(call, tile),
        mask_grad=_get_mask_grad(call),
        direct_store_bitmask=sum((len(call.tensors[f"limbs_{term.tensor}"]) == 0) << i for i, term in enumerate(terms)),
    )
    sizes_type = MaskGradSizes if function is backward.attention_backward_dmask else TiledSizes
    return call.make_kernel(function, sizes_type, config, tile.num_warps, _count_stages(call, tile))


def plan_backward(call: DeviceCall, first_tile: TileConfig | None = None) -> list[KernelLaunch]:
    num_rows, seqlen_k, launches = call.problem.seqlen_q * call.problem.q_heads_per_kv_head, call.problem.seqlen_k, []
    tile = first_tile or _get_tile(call, "backward")

    def add_launch(function: Any, make_sizes: Callable[[Any], Any]) -> None:
        kernel = _select_kernel(partial(make_backward_kernel, call, function), tile, call.device)
        launches.append(make_launch(kernel, call.layout.strides, make_sizes(kernel.config)))

    if num_rows:
        add_launch(backward.attention_backward_dq, lambda config: make_tiled_sizes(call, num_rows, config.block_m))
    if seqlen_k:
        add_launch(backward.attention_backward_dkv, lambda config: make_tiled_sizes(call, seqlen_k, config.block_n))
    if num_rows and seqlen_k and _get_mask_grad(call) == MaskGrad.BROADCAST:
        add_launch(backward.attention_backward_dmask, partial(_make_mask_grad_sizes, call))
    return launches


def _get_mask_grad(call: DeviceCall) -> MaskGrad:
    if "grad_mask" not in call.tensors:
        return MaskGrad.NONE
    rows_shape = call.tensors["grad_mask"].shape[:-1]
    if rows_shape == call.problem.lse_shape:
        return MaskGrad.FULL
    return MaskGrad.BROADCAST if rows_shape[-1] == call.problem.seqlen_q else MaskGrad.PER_KEY


def _make_mask_grad_sizes(call: DeviceCall, config: BackwardConfig) -> MaskGradSizes:
    batch_size, num_heads, seqlen_q, seqlen_k = call.tensors["grad_mask"].shape
    grid = {"num_m_blocks": cdiv(seqlen_q, config.block_m), "num_n_blocks": cdiv(seqlen_k, config.block_n)}
    num_work_tiles = batch_size * num_heads * math.prod(grid.values())
    return MaskGradSizes(**vars(call.make_sizes()), **grid, num_work_tiles=num_work_tiles)


def plan_append(
    append: AppendProblem, tensors: Tensors, alignment: PointerAlignment, target: Target
) -> list[KernelLaunch]:
    if 0 in (append.batch_size, append.seqlen_new, append.num_kv_heads):
        return []
    layout, (page_size, num_pages) = get_layout(tensors, alignment, target), get_page_geometry(tensors, "k_cache")
    (head_dim, k_scale_groups), (head_dim_v, v_scale_groups) = (_split_new_rows(tensors, name) for name in "kv")
    is_persistent, use_int64_offsets = target.prefers_persistent_grid, layout.needs_int64_offsets
    cache_fields = is_persistent, use_int64_offsets, head_dim_v, head_dim, k_scale_groups, v_scale_groups, page_size
    specializations = tuple(sorted(layout.specializations.items()))

    def make_kernel(tile: TileConfig) -> Kernel:
        config = AppendConfig(*cache_fields, tile.block_m)
        return Kernel(append_tokens, specializations, AppendSizes, config, tile.num_warps, 1, target)

    block_m = 16 if head_dim.padded_size + head_dim_v.padded_size <= 512 else 4
    kernel = _select_kernel(make_kernel, TileConfig(block_m, MIN_DOT_SIZE, 4, 1), tensors["k"].device)
    sizes = SequenceSizes(append.batch_size, append.seqlen_new, append.capacity, append.num_kv_heads, num_pages)
    grid = compute_grid(sizes, "cu_seqlens" in tensors, append.seqlen_new, kernel.config.block_m)
    append_sizes = AppendSizes(**vars(sizes), **grid, k_scale=append.k_scale, v_scale=append.v_scale)
    return [make_launch(kernel, layout.strides, append_sizes)]


def _split_new_rows(tensors: Tensors, name: str) -> tuple[HeadDimSplit, ScaleGroups | None]:
    """Return the chunks of one scale group of `name`, or of a whole row without stored scales, and its groups."""
    count = count_scale_groups(tensors, name)
    size = tensors[name].shape[-1] // count if name in tensors else 0
    return split_head_dim(size, 512), ScaleGroups(count, size) if f"{name}_stored_scales" in tensors else None


def _get_max_chunk_width(call: DeviceCall, tile: TileConfig) -> int:
    if call.uses_float32_matmul and call.target.vendor in ("cuda", "hip"):
        return 64  # its operands pass through registers whole
    if call.target.name in ("sm_80", "sm_86") and tile.block_m >= 16 * tile.num_warps:
        return tile.block_m  # Triton gives each warp its own rows only in a matmul that is no wider than it is tall
    return 256  # more would spread each thread over more rows, whose addresses take registers


def _splits_warpgroups_n(call: DeviceCall, tile: TileConfig) -> bool:
    return call.target.name == "sm_90" and (tile.block_m, tile.num_warps) == (64, 8)


def _count_stages(call: DeviceCall, tile: TileConfig) -> int | None:
    # A key's address may itself come from loads, of `indices` and of the block table. NVIDIA's pipeliner divides its
    # stages among the loads of such a chain, so each one needs more stages to keep as many keys in flight.
    num_lookups = len(call.tensors.keys() & {"indices", "block_table"}) if call.target.vendor == "cuda" else 0
    return None if call.target.vendor == "npu" else (tile.num_stages - 1) * (num_lookups + 1) + 1


def _select_kernel(make_kernel: Callable[[TileConfig], Kernel], first_tile: TileConfig, device: torch.device) -> Kernel:
    """Return the kernel with the largest tile, from `first_tile` down, that fits on `device`."""
    for tile in iter_fallback_tiles(first_tile):
        kernel = make_kernel(tile)
        if (error := find_resource_error(kernel, device)) is None:
            return kernel
    raise ValueError(
        f"{kernel.function.__name__}: no tile fits {kernel.target.compiler.arch} for head_dim_v="
        f"{kernel.config.head_dim_v.size}; with the smallest (block_m={tile.block_m}, block_n={tile.block_n}), {error}"
    )
