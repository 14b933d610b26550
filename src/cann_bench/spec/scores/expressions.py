"""The IR of score modifications and masks: hashable expression graphs over a score and its indices.

An expression refers to the call's scalars and tensors by name, so new values need no recompilation. Integers have
int64 semantics, but each node tracks the bit width of its values, so most are computed in int32. Floats are float32 or
float64. The operands of an operation have one type, to which `apply_op` converts them.
"""

from __future__ import annotations

import hashlib
import operator
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

Lowered = TypeVar("Lowered")
Node = TypeVar("Node")

DOUBLE, FLOAT, BOOL, INT, LONG = -1, 0, 1, 32, 64
"""The types, as values of `Expression.bits`. An integer of 2 to 32 bits is an `INT`, and a wider one a `LONG`."""
INDEX_BITS = 29  # including the sign, so that a sum of a few indices still fits an `INT`
MAX_INDEX = (1 << INDEX_BITS - 2) - 1  # bounds lengths and offsets, so that their sum fits `INDEX_BITS`

_MAX_TEXT_LENGTH = 200  # a shared node is printed at each use, so unhashed texts would grow exponentially


def _make_operator(operation: str, reflected: bool = False) -> Callable[[Expression, Operand], Expression]:
    return lambda self, other: apply_op(operation, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Expression:
    """A node that computes a float, an integer or a bool for each (query, key) pair."""

    operation: str
    operands: tuple[Expression, ...] = ()
    argument: Any = None  # a constant's value, or the name of a scalar or tensor
    bits: int = FLOAT
    depends_on: frozenset[str] = frozenset()  # a subset of "score", "row" and "key", which includes the operands'
    text: str = field(init=False)  # identifies the node by its structure

    __add__, __radd__ = _make_operator("add"), _make_operator("add", reflected=True)
    __sub__, __rsub__ = _make_operator("subtract"), _make_operator("subtract", reflected=True)
    __mul__, __rmul__ = _make_operator("multiply"), _make_operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _make_operator("divide"), _make_operator("divide", reflected=True)
    __and__, __or__, __xor__ = _make_operator("and"), _make_operator("or"), _make_operator("xor")
    __lt__, __gt__ = _make_operator("less"), _make_operator("less", reflected=True)
    __le__, __ge__ = _make_operator("less_equal"), _make_operator("less_equal", reflected=True)

    def __abs__(self) -> Expression:
        return apply_op("abs", self)

    def __neg__(self) -> Expression:
        return self * -1.0 if self.is_float else 0 - self

    def __invert__(self) -> Expression:
        return self ^ (True if self.type == BOOL else -1)

    def __post_init__(self) -> None:
        contents = ", ".join([*map(repr, self.operands), *([] if self.argument is None else [repr(self.argument)])])
        if len(contents) > _MAX_TEXT_LENGTH:
            contents = hashlib.sha256(contents.encode()).hexdigest()
        object.__setattr__(self, "text", f"{self.operation}{self.bits or ''}({contents})")
        object.__setattr__(self, "depends_on", self.depends_on.union(*(x.depends_on for x in self.operands)))

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return self.text == getattr(other, "text", None)  # not `isinstance`: the package may be imported twice

    @property
    def type(self) -> int:
        return _get_type(self.bits)

    @property
    def is_float(self) -> bool:
        return self.bits <= FLOAT

    def iter_nodes(self, excluded: Container[Expression] = ()) -> Iterator[Expression]:
        return iter_nodes([self], excluded)


def _get_type(bits: int) -> int:
    return bits if bits <= BOOL else INT if bits <= INT else LONG


def iter_postorder(
    roots: Iterable[Node], get_operands: Callable[[Node], Iterable[Node]], excluded: Container[Node] = ()
) -> Iterator[Node]:
    """Yield each node that `roots` depend on, once and after its operands. Nodes in `excluded` are not entered."""
    visited: set[Node] = set()
    path: list[Node] = []
    stack = [iter(roots)]  # explicit, since a chain of operations can be deeper than Python's recursion limit
    while stack:
        for node in stack[-1]:
            if node not in visited and node not in excluded:
                visited.add(node)
                path.append(node)
                stack.append(iter(get_operands(node)))
                break
        else:
            stack.pop()
            if path:
                yield path.pop()


def iter_nodes(roots: Iterable[Expression], excluded: Container[Expression] = ()) -> Iterator[Expression]:
    return iter_postorder(roots, operator.attrgetter("operands"), excluded)


Operand = Expression | float

SCORE = Expression("score", depends_on=frozenset({"score", "row", "key"}))
"""The dot product of the query and the key, times the softmax scale."""
RELATIVE_POSITION = Expression("relative_position", depends_on=frozenset({"row", "key"}))
"""The difference `KV_IDX - Q_IDX` as a float, subtracted before either is rounded."""
BATCH_IDX = Expression("sequence", bits=INDEX_BITS)
HEAD_IDX, Q_IDX = (Expression(name, bits=INDEX_BITS, depends_on=frozenset({"row"})) for name in ("head", "query"))
KV_IDX = Expression("key", bits=INDEX_BITS, depends_on=frozenset({"key"}))  # like `Q_IDX`, relative to its sequence


def make_constant(value: float) -> Expression:
    if isinstance(value, int):
        bits = BOOL if isinstance(value, bool) else max((~value if value < 0 else value).bit_length() + 1, 2)
        return Expression("constant", argument=value, bits=bits)
    return Expression("constant", argument=float(value))


def make_aux_scalar(name: str, bits: int = FLOAT) -> Expression:
    """Return the run-time scalar `name` of `Problem.get_aux_scalars`."""
    if bits == DOUBLE:  # kernels take float arguments in float32, so a float64 is passed as an int64
        return Expression("float64_from_bits", (make_aux_scalar(f"{name}_bits", LONG),), name, DOUBLE)
    return Expression("aux_scalar", argument=name, bits=bits)


def load_per_head(tensor_name: str) -> Expression:
    """Return the element of a `[N]` or `[B,N]` tensor of the call at `BATCH_IDX` and `HEAD_IDX`."""
    return Expression("load_per_head", argument=tensor_name, depends_on=frozenset({"row"}))


def load_element(tensor_name: str, offset: Expression, bits: int) -> Expression:
    """Return the element of a captured tensor at `offset`, which must be in bounds for masked pairs too."""
    return Expression("element", (offset,), tensor_name, bits)


def attach_assertion(x: Expression, condition: Expression, subject: str) -> Expression:
    """Return `x`, asserting `condition`. A back end that can raise errors reports a failure by its `subject`."""
    return Expression("require", (x, condition), subject, x.bits)


def tanh(x: Expression) -> Expression:
    return apply_op("tanh", x)


def where(condition: Expression, if_true: Operand, if_false: Operand) -> Expression:
    operands = to_expression(if_true), to_expression(if_false)
    bits = _promote_bits(operands)
    return Expression("where", (to_type(condition, BOOL), *(to_type(x, bits) for x in operands)), bits=bits)


def to_expression(x: Operand) -> Expression:
    return x if isinstance(x, Expression) else make_constant(x)


def to_type(operand: Operand, bits: int) -> Expression:
    """Return `operand` in the type that holds `bits` bits. A float becomes an integer by saturating truncation."""
    x, target_type = to_expression(operand), _get_type(bits)
    if x.type == target_type:
        return x
    if target_type == BOOL:
        return ~is_equal(x, 0)
    if target_type <= FLOAT and x.operation == "constant":
        return Expression("constant", argument=float(x.argument), bits=target_type)
    if target_type == FLOAT and x.operation == "float64_from_bits":  # so that a float32 function needs no float64
        return make_aux_scalar(x.argument)
    return Expression("convert", (x,), bits=LONG if x.is_float and target_type > BOOL else bits)


def is_equal(a: Operand, b: Operand) -> Expression:
    return apply_op("equal", a, b)


def wrap_integer(x: Expression, bits: int, is_signed: bool = True) -> Expression:
    """Return the value of the low `bits` bits of `x`, for `bits` up to `INT`."""
    if not is_signed:
        return narrow_integer(x & (1 << bits) - 1, bits + 1)
    if x.bits <= bits:
        return x
    if bits == INT:
        return Expression("wrap_int32", (x,), bits=INT)
    half_range = 1 << bits - 1
    return narrow_integer(wrap_integer(x + half_range, bits, is_signed=False) - half_range, bits)


def narrow_integer(x: Expression, bits: int) -> Expression:
    """Return `x` with a width of `bits` bits, which the caller guarantees that its values fit."""
    return Expression("convert", (x,), bits=bits)


# The width of an integer operation's result, from the widths of its operands
_RESULT_BITS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("add", "subtract"), lambda a, b: max(a, b) + 1),
    **dict.fromkeys(("minimum", "maximum", "and", "or", "xor", "less", "less_equal", "equal", "shift_right"), max),
    **dict.fromkeys(("floor_divide", "remainder"), lambda a, b: max(a + 1, b)),  # the divisor must not be 0
    "multiply": operator.add,
    "abs": lambda a: a + 1,
    "shift_left": lambda a, b: LONG,  # as for `shift_right`, the count must be less than the type's width
}
_FLOAT_OPERATIONS = (
    *("divide", "exp", "exp2", "log", "log2", "tanh", "sqrt", "sin", "cos", "erf", "floor", "round"),
    *("round_float16", "round_bfloat16"),  # round a float32 to the nearest value of that dtype
    "subtract_product",  # a - b * c, rounded once
)


def apply_op(operation: str, *arguments: Operand) -> Expression:
    """Return a new node. `minimum` and `maximum` give their second operand if either is NaN; `round` ties to even."""
    operands = tuple(map(to_expression, arguments))
    bits = get_float_type(*operands) if operation in _FLOAT_OPERATIONS else _promote_bits(operands)
    if bits > FLOAT and not (bits == BOOL and operation in ("and", "or", "xor")):
        bits = min(_RESULT_BITS[operation](*(max(x.bits, 2) for x in operands)), LONG)
    result_bits = BOOL if operation in ("less", "less_equal", "equal") else bits
    return Expression(operation, tuple(to_type(x, bits) for x in operands), bits=result_bits)


def _promote_bits(operands: tuple[Expression, ...]) -> int:
    return get_float_type(*operands) if any(x.is_float for x in operands) else max(x.bits for x in operands)


def get_float_type(*operands: Operand) -> int:
    return DOUBLE if any(isinstance(x, Expression) and x.bits == DOUBLE for x in operands) else FLOAT


ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
}
"""The lowerings for any value type with Python's operators. A back end adds those of the other operations."""
_TAKES_NODE = frozenset({"constant", "aux_scalar", "load_per_head", "element", "require", "convert"})


def lower_expression(
    root: Expression, lowerings: Mapping[str, Callable[..., Lowered]], value_cache: dict[Expression, Lowered]
) -> Lowered:
    """Return the lowered value of `root`, and add each node's to `value_cache`, which must start with the inputs'.

    A lowering is called with its operands' values. One that needs the node's argument or type gets the node first.
    """
    for node in root.iter_nodes(value_cache):
        inputs = [value_cache[operand] for operand in node.operands]
        value_cache[node] = lowerings[node.operation](*([node] if node.operation in _TAKES_NODE else []), *inputs)
    return value_cache[root]


def find_key_only_nodes(*roots: Expression) -> list[Expression]:
    """Return the maximal subexpressions that depend on the key alone, which a back end hoists out of the row loop."""
    operands = (x for node in iter_nodes(roots) if node.depends_on > KV_IDX.depends_on for x in node.operands)
    return [x for x in dict.fromkeys([*roots, *operands]) if x.depends_on == KV_IDX.depends_on]
