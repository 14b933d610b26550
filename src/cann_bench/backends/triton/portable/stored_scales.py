"""Matmuls with a quantized cache that has stored scales.

A cache's elements are exact in 16 bits, but not once they are scaled. So they are multiplied as they are, one scale
group at a time, and that group's scales are applied to the scores or to P. Only if chunks straddle groups is the tile
itself dequantized, and then it is multiplied in float32.
"""

import triton
import triton.language as tl

from cann_bench.backends.triton.portable.configs import PortableForwardConfig
from cann_bench.backends.triton.portable.matmul import accumulate_matmul, accumulate_pv, matmul_nt
from cann_bench.backends.triton.sizes import TiledSizes
from cann_bench.backends.triton.steps.keys import KeyBlock, get_key_ptrs
from cann_bench.backends.triton.views import TensorView, Views


@triton.jit
def load_scales(
    view: TensorView, groups: tl.constexpr, split: tl.constexpr, keys: KeyBlock, mask: tl.tensor, kv_head: tl.tensor
) -> tl.tuple:
    """Return [block_n] scales for each group, or [block_n, width] for each chunk if chunks straddle groups."""
    row_ptrs = get_key_ptrs(view, keys, kv_head)
    scales: tl.tuple = ()
    if groups.chunk_offsets is not None:
        for group in tl.static_range(len(groups.chunk_offsets) - 1):
            scales += (tl.load(row_ptrs + group * tl.cast(view.column_stride, tl.int64), mask=mask, other=0.0),)
    else:
        for i in tl.static_range(len(split.widths)):
            column_group = (split.starts[i] + tl.arange(0, split.widths[i])) // groups.size
            ptrs = row_ptrs[:, None] + (column_group.to(tl.int64) * view.column_stride)[None, :]
            scales += (tl.load(ptrs, mask=mask[:, None] & (column_group < groups.count)[None, :], other=0.0),)
    return [scale.to(tl.float32) for scale in scales]


@triton.jit
def _get_group_chunks(tile: tl.tuple, groups: tl.constexpr, group: tl.constexpr) -> tl.tuple:
    begin: tl.constexpr = groups.chunk_offsets[group]
    end: tl.constexpr = groups.chunk_offsets[group + 1]
    return tile[begin:end]


@triton.jit
def _dequantize_tile(tile: tl.tuple, scales: tl.tuple) -> tl.tuple:
    dequantized: tl.tuple = ()
    for i in tl.static_range(len(tile)):
        dequantized += (tile[i].to(tl.float32) * scales[i],)
    return dequantized


@triton.jit
def matmul_scaled_qk(
    q: tl.tuple, k: tl.tuple, keys: KeyBlock, kv_head: tl.tensor, views: Views, config: PortableForwardConfig
) -> tl.tensor:
    """Return `q @ k.T` with the stored scales of `keys`. The rope chunks have none."""
    groups: tl.constexpr = config.k_scale_groups
    rope_start: tl.constexpr = len(config.head_dim.widths)
    scales = load_scales(views.k_stored_scales, groups, config.head_dim, keys, keys.is_valid, kv_head)
    if groups.chunk_offsets is None:
        q_fp32 = [chunk.to(tl.float32) for chunk in q[:rope_start]]
        qk = matmul_nt(q_fp32, _dequantize_tile(k[:rope_start], scales), config)
    else:
        for group in tl.static_range(len(scales)):
            unscaled = matmul_nt(_get_group_chunks(q, groups, group), _get_group_chunks(k, groups, group), config)
            qk = unscaled * scales[0][None, :] if group == 0 else tl.fma(unscaled, scales[group][None, :], qk)
    if config.rope_dim is not None:
        qk += matmul_nt(q[rope_start:], k[rope_start:], config)
    return qk


@triton.jit
def accumulate_scaled_pv(
    acc_o: tl.tuple, p: tl.tensor, v: tl.tuple, scales: tl.tuple, sizes: TiledSizes, config: PortableForwardConfig
) -> tl.tuple:
    groups: tl.constexpr = config.v_scale_groups
    if groups.chunk_offsets is None:
        updated = accumulate_matmul(acc_o, p, _dequantize_tile(v, scales))
    else:
        updated = ()
        for group in tl.static_range(len(scales)):
            group_acc, group_v = _get_group_chunks(acc_o, groups, group), _get_group_chunks(v, groups, group)
            updated += accumulate_pv(group_acc, p * scales[group][None, :], group_v, sizes, config)
    return updated
