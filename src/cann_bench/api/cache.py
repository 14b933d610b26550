"""Writing to a KV cache."""

from torch import Tensor

from cann_bench.api.options import split_arguments, to_position_tensor
from cann_bench.api.scales import infer_v_scale_to_write
from cann_bench.runtime import calls


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    start_positions: int | Tensor,
    block_table: Tensor | None = None,
    *,
    cu_seqlens: Tensor | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor | None = None,
) -> None:
    """Write new tokens into their sequences' cache slots, in place. The caller updates the sequence lengths.

    Args:
        k_cache: `[pages,page size,H,D]` with a `block_table`, else `[B,capacity,H,D]`. In k's dtype, float8_e4m3fn,
            int8, or uint8 for two 4-bit elements per byte.
        v_cache: Likewise, with its own head size and dtype. None for a latent cache.
        k: `[B,S,H,D]`, or `[tokens,H,D]` with `cu_seqlens`.
        v: Likewise, or None with `v_cache`.
        start_positions: An int or `[B]`: the position of each sequence's first new token.
        block_table: `[B,max pages]`: each sequence's pages, in order.
        cu_seqlens: `[B+1]`: where each sequence's packed tokens start.
        k_scale: Stored scales, which this call computes and writes: laid out like the cache, with a last axis of G
            scale groups. For float8 it may instead be a float or `[H]`, and the cache gets `x / scale`, saturated.
        v_scale: Likewise; None means `k_scale`, unless that holds stored scales.
    """
    tensors = {"k_cache": k_cache, "k": k, "start_positions": to_position_tensor("start_positions", start_positions, k)}
    for name, tensor in ("v_cache", v_cache), ("v", v), ("cu_seqlens", cu_seqlens):
        if tensor is not None:
            tensors[name] = tensor
    v_scale = infer_v_scale_to_write(k_scale, v_scale, k, v, v_cache)
    scales = dict(split_arguments(tensors, {"block_table": block_table, "k_scale": k_scale, "v_scale": v_scale}))
    calls.run_append(tensors, scales.get("k_scale", 1.0), scales.get("v_scale", 1.0))
