"""A caller's tensor, as a kernel argument."""

from collections.abc import Callable

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import microkernel, routine
from cann_bench.backends.cpu.compiler.records import Record
from cann_bench.backends.cpu.compiler.staging import F32, I32, I64, Floats, Pointer, Variable


class Operand(Record):
    """Describes the call's tensor that has the same name as the field of this type. Strides are in bytes."""

    address: int
    batch_stride: int
    token_stride: int
    head_stride: int
    column_stride: int
    width: int  # the number of values along the last axis
    row_bytes: int
    itemsize: int  # 0 if the call has no such tensor
    is_quantized: bool
    decode_scale: float  # see `Codec.decode_scale`
    load_float: Callable[[int], float]  # loads the element at an address, for small float tensors

    @microkernel
    def is_present(self) -> bool:
        return self.itemsize != 0

    @routine
    def get_decode_scale(self, scale: float) -> float:
        """Return the factor from a decoded element to its true value. `scale` applies only to a quantized tensor."""
        return self.decode_scale * scale if self.is_quantized else 1.0

    @microkernel
    def get_address(self, batch_idx: int, token: int, head: int) -> int:
        return self.address + batch_idx * self.batch_stride + token * self.token_stride + head * self.head_stride

    @microkernel
    def get_float_ptr(self, batch_idx: int, token: int, head: int) -> Floats:
        """Return a pointer into a float32 tensor, such as the LSE."""
        return Pointer.from_address(F32, self.get_address(batch_idx, token, head))

    @microkernel
    def load_index(self, batch_idx: int, token: int, column: int) -> int:
        """Return an entry of an int32 or int64 tensor."""
        address, entry = self.get_address(batch_idx, token, 0) + column * self.column_stride, Variable(0)
        for size in st.switch(self.itemsize, (4, 8)):
            entry.value = Pointer.from_address(I32 if size == 4 else I64, address)[0].to(I64, signed=True)
        return entry.value


class Scales(Record):
    """Holds the scales of a quantized cache: a scalar, one per head, or stored scales per token and group."""

    k_scales: Operand
    v_scales: Operand
    k_stored_scales: Operand
    v_stored_scales: Operand
    k_scale: float
    v_scale: float

    @routine
    def get_k_scale(self, head: int) -> float:
        return _load_scale(self.k_scales, self.k_scale, head)

    @routine
    def get_v_scale(self, head: int) -> float:
        return _load_scale(self.v_scales, self.v_scale, head)


@routine
def _load_scale(scales: Operand, default: float, head: int) -> float:
    return scales.load_float(scales.get_address(0, 0, head)) if scales.is_present() else default
