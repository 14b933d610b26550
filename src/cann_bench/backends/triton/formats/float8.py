"""float8_e4m3fn, stored as bytes, because Triton has no such type on several targets."""

import torch
import triton
import triton.language as tl

from cann_bench.backends.triton.formats.encoding import Encoding
from cann_bench.backends.triton.targets import Target


def make_float8_encoding(target: Target) -> Encoding:
    """Return the encoding for `target`. Both decoders are exact in float16, bfloat16 and float32."""
    has_instruction = target.vendor == "cuda" and target.compiler.arch >= 89
    return Encoding(torch.int8, _convert_dtype if has_instruction else _decode_with_shifts, _round_to_nearest)


@triton.jit
def _convert_dtype(byte: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return byte.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(dtype)


@triton.jit
def _decode_with_shifts(byte: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Decode `byte`. Shifted into float16's fields, it is 2**-8 times its value, subnormals included. 0x7F is NaN."""
    bits = byte.to(tl.int16)
    magnitude = bits & 0x7F
    half = tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7) | ((bits >> 7) << 15)
    return (half.to(tl.int16).to(tl.float16, bitcast=True) * 256.0).to(dtype)


@triton.jit
def _round_to_nearest(x: tl.tensor, storage_dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to nearest even, saturating at ±448."""
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    # At 2**14 the ULP of a float32 is 2**-9, that of float8's subnormals, so the addition rounds.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(x != x, 0x7F, tl.where(magnitude < 0.015625, subnormal, normal))
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(storage_dtype)
