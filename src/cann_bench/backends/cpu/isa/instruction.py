"""The interface between a multiply instruction and the micro-kernels."""

from collections.abc import Iterator
from functools import cache
from typing import Literal

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.staging import Number, Value
from cann_bench.backends.cpu.compiler.target import LANES, PANEL_WIDTH, REGISTERS
from cann_bench.backends.cpu.data.job import MatmulShape
from cann_bench.backends.cpu.data.matrices import Matrix, Panel
from cann_bench.backends.cpu.data.tiling import ceil_div
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.formats.floats import BFLOAT16

Product = Literal["qk", "pv"]
"""A "qk" product reduces over `head_dim` (S and dP). A "pv" product has P or dS as its A operand (O, dQ, dK and dV)."""


class MatmulInstruction:
    """Declares an instruction that computes `C[m, n] += A[m, k] @ B[k, n]` in float32, and emits its code.

    A vector instruction has `m == 1` and defines `multiply_add`, from which `micro.matmul` builds register tiles. A
    matrix instruction defines the whole micro-kernel, `multiply_panels`. Operands are packed as 32-bit *words*, by
    default one float32 each. For "qk", `load_words` and `scale_words` may pack consecutive elements of k instead.
    """

    m, n, k = 1, LANES, 1
    elements_per_word = 1
    num_terms = 1, 1  # of A and of B, in `term_format`: see `split_terms`
    term_format: Codec = BFLOAT16

    # A register tile has one of `mr_choices` rows, by up to `nr_vectors` vectors. The other registers hold operands.
    mr_choices: tuple[int, ...] = (12, 8, 6, 4, 2)
    nr_vectors = REGISTERS // 8
    max_accumulators = REGISTERS * 3 // 4

    def is_available(self) -> bool:
        return True

    def supports(self, product: Product, a: Codec, b: Codec) -> bool:
        """Return whether this computes `product` of the formats `a` and `b`, with operands exact to 16 bits."""
        raise NotImplementedError

    def multiply_add(self, a: Value, b: Value, acc: Value) -> Value:
        """Return `acc` plus the dot product of the words of `a` and `b` in each lane."""
        raise NotImplementedError

    def multiply_panels(self, a: Matrix, b: Panel, c: Panel, shape: MatmulShape, add: Value, transpose_a: bool) -> None:
        """Emit `c = a @ b`, or `c += a @ b` if `add`. `a` is stored as [k, m] if `transpose_a`.

        `shape` need not be a multiple of the instruction's, and memory outside it is neither zero nor writable.
        """
        raise NotImplementedError

    def load_words(self, codec: Codec, row: Number, column: Number, size: int, tail: Value | None) -> Iterator[Value]:
        """Yield `size` vectors of words from `column` of `row`, typed as float32, or only `tail` elements."""
        return codec.load_vectors(row, column, size, tail)

    def scale_words(self, words: Value, factor: Number) -> Value:
        """Return each element of `words` times `factor`: 0 or a signed power of two, unless the keys are quantized.

        The product must be exact, so elements need the exponent range of float32, or small queries would underflow.
        """
        return words * factor

    def set_up_thread(self) -> None:
        """Emit the code that a thread runs before its first task of a call, such as configuring tile registers."""

    def tear_down_thread(self) -> None:
        """Emit the code that a thread runs after its last task of a call."""

    def split_terms(self, a: Value, b: Value) -> list[tuple[Value, Value]]:
        """Return the pairs of terms whose products sum to `a * b`. An operand with one term is unchanged."""
        a_terms, b_terms = (self._split_operand(x, count) for x, count in zip((a, b), self.num_terms, strict=True))
        return [(a_term, b_term) for a_term in a_terms for b_term in b_terms]

    def _split_operand(self, x: Value, num_terms: int) -> list[Value]:
        terms = []
        for _ in range(num_terms if num_terms > 1 else 0):
            terms.append(self.term_format.decode(self.term_format.encode(x)))
            x = st.where(x == terms[-1], 0.0, x - terms[-1])  # an infinity leaves no remainder
        return terms or [x]

    @cache  # noqa: B019 (instructions are module-level)
    def validate_declaration(self, product: Product) -> None:
        """Raise ValueError if the micro-kernels would compute `product` wrongly with this instruction."""
        mr, nr = list(self.mr_choices), self.nr_vectors * LANES
        is_packed, is_scaled = self._is_overridden("load_words"), self._is_overridden("scale_words")
        rules = {
            "mr_choices are even, decrease and end at 2": mr == sorted({x + x % 2 for x in (*mr, 2)}, reverse=True),
            "n divides nr_vectors * LANES, which divides PANEL_WIDTH": nr % self.n == PANEL_WIDTH % nr == 0,
            "max_accumulators holds two rows of nr_vectors": 2 * self.nr_vectors <= self.max_accumulators,
            "a vector instruction multiplies one word": self.m > 1 or self.k == self.elements_per_word,
            "packed words need load_words and scale_words": self.elements_per_word == 1 or (is_packed and is_scaled),
            'the operands of "pv" are float32 words': product == "qk" or not is_packed,
        }
        for rule, is_satisfied in rules.items():
            if not is_satisfied:
                raise ValueError(f"the instruction {self} violates the rule that {rule}")

    def _is_overridden(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(MatmulInstruction, method)

    def __repr__(self) -> str:
        """Return the name that identifies this instruction's micro-kernels in the disk cache."""
        return type(self).__name__ + (repr(vars(self)) if vars(self) else "")

    @property
    def has_thread_hooks(self) -> bool:
        return self._is_overridden("set_up_thread") or self._is_overridden("tear_down_thread")

    @property
    def elements_per_vector(self) -> int:
        return self.elements_per_word * LANES

    def count_words(self, num_elements: int) -> int:
        return ceil_div(num_elements, self.elements_per_word)
