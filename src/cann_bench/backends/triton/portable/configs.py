"""The compile-time constants of each portable kernel."""

from dataclasses import dataclass
from enum import IntEnum

from cann_bench.backends.triton.configs import AttentionConfig, CacheConfig, ForwardConfig


@dataclass(frozen=True)
class LoopConfig(AttentionConfig):
    num_stages: int | None  # of the main loop's pipeline; None leaves it to the compiler's option
    split_warpgroups_n: bool  # two warp groups share each row; see `matmul`


@dataclass(frozen=True)
class PortableForwardConfig(LoopConfig, ForwardConfig):
    defer_row_sum_reduce: bool  # warps share rows, so they reduce their row sums only after the loop


class MaskGrad(IntEnum):
    """The shape of the mask's gradient, which decides the kernel that computes it."""

    NONE = 0
    FULL = 1  # an element for each score, which dQ stores
    PER_KEY = 2  # summed over the queries, by dK/dV
    BROADCAST = 3  # summed over sequences or heads, by a kernel of its own


@dataclass(frozen=True)
class BackwardConfig(LoopConfig):
    mask_grad: MaskGrad
    direct_store_bitmask: int  # bit i is set if the captured tensor of term i has no limbs, so that the term is stored


@dataclass(frozen=True)
class AppendConfig(CacheConfig):
    """With stored scales, `head_dim` and `head_dim_v` are those of one scale group."""

    block_m: int  # new tokens in a work tile
