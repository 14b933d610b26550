"""The multiply instructions. A new one is a `MatmulInstruction` in a file of its own and a line in `INSTRUCTIONS`."""

from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.isa.bfloat16_dot import Bfloat16Dot
from cann_bench.backends.cpu.isa.fma import FMA
from cann_bench.backends.cpu.isa.instruction import MatmulInstruction, Product

# Fastest first
INSTRUCTIONS: list[MatmulInstruction] = [
    Bfloat16Dot(),
    FMA,
]


def select_instruction(product: Product, a: Codec, b: Codec, is_decode: bool = False) -> MatmulInstruction:
    """Return the first available instruction that supports `product` of `a` and `b`. Decoding needs `m == 1`."""
    candidates = (x for x in INSTRUCTIONS if x.is_available() and (x.m == 1 or not is_decode))
    instruction = next(x for x in candidates if x.supports(product, a, b))
    instruction.validate_declaration(product)
    return instruction
