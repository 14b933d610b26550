"""Converts PyTorch's `BlockMask` to a `mask_mod`, so that the kernels need only one form of block sparsity."""

from typing import Any

import torch
from torch import Tensor

from cann_bench.api.functions import MaskMod

_EMPTY, _PARTIAL, _FULL = range(3)
_NOOP_BLOCK_SIZE = 1 << 30  # the `BLOCK_SIZE` of PyTorch's no-op mask, which fits any sequence lengths


def convert_block_mask(block_mask: Any, query: Tensor, key: Tensor) -> MaskMod:
    """Return the `mask_mod` equivalent to `block_mask`, whose own function applies only in its partial blocks."""
    if not hasattr(block_mask, "kv_num_blocks"):
        raise TypeError(
            f"block_mask must be a BlockMask, got {type(block_mask).__name__}: make one with create_block_mask, or "
            "pass a function as attention's mask_mod"
        )
    (block_m, block_n), seqlens = block_mask.BLOCK_SIZE, (query.shape[2], key.shape[2])
    if tuple(block_mask.seq_lengths) != seqlens and (block_m, block_n) != (_NOOP_BLOCK_SIZE, _NOOP_BLOCK_SIZE):
        raise ValueError(
            f"block_mask was made for {list(block_mask.seq_lengths)} queries and keys, but the call has {list(seqlens)}"
        )
    if block_mask.kv_num_blocks.device != query.device:
        raise ValueError(f"block_mask is on device {block_mask.kv_num_blocks.device}, but query on {query.device}")
    # The dividend stays positive, since TorchScript's ONNX export truncates quotients.
    table = _build_block_table(block_mask, (seqlens[1] + block_n - 1) // block_n)
    if 1 < table.shape[1] == key.shape[1] < query.shape[1]:  # its function still gets the query head, as in PyTorch
        table = table.repeat_interleave(query.shape[1] // key.shape[1], 1)
    if any(1 < size < expected for size, expected in zip(table.shape[:2], query.shape[:2], strict=True)):
        raise ValueError(
            f"block_mask was made for a batch and heads of {list(table.shape[:2])}, but query has "
            f"{list(query.shape[:2])}: pass create_block_mask the query's or the key's B and H, or None to broadcast"
        )
    ranges = _compute_block_ranges(table)

    def mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        row, n_block = (b % table.shape[0], h % table.shape[1], q_idx // block_m), kv_idx // block_n

        def is_at_least(kind: int) -> Tensor:
            # The range test is redundant, but lets interval analysis bound a row's keys without reading each block.
            begin, end, gap_count = (ranges[row][kind - _PARTIAL][i] for i in range(3))
            return (n_block >= begin) & (n_block < end) & ((gap_count == 0) | (table[row][n_block] >= kind))

        return is_at_least(_FULL) | (is_at_least(_PARTIAL) & block_mask.mask_mod(b, h, q_idx, kv_idx))

    return mask_mod


def _build_block_table(block_mask: Any, num_n_blocks: int) -> Tensor:
    """Return `_EMPTY`, `_PARTIAL` or `_FULL` for each block, `[B or 1, N or 1, num_m_blocks, num_n_blocks + 1]`."""
    # Unused list entries scatter `_EMPTY` into the extra column.
    table = block_mask.kv_num_blocks.new_zeros(*block_mask.kv_num_blocks.shape, num_n_blocks + 1, dtype=torch.int32)
    for kind, counts, indices in (
        (_PARTIAL, block_mask.kv_num_blocks, block_mask.kv_indices),
        (_FULL, block_mask.full_kv_num_blocks, block_mask.full_kv_indices),
    ):
        if counts is not None:
            valid = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            valid = valid & (indices >= 0) & (indices < num_n_blocks)
            # Out of place, since selective checkpointing may cache `table` and `functionalize` may wrap `indices`.
            table = table.scatter(-1, indices.where(valid, num_n_blocks).long(), torch.where(valid, kind, _EMPTY).int())
    return table[(None,) * (4 - table.ndim)]


def _compute_block_ranges(table: Tensor) -> Tensor:
    """Return `[..., 2, 3]`: the begin, end and gap count of each row's nonempty blocks, then of its full blocks."""
    n_blocks = torch.arange(table.shape[-1], device=table.device, dtype=torch.int32)
    selected = torch.stack([table >= _PARTIAL, table >= _FULL], -2)
    begin, end = n_blocks.where(selected, table.shape[-1]).amin(-1), ((n_blocks + 1) * selected).amax(-1)
    return torch.stack([begin, end, end - begin - selected.sum(-1, dtype=torch.int32)], -1)
