"""AVX-512's `vdpbf16ps`: two bfloat16 products per lane. They are exact in float32, so it is as accurate as FMAs."""

from collections.abc import Iterator

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.staging import F32, I32, Number, Value
from cann_bench.backends.cpu.compiler.target import FEATURES, LANES
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.formats.floats import BFLOAT16
from cann_bench.backends.cpu.isa.instruction import MatmulInstruction, Product


class Bfloat16Dot(MatmulInstruction):
    k = elements_per_word = 2

    def is_available(self) -> bool:
        # Only AMD's cores, which alone have SSE4a, issue it as often as an FMA.
        return LANES == 16 and {"avx512bf16", "sse4a"} <= FEATURES

    def supports(self, product: Product, a: Codec, b: Codec) -> bool:
        return product == "qk" and a is b is BFLOAT16  # P in two terms would be no faster than FMAs

    def multiply_add(self, a: Value, b: Value, acc: Value) -> Value:
        return st.call_intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", acc.node.type, acc, a.view(I32), b.view(I32))

    def load_words(self, codec: Codec, row: Number, column: Number, size: int, tail: Value | None) -> Iterator[Value]:
        for start in range(0, size * self.elements_per_vector, self.elements_per_vector):
            yield (codec.get_ptr(row) + column + start).load(tail, self.elements_per_vector).view(F32, LANES)

    def scale_words(self, words: Value, factor: Number) -> Value:
        low, high = (half * factor for half in self.unpack_words(words))
        return (low.view(I32) >> 16 | high.view(I32) >> 16 << 16).view(F32)

    def unpack_words(self, words: Value) -> tuple[Value, Value]:
        bits = words.view(I32)
        return (bits << 16).view(F32), (bits >> 16 << 16).view(F32)
