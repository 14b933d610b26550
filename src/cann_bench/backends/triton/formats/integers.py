"""int8, and 4-bit elements two to a byte. Both are exact in float16, bfloat16 and float32."""

import torch
import triton
import triton.language as tl

from cann_bench.backends.triton.formats.encoding import Encoding
from cann_bench.backends.triton.targets import Target
from cann_bench.spec.formats import INT4

# At this magnitude the ULP of a float32 is 1, so its low bits are an integer. A conversion has less throughput.
_MAGIC, _MAGIC_BITS = tl.constexpr(1.5 * 2**23), tl.constexpr(0x4B400000)
_INT4_BIAS = tl.constexpr(-int(INT4.min_value))  # a stored nibble minus the value that it encodes


def make_int8_encoding(target: Target) -> Encoding:
    return Encoding(torch.int8, decode=_convert_to_float, encode=_round_to_nearest)


def make_int4_encoding(target: Target) -> Encoding:
    return Encoding(torch.int8, decode=_unpack_nibbles, encode=_pack_nibbles)


@triton.jit
def _convert_to_float(integers: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return ((integers.to(tl.int32) + _MAGIC_BITS).to(tl.float32, bitcast=True) - _MAGIC).to(dtype)


@triton.jit
def _round_to_nearest(x: tl.tensor, storage_dtype: tl.constexpr) -> tl.tensor:
    return ((x + _MAGIC) - _MAGIC).to(storage_dtype)


@triton.jit
def _unpack_nibbles(byte: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    bits = byte.to(tl.int32)
    return tl.interleave(
        _convert_to_float((bits & 15) - _INT4_BIAS, dtype), _convert_to_float(((bits >> 4) & 15) - _INT4_BIAS, dtype)
    )


@triton.jit
def _pack_nibbles(x: tl.tensor, storage_dtype: tl.constexpr) -> tl.tensor:
    low, high = tl.split(tl.reshape(_round_to_nearest(x, tl.float32) + _INT4_BIAS, [x.shape[0], x.shape[1] // 2, 2]))
    byte = low + 16 * high
    return tl.where(byte < 128, byte, byte - 256).to(storage_dtype)
