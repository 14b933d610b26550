"""The second argument of every kernel: run-time scalars. No kernel is specialized on any of them."""

from dataclasses import dataclass, field
from typing import Any, NewType

from cann_bench.backends.triton.internals import KernelRecord
from cann_bench.spec.window import Window

Int64 = NewType("Int64", int)
"""An integer that is passed in 64 bits. A plain `int` is passed in 32."""


@dataclass
class SequenceSizes(KernelRecord):
    batch_size: int
    seqlen_q: int  # of each sequence, or of all of them in a varlen call
    seqlen_k: int
    num_kv_heads: int
    num_pages: int


@dataclass
class AttentionSizes(SequenceSizes):
    topk: int  # the length of a query's row of `indices`
    mask_seqlen: int
    window: Window
    q_offset: Int64
    softmax_scale: float
    aux_scalars: Any  # a tuple of the numbers that `score_mod` and `mask_mod` read, or None
    k_scale: float
    v_scale: float
    dropout_threshold: int  # an unsigned threshold minus 2**31, so that it can be compared as a signed integer
    dropout_scale: float


@dataclass
class TileGrid:
    """The work tiles of a launch, which `steps.scheduler` maps to programs."""

    num_work_tiles: int = field(init=False)
    num_blocks: int  # of rows for each (batch, KV head); of keys in dK/dV
    num_batch_heads: int
    l2_swizzle_size: int  # (batch, KV head) pairs whose keys fit L2 together
    num_splits: int

    def __post_init__(self) -> None:
        self.num_work_tiles = self.num_blocks * self.num_batch_heads * self.num_splits


@dataclass
class TiledSizes(TileGrid, AttentionSizes):
    """The sizes of the forward, dQ and dK/dV kernels."""


@dataclass
class MaskGradSizes(AttentionSizes):
    num_m_blocks: int
    num_n_blocks: int
    num_work_tiles: int


@dataclass
class CombineSizes(AttentionSizes):
    num_splits: int
    num_q_heads: int
    num_work_tiles: int  # one for each row of the output


@dataclass
class AppendSizes(TileGrid, SequenceSizes):
    """`seqlen_q` counts the new tokens, and `seqlen_k` is the capacity of a sequence."""

    k_scale: float
    v_scale: float
