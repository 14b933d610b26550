"""The micro-kernel language: Python that runs once, at compile time, and emits LLVM IR. It is imported as `st`.

Python's own `for` and `if` unroll and specialize, which gives a register tile its shape, while `for_range`,
`while_loop`, `if_then` and `switch` emit control flow. Numba's loop vectorizer cannot keep such a tile in registers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from llvmlite import ir

from cann_bench.backends.cpu.compiler.llvmlite_internals import make_loop_id, mangle_type
from cann_bench.backends.cpu.compiler.target import LANES

T = TypeVar("T")

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64, VOID = ir.HalfType(), ir.FloatType(), ir.DoubleType(), ir.VoidType()
FAILURE_FLAG = "cann_bench.failed"

_builder: ir.IRBuilder = None


@contextmanager
def use_builder(builder: ir.IRBuilder) -> Iterator[None]:
    """Emit IR through `builder` inside the block. Callers must hold the linker's lock."""
    global _builder
    previous, _builder = _builder, builder
    try:
        yield
    finally:
        _builder = previous


def get_builder() -> ir.IRBuilder:
    return _builder


def _make_arithmetic_op(integer_op: str, float_op: str = "", reflected: bool = False) -> Callable[..., Value]:
    def apply_op(self: Value, other: Number) -> Value:
        left, right = _broadcast_operands(other, self) if reflected else _broadcast_operands(self, other)
        return Value(getattr(_builder, float_op if self.is_float else integer_op)(left, right))

    return apply_op


def _make_comparison_op(symbol: str) -> Callable[[Value, Any], Any]:
    def compare_values(self: Value, other: Any) -> Value:
        float_op = _builder.fcmp_unordered if symbol == "!=" else _builder.fcmp_ordered  # as in Python, for NaN
        return Value((float_op if self.is_float else _builder.icmp_signed)(symbol, *_broadcast_operands(self, other)))

    return compare_values


if TYPE_CHECKING:  # a type checker must accept a staged value for the `int` or `float` that it will be at run time
    _AnyNumber = Any
else:
    _AnyNumber = object


class Value(_AnyNumber):
    """Represents a run-time scalar or vector. Operators broadcast scalars. `>>`, `//` and `%` are unsigned."""

    def __init__(self, node: ir.Value) -> None:
        self.node = node
        self.lanes: int = node.type.count if isinstance(node.type, ir.VectorType) else 0
        self.element = node.type.element if self.lanes else node.type
        self.is_float = not isinstance(self.element, ir.IntType)

    __add__ = __radd__ = _make_arithmetic_op("add", "fadd")
    __mul__ = __rmul__ = _make_arithmetic_op("mul", "fmul")
    __sub__, __rsub__ = _make_arithmetic_op("sub", "fsub"), _make_arithmetic_op("sub", "fsub", reflected=True)
    __truediv__, __floordiv__ = _make_arithmetic_op("", "fdiv"), _make_arithmetic_op("udiv")
    __mod__ = _make_arithmetic_op("urem")
    __and__, __or__, __xor__ = _make_arithmetic_op("and_"), _make_arithmetic_op("or_"), _make_arithmetic_op("xor")
    __rfloordiv__ = _make_arithmetic_op("udiv", reflected=True)
    __lshift__, __rshift__ = _make_arithmetic_op("shl"), _make_arithmetic_op("lshr")
    __lt__, __le__, __eq__, __ne__, __ge__, __gt__ = map(_make_comparison_op, ("<", "<=", "==", "!=", ">=", ">"))

    def __neg__(self) -> Value:
        return Value((_builder.fneg if self.is_float else _builder.neg)(self.node))

    def __invert__(self) -> Value:
        return Value(_builder.not_(self.node))

    def __abs__(self) -> Value:
        return apply_intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("this value is known only at run time: use if_then() or where()")

    def to(self, element: ir.Type, signed: bool = False) -> Value:
        """Return each lane converted to the type `element`."""
        if element == self.element:
            return self
        if isinstance(element, ir.IntType):
            extend = _builder.sext if signed else _builder.zext
            convert = _builder.trunc if element.width < self.element.width else extend
        elif self.is_float:
            convert = _builder.fpext if self.element == F16 or element == F64 else _builder.fptrunc
        else:
            convert = _builder.sitofp
        return Value(convert(self.node, _make_type(element, self.lanes)))

    def extract_lane(self, index: Number) -> Value:
        return Value(_builder.extract_element(self.node, _to_ir(index, I64, 0)))

    def insert_lane(self, index: Number, x: Value) -> Value:
        return Value(_builder.insert_element(self.node, x.node, _to_ir(index, I64, 0)))

    def view(self, element: ir.Type, lanes: int | None = None) -> Value:
        """Return the same bits as the type `element`."""
        return Value(_builder.bitcast(self.node, _make_type(element, self.lanes if lanes is None else lanes)))


Number = Value | float


def _make_type(element: ir.Type, lanes: int) -> ir.Type:
    return ir.VectorType(element, lanes) if lanes else element


def _to_ir(x: Number, element: ir.Type, lanes: int) -> ir.Value:
    if not isinstance(x, Value):
        x = x if isinstance(element, ir.IntType) else float(x)
        return ir.Constant(_make_type(element, lanes), [x] * lanes if lanes else x)
    if x.lanes == lanes:
        return x.node
    single = _builder.insert_element(ir.Constant(_make_type(x.element, 1), ir.Undefined), x.node, I32(0))
    return _builder.shuffle_vector(single, single, ir.Constant(_make_type(I32, lanes), None))


def _broadcast_operands(*operands: Number, lanes: int = 0) -> list[ir.Value]:
    values = [x for x in operands if isinstance(x, Value)]
    element = values[0].element if values else F32 if isinstance(operands[0], float) else I64
    return [_to_ir(x, element, max([lanes, *(value.lanes for value in values)])) for x in operands]


def call_intrinsic(name: str, result: ir.Type, *arguments: Any, overloaded: Sequence[ir.Type] = ()) -> Value:
    """Call an LLVM intrinsic, whose full name lists the types that it is `overloaded` on."""
    nodes = [x.node if isinstance(x, Value) else x for x in arguments]
    name = ".".join([name, *map(mangle_type, overloaded)])
    module, function_type = _builder.module, ir.FunctionType(result, [node.type for node in nodes])
    return Value(_builder.call(module.globals.get(name) or ir.Function(module, function_type, name), nodes))


def apply_intrinsic(name: str, x: Value) -> Value:
    """Return the element-wise LLVM intrinsic `name`, such as "floor", of `x`."""
    return call_intrinsic(f"llvm.{name}", x.node.type, x, overloaded=[x.node.type])


def constant(x: Number) -> Value:
    return Value(*_broadcast_operands(x))


def splat(x: Number) -> Value:
    return Value(*_broadcast_operands(x, lanes=LANES))


def arange(element: ir.Type = I32, lanes: int = LANES) -> Value:
    return Value(ir.Constant(_make_type(element, lanes), list(range(lanes))))


def where(condition: Value | bool, if_true: Number, if_false: Number) -> Value:
    assert isinstance(condition, Value)
    return Value(_builder.select(condition.node, *_broadcast_operands(if_true, if_false, lanes=condition.lanes)))


def maximum(x: Number, y: Number) -> Value:
    """Return the larger of `x` and `y`, or `y` if either is NaN."""
    return where(x > y, x, y)


def minimum(x: Number, y: Number) -> Value:
    """Return the smaller of `x` and `y`, or `y` if either is NaN."""
    return where(x < y, x, y)


def fma(x: Number, y: Number, z: Number) -> Value:
    nodes = _broadcast_operands(x, y, z)
    return call_intrinsic("llvm.fmuladd", nodes[0].type, *nodes, overloaded=[nodes[0].type])


def shuffle(x: Value, y: Value, indices: Sequence[int]) -> Value:
    """Return the lanes at `indices` of the concatenation of `x` and `y`."""
    return Value(_builder.shuffle_vector(x.node, y.node, ir.Constant(_make_type(I32, len(indices)), list(indices))))


def reduce(operation: str, x: Value) -> Value:
    """Reduce the lanes of the integer vector `x` with `operation`: "or", "smin" or "smax"."""
    return call_intrinsic(f"llvm.vector.reduce.{operation}", x.element, x, overloaded=[x.node.type])


def any_lane(condition: Value) -> Value:
    return reduce("or", condition)


class Variable:
    """Holds a value that is reassigned inside control flow. LLVM promotes it to a register."""

    def __init__(self, initial: Number) -> None:
        (node,) = _broadcast_operands(initial)
        with _builder.goto_entry_block():
            self._slot = _builder.alloca(node.type)
        _builder.store(node, self._slot)

    @property
    def value(self) -> Value:
        return Value(_builder.load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        _builder.store(new.node, self._slot)


class Pointer(Generic[T]):
    """Represents a typed address. In routines too, `pointer[i]` is an element and `pointer + i` is a pointer."""

    def __init__(self, node: ir.Value) -> None:
        self.node = node
        self.element = node.type.pointee

    @staticmethod
    def from_address(element: ir.Type, address: Number) -> Pointer[Any]:
        return Pointer(_builder.inttoptr(_to_ir(address, I64, 0), element.as_pointer()))

    @property
    def address(self) -> Value:
        return Value(_builder.ptrtoint(self.node, I64))

    def __add__(self, elements: Number) -> Pointer[T]:
        return Pointer(_builder.gep(self.node, [_to_ir(elements, I64, 0)]))

    def __getitem__(self, index: Number) -> T:
        return Value(_builder.load((self + index).node))

    def __setitem__(self, index: Number, x: T | Value) -> None:
        _builder.store(_to_ir(x, self.element, 0), (self + index).node)  # type: ignore[arg-type]

    def load(self, count: Value | None = None, lanes: int = LANES) -> Value:
        """Load a vector. Lanes from `count` on are zero, and their memory is not accessed."""
        vector_type = _make_type(self.element, lanes)
        pointer = _builder.bitcast(self.node, vector_type.as_pointer())
        if count is None:
            return Value(_builder.load(pointer, align=1))
        arguments = pointer, I32(1), arange(I32, lanes) < count.to(I32), ir.Constant(vector_type, None)
        return call_intrinsic("llvm.masked.load", vector_type, *arguments, overloaded=[vector_type, pointer.type])

    def store(self, x: Value, count: Value | None = None) -> None:
        pointer = _builder.bitcast(self.node, x.node.type.as_pointer())
        if count is None:
            _builder.store(x.node, pointer, align=1)
        else:
            mask = arange(I32, x.lanes) < count.to(I32)
            call_intrinsic("llvm.masked.store", VOID, x, pointer, I32(1), mask, overloaded=[x.node.type, pointer.type])

    def fetch_and_add(self, amount: Number) -> Value:
        return Value(_builder.atomic_rmw("add", self.node, _to_ir(amount, self.element, 0), "acq_rel"))


def allocate_stack(element: ir.Type, count: int) -> Pointer[Any]:
    """Return a stack array of `count` elements, which lives until the micro-kernel returns."""
    with _builder.goto_entry_block():
        return Pointer(_builder.alloca(element, count))


Floats = Pointer[float]
Ints = Pointer[int]


def prefetch(address: Number, for_write: bool = False, non_temporal: bool = False) -> None:
    """Prefetch the cache line at `address` into L2, or only into L1 if `non_temporal`. No address can fault."""
    pointer, locality, is_data = Pointer.from_address(I8, address).node, I32(0 if non_temporal else 2), I32(1)
    call_intrinsic("llvm.prefetch", VOID, pointer, I32(int(for_write)), locality, is_data, overloaded=[pointer.type])


def for_range(start: Number, stop: Number, step: Number = 1, unroll: int = 1) -> Iterator[Value]:
    """Emit a run-time loop over `range(start, stop, step)`. `step` must be positive."""
    index = Variable(Value(_to_ir(start, I64, 0)))
    for _ in while_loop(lambda: index.value < stop, unroll):
        current = index.value
        yield current
        index.value = Value(_builder.add(current.node, _to_ir(step, I64, 0), flags=["nsw"]))


def while_loop(condition: Callable[[], Value], unroll: int = 1) -> Iterator[None]:
    """Emit a run-time loop that runs while `condition()` is true."""
    header, body, exit_block = (_builder.append_basic_block() for _ in range(3))
    _builder.branch(header)
    _builder.position_at_end(header)
    _builder.cbranch(condition().node, body, exit_block)
    _builder.position_at_end(body)
    yield
    back_edge = _builder.branch(header)
    _builder.position_at_end(exit_block)
    back_edge.set_metadata("llvm.loop", make_loop_id(_builder.module, ["llvm.loop.unroll.count", I32(unroll)]))


def if_then(condition: Value | bool) -> AbstractContextManager[None]:
    assert isinstance(condition, Value)
    return _builder.if_then(condition.node)


def set_failure_flag() -> None:
    """Emit a store to the failure flag. Compiled code cannot raise, so it continues and its Python caller raises."""
    module = _builder.module
    _builder.store(I64(1), module.globals.get(FAILURE_FLAG) or ir.GlobalVariable(module, I64, FAILURE_FLAG))


def switch(selector: Number, cases: Iterable[int]) -> Iterator[int]:
    """Emit the body once for each of `cases`, as a constant. Any other `selector` sets the failure flag."""
    assert isinstance(selector, Value)
    default, exit_block = _builder.append_basic_block(), _builder.append_basic_block()
    jump = _builder.switch(selector.node, default)
    _builder.position_at_end(default)
    set_failure_flag()
    _builder.branch(exit_block)
    for case in cases:
        block = _builder.append_basic_block()
        jump.add_case(selector.element(int(case)), block)
        _builder.position_at_end(block)
        yield case
        _builder.branch(exit_block)
    _builder.position_at_end(exit_block)


def iter_chunks(
    width: Number, sizes: Sequence[int], lanes: int = LANES, start: Number = 0
) -> Iterator[tuple[Value, int, Value | None]]:
    """Yield `(column, num_vectors, tail)` for chunks of a row of `width` elements, in decreasing `sizes` of vectors.

    `tail` is None, except in a last partial vector, where it is the number of valid lanes. A size is skipped unless it
    divides `start`, the row's column offset, so that no chunk crosses a panel boundary.
    """
    assert isinstance(width, Value)
    begin = constant(0)
    for size in sizes:
        end = where(constant(start) % (size * LANES) == 0, width - width % (size * lanes), begin)
        for column in for_range(begin, end, size * lanes):
            yield column, size, None
        begin = end
    with if_then(begin < width):
        yield begin, 1, width - begin


def iter_vectors(width: Number, lanes: int = LANES) -> Iterator[tuple[Value, Value | None]]:
    for column, _, tail in iter_chunks(width, [1], lanes):
        yield column, tail
