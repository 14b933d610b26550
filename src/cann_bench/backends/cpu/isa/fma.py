"""The float32 multiply-add that every processor has."""

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.staging import Value
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.isa.instruction import MatmulInstruction, Product


class Fma(MatmulInstruction):
    def supports(self, product: Product, a: Codec, b: Codec) -> bool:
        return True

    def multiply_add(self, a: Value, b: Value, acc: Value) -> Value:
        return st.fma(a, b, acc)


FMA = Fma()
