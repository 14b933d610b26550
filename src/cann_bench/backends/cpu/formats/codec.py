"""The interface between a storage format and the micro-kernels."""

from collections.abc import Iterator

from llvmlite import ir

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.staging import I32, Number, Pointer, Value
from cann_bench.backends.cpu.compiler.target import CACHE_LINE, LANES


class Codec:
    """Emits vector code for a format. A subclass defines `bits`, `decode` and, if the format is written, `encode`."""

    bits: int  # per tensor element
    values_per_element = 1
    """The number of values packed in one tensor element. Columns and counts are in values."""
    decode_scale = 1.0
    """The factor from the result of `decode` to the true value. Deferring it saves a multiplication for each vector."""

    def decode(self, stored: Value) -> Value:
        """Return float32 values from `stored`, a vector of `bits`-wide integers of any length."""
        raise NotImplementedError

    def encode(self, x: Value) -> Value:
        """Return the bits of the value nearest to each lane of `x`, ties to even. `decode_scale` is not applied."""
        raise NotImplementedError

    def __repr__(self) -> str:
        """Return the name that identifies this codec's micro-kernels in the disk cache."""
        return type(self).__name__ + (repr(vars(self)) if vars(self) else "")

    def get_ptr(self, row: Number) -> Pointer:
        """Return a pointer to the elements at the address `row`."""
        return Pointer.from_address(ir.IntType(self.bits), row)

    def load_vector(self, row: Number, column: Number, count: Value | None = None) -> Value:
        """Return the decoded vector at `column` of `row`. Lanes from `count` on are zero."""
        if self.values_per_element == 1:
            return self.decode((self.get_ptr(row) + column).load(count))
        num_elements = None if count is None else count // self.values_per_element
        x = self.decode(self._get_column_ptr(row, column).load(num_elements, LANES // self.values_per_element))
        return x if count is None else st.where(st.arange() < count.to(I32), x, 0.0)

    def load_vectors(self, row: Number, column: Number, num_vectors: int, count: Value | None) -> Iterator[Value]:
        return (self.load_vector(row, column + i * LANES, count) for i in range(num_vectors))

    def prefetch_elements(self, row: Number, column: Number, num_elements: int, **hints: bool) -> None:
        for line in range(0, num_elements * self.bits // 8 // self.values_per_element, CACHE_LINE):
            st.prefetch(self._get_column_ptr(row, column).address + line, **hints)

    def _get_column_ptr(self, row: Number, column: Number) -> Pointer:
        return self.get_ptr(row) + column // self.values_per_element
