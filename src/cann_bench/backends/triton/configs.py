"""The third argument of every kernel: compile-time constants. An option that is off generates no code.

These are the fields that the shared `steps` read. A kernel family adds its own in subclasses.
"""

from dataclasses import dataclass

from cann_bench.backends.triton.head_dim import HeadDimSplit, ScaleGroups
from cann_bench.backends.triton.internals import KernelRecord
from cann_bench.backends.triton.score_mod_ir import ScoreModIR


@dataclass(frozen=True)
class KernelConfig(KernelRecord):
    is_persistent: bool  # each program loops over many work tiles
    use_int64_offsets: bool  # a stride, or an offset within a tile, exceeds 32 bits
    head_dim_v: HeadDimSplit


@dataclass(frozen=True)
class CacheConfig(KernelConfig):
    """The layout of K and V."""

    head_dim: HeadDimSplit
    k_scale_groups: ScaleGroups | None  # None without stored scales
    v_scale_groups: ScaleGroups | None
    page_size: int  # 0 without a block table


@dataclass(frozen=True)
class AttentionConfig(CacheConfig):
    rope_dim: HeadDimSplit | None
    block_m: int  # rows in a tile of scores
    block_n: int  # keys in a tile of scores
    row_axis: int  # of a tile of scores: 1 in dK/dV, which transposes it, and otherwise 0
    q_heads_per_kv_head: int
    rows_per_token: int  # packed GQA: `q_heads_per_kv_head`, and with `indices` rounded up to whole blocks
    v_is_k: bool  # V is the leading columns of K, and is not loaded again
    has_left_window: bool
    has_q_offset: bool
    has_mask: bool  # as a tensor or as a `mask_mod`
    mask_is_additive: bool
    mask_varies_by_row: bool
    defer_softmax_scale: bool  # scores stay unscaled until `row_max` is subtracted
    score_mod_ir: ScoreModIR


@dataclass(frozen=True)
class ForwardConfig(AttentionConfig):
    num_p_terms: int  # P is multiplied as a sum of this many 16-bit terms
    num_row_sums: int  # a second `row_sum` is over P after its cast to 16 bits, for `out_residual`
    max_offset: int  # P is multiplied by 2**max_offset, so that it does not underflow in float16


@dataclass(frozen=True)
class CombineConfig(KernelConfig):
    """The last four fields are those of the forward kernel."""

    block_splits: int  # splits in one iteration
    q_heads_per_kv_head: int
    defer_softmax_scale: bool
    num_row_sums: int
    max_offset: int
