"""Exact, fused attention for PyTorch."""

from cann_bench.api.cache import append_kv
from cann_bench.api.cann import mha, mla
from cann_bench.api.flex import flex_attention
from cann_bench.api.general import attention, paged_attention, varlen_attention
from cann_bench.api.merge import merge_states
from cann_bench.api.sdpa import scaled_dot_product_attention
from cann_bench.backends import use_backend
from cann_bench.integrations.pytorch import activate

__version__ = "0.1.0"

__all__ = [
    "activate",
    "append_kv",
    "attention",
    "flex_attention",
    "merge_states",
    "mha",
    "mla",
    "paged_attention",
    "scaled_dot_product_attention",
    "use_backend",
    "varlen_attention",
]
