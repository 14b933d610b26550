"""The float formats of queries and outputs."""

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler import target
from cann_bench.backends.cpu.compiler.staging import F16, F32, I16, I32, Value
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.formats.rounding import encode_small_float, shift_right_rounded

_CONVERTS_FLOAT16 = "f16c" in target.FEATURES or target.INSTRUCTION_SET == "NEON"


class Float32(Codec):
    bits = 32

    def decode(self, stored: Value) -> Value:
        return stored.view(F32)

    def encode(self, x: Value) -> Value:
        return x.view(I32)


class Bfloat16(Codec):
    bits = 16

    def decode(self, stored: Value) -> Value:
        return (stored.to(I32) << 16).view(F32)

    def encode(self, x: Value) -> Value:
        rounded = shift_right_rounded(x.view(I32), 16)
        return st.where(x != x, 0x7FC0, rounded).to(I16)  # rounding could carry a NaN into infinity


class Float16(Codec):
    bits = 16

    def decode(self, stored: Value) -> Value:
        if _CONVERTS_FLOAT16:
            return stored.view(F16).to(F32)
        magnitude = (stored.to(I32) & 0x7FFF) << 13
        finite = (magnitude.view(F32) * 2.0 ** (127 - 15)).view(I32)
        unsigned = st.where(magnitude < 0x7C00 << 13, finite, magnitude | 0x7F800000)
        return (unsigned | stored.to(I32) >> 15 << 31).view(F32)

    def encode(self, x: Value) -> Value:
        if _CONVERTS_FLOAT16:
            return x.to(F16).view(I16)
        return encode_small_float(x, exponent_bits=5, mantissa_bits=10, limit=2.0**16).to(I16)


FLOAT32, BFLOAT16, FLOAT16 = Float32(), Bfloat16(), Float16()
