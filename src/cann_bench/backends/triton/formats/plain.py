"""Types that Triton has on every target, and converts itself."""

import torch
import triton
import triton.language as tl

from cann_bench.backends.triton.formats.encoding import Encoding
from cann_bench.backends.triton.targets import Target


@triton.jit
def _convert_dtype(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype)


def make_plain_encoding(storage_dtype: torch.dtype, target: Target) -> Encoding:
    return Encoding(storage_dtype, decode=_convert_dtype, encode=_convert_dtype)
