"""The integer formats of KV caches."""

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.staging import F32, I8, I16, I32, Value
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.spec.formats import INT4, INT8, Format

_ROUNDING_BIAS = 1.5 * 2**23  # added to a float32, it leaves the nearest integer in the low bits


def _clamp_and_round(x: Value, format: Format) -> Value:
    return (st.minimum(st.maximum(x, float(format.min_value)), float(format.max_value)) + _ROUNDING_BIAS).view(I32)


class Int8(Codec):
    bits = 8

    def decode(self, stored: Value) -> Value:
        return stored.to(I32, signed=True).to(F32)

    def encode(self, x: Value) -> Value:
        return _clamp_and_round(x, INT8).to(I8)


class Int4(Codec):
    bits = 8
    values_per_element = 2

    def decode(self, stored: Value) -> Value:
        """Place each nibble in the mantissa of a float32 constant and subtract that, with no shift or conversion."""
        lanes = 2 * stored.lanes
        words = stored.view(I32, lanes // 8) if lanes >= 8 else stored.view(I16, 1).to(I32)
        copies = st.shuffle(words, words, [lane // 8 for lane in range(lanes)]).view(I8, 4 * lanes)
        indices = [4 * lanes if byte else 4 * lane + lane % 8 // 2 for lane in range(lanes) for byte in range(4)]
        is_low = st.arange(I32, lanes) % 2 == 0
        magic = st.where(is_low, 2.0**23 + 0xF0, 2.0**19 + 0xF / 16)
        lane_bytes = st.shuffle(copies, copies & 0, indices).view(I32, lanes)
        return (lane_bytes | magic.view(I32)).view(F32) - (magic - INT4.min_value)

    def encode(self, x: Value) -> Value:
        bits = _clamp_and_round(x, INT4) - INT4.min_value & 15
        low, high = (st.shuffle(bits, bits, range(parity, bits.lanes, 2)) for parity in (0, 1))
        return (low | high << 4).to(I8)
