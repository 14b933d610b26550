"""Converts float8_e4m3fn through float16."""

from collections.abc import Iterator

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.staging import I8, I16, Number, Value
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.formats.floats import FLOAT16
from cann_bench.backends.cpu.formats.rounding import encode_small_float


class Float8E4m3(Codec):
    bits = 8
    decode_scale = 256.0  # shifted into a float16, the bits represent x / 256, subnormals included

    def decode(self, stored: Value) -> Value:
        shifted = stored.to(I16, signed=True) << 7
        # The top exponent bit now holds a copy of the sign, and must be set for NaN alone. NaN is all ones, so only
        # there does the added 1 carry that far; elsewhere the two copies of the sign cancel.
        return FLOAT16.decode(shifted ^ (shifted + 0x80) & 0x4000)

    def encode(self, x: Value) -> Value:
        return encode_small_float(x, exponent_bits=4, mantissa_bits=3, limit=448.0).to(I8)

    def load_vectors(self, row: Number, column: Number, num_vectors: int, count: Value | None) -> Iterator[Value]:
        """Decode two vectors at a time, so that the 16-bit operations fill a register."""
        for start in range(0, (num_vectors - 1) * LANES, 2 * LANES):
            pair = self.decode((self.get_ptr(row) + column + start).load(lanes=2 * LANES))
            yield from (st.shuffle(pair, pair, range(half, half + LANES)) for half in (0, LANES))
        if num_vectors % 2:
            yield self.load_vector(row, column + (num_vectors - 1) * LANES, count)
