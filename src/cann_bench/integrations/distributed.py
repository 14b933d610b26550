"""Supports KV caches that are sharded across ranks. DTensor inputs need no import; see docs/distributed.md."""

import torch.distributed as dist
from torch import Tensor

from cann_bench.api.merge import merge_states
from cann_bench.runtime.merging import all_reduce_partials

__all__ = ["merge_across_ranks"]


def merge_across_ranks(out: Tensor, lse: Tensor, group: dist.ProcessGroup | None = None) -> tuple[Tensor, Tensor]:
    """Apply `merge_states` to one partial result per rank, to decode over a cache that is sharded by position.

    Every rank of `group` must pass the same shapes, and gets the same output and LSE. They are not differentiable.

    Args:
        out: This rank's `[B,S,N,E]` or `[tokens,N,E]`. Compute it with `out_dtype=torch.float32` to round only once.
        lse: This rank's float32 `[B,N,S]` or `[N,tokens]`. It is -inf where all local keys are masked.
        group: The process group to merge over. None is the default group.
    """
    checked_out, checked_lse = merge_states([out], [lse])  # validates both, and zeroes the fully masked rows
    if checked_out.requires_grad:
        raise ValueError("merge_across_ranks is not differentiable: use torch.no_grad(), or attention with DTensors")
    partial = {"out": checked_out, "lse": checked_lse, "lse_residual": lse.new_zeros(())}
    merged = all_reduce_partials(partial, [group], heads_first=False)
    return merged["out"].to(out.dtype), merged["lse"]
