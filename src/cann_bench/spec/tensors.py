"""The names of a call's tensors, and the meanings of their axes."""

from typing import NamedTuple

from torch import Tensor

Tensors = dict[str, Tensor]
"""The tensors that a call has, under the names in `AXES`."""

# A letter for each axis. A tensor may lack leading ones: varlen tensors lack the batch, and a mask may lack any.
BATCH, QUERIES, KEYS, HEADS, KV_HEADS, COLUMNS, SCALE_GROUPS = "bstnhcr"
QUERY_ROWS, KEY_ROWS, STATISTICS = "bsnc", "bthc", "bns"
STORED_SCALES = "bthr"
"""Stored scales are laid out like their cache, with one scale for each group of a row's columns."""

CAPTURED = tuple(f"captured{slot}" for slot in range(16))
"""The tensors that score_mod and mask_mod index. A back end is given flat offsets, so their axes have no letters."""

INPUT_AXES = {
    "q": QUERY_ROWS,
    "k": KEY_ROWS,
    "v": KEY_ROWS,
    "q_rope": QUERY_ROWS,
    "k_rope": KEY_ROWS,
    "mask": "bnst",
    "sinks": "n",
    "alibi_slopes": "bn",
    "q_offsets": "b",
    "cu_seqlens_q": "b",
    "cu_seqlens_k": "b",
    "cache_seqlens": "b",
    "block_table": "bc",
    "indices": "bsc",
    "k_scales": "h",
    "v_scales": "h",
    "k_stored_scales": STORED_SCALES,
    "v_stored_scales": STORED_SCALES,
    "seed": "c",
    **dict.fromkeys(CAPTURED, ""),
}
OUTPUT_AXES = {
    "out": QUERY_ROWS,
    "lse": STATISTICS,
    # The rounding error of the LSE. With a bias of finfo.min it is all of log(row_sum), which gradients need.
    "lse_residual": STATISTICS,
    # The rounding error of a 16-bit output. `dP - delta` can cancel, so `delta` needs the unrounded output.
    "out_residual": QUERY_ROWS,
}
APPEND_AXES = {
    "k_cache": KEY_ROWS,
    "v_cache": KEY_ROWS,
    "k": KEY_ROWS,
    "v": KEY_ROWS,
    "start_positions": "b",
    "block_table": "bc",
    "cu_seqlens": "b",
    "k_scales": "h",
    "v_scales": "h",
    "k_stored_scales": STORED_SCALES,
    "v_stored_scales": STORED_SCALES,
}
APPEND_TARGETS = ("k_cache", "v_cache", "k_stored_scales", "v_stored_scales")

QKV_INPUTS = ("q", "k", "v", "q_rope", "k_rope")
SCORE_MOD_INPUTS = ("alibi_slopes", *CAPTURED)
"""The tensors that score functions read, whose gradients are summed as `exact_sums` describes."""
ACCUMULATORS = tuple(f"{kind}_{name}" for name in SCORE_MOD_INPUTS for kind in ("grad", "limbs"))
DIFFERENTIABLE = (*QKV_INPUTS, "mask", "sinks", *SCORE_MOD_INPUTS)
BACKWARD_INPUTS = ("grad_out", "grad_lse", *OUTPUT_AXES)

AXES = INPUT_AXES | OUTPUT_AXES | APPEND_AXES
AXES |= {f"grad_{name}": AXES[name] for name in (*DIFFERENTIABLE, "out", "lse")} | {"delta": STATISTICS}
AXES |= dict.fromkeys(ACCUMULATORS, "")
ROW_TENSORS = frozenset(name for name, axes in AXES.items() if axes in (QUERY_ROWS, KEY_ROWS))
"""The tensors that hold a vector for each token and head."""


def get_axes(name: str, heads_first: bool = False) -> str:
    axes = AXES[name]
    return axes[0] + axes[2] + axes[1] + axes[3] if heads_first and name in ROW_TENSORS else axes


class Strides(NamedTuple):
    """Strides in elements. An absent or broadcast axis has stride 0, and a mask's key axis is `column`."""

    batch: int
    token: int
    head: int
    column: int


def get_strides(name: str, tensor: Tensor, heads_first: bool = False) -> Strides:
    if not (axes := get_axes(name, heads_first)):
        return Strides(0, 0, 0, 0)
    fields = {
        BATCH: 0,
        QUERIES: 1,
        KEYS: 3 if QUERIES in axes else 1,
        HEADS: 2,
        KV_HEADS: 2,
        COLUMNS: 3,
        SCALE_GROUPS: 3,
    }
    strides = [0, 0, 0, 0]
    for axis, size, stride in zip(axes[len(axes) - tensor.ndim :], tensor.shape, tensor.stride(), strict=True):
        strides[fields[axis]] = stride if size > 1 else 0
    return Strides(*strides)


def resolve_scales_name(name: str, scales: Tensor) -> str:
    """Return `name` for per-head `scales`, or its `_stored_scales` form. Callers pass both kinds as one argument."""
    return name.replace("_scales", "_stored_scales") if scales.ndim > 1 else name


def is_transposed(tensor: Tensor) -> bool:
    """Return whether the `[B,N,S,D]` `tensor` is in memory order `[B,S,N,D]`."""
    return 0 < tensor.stride(1) < tensor.stride(2)
