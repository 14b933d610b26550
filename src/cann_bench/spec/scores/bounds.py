"""Interval analysis of `mask_mod` over a range of keys, which classifies blocks as empty, partial or full.

Bounds are expressions too, so a back end lowers them like any other. They depend on the row, but not on the key.
"""

from collections.abc import Mapping
from functools import partial, reduce
from typing import NamedTuple

from cann_bench.spec.scores import expressions as ir
from cann_bench.spec.scores.expressions import BOOL, INT, KV_IDX, LONG, Expression, apply_op, make_constant, where


class Bounds(NamedTuple):
    """A closed interval. For a bool, `low` implies that all values are true, and `not high` that all are false."""

    low: Expression
    high: Expression


def make_min_max_nodes(node: Expression) -> Bounds:
    """Return placeholders for the minimum and maximum of `node` over a range of keys, which a back end supplies."""
    depends_on = ir.Q_IDX.depends_on
    return Bounds(*(Expression(end, (), node.text, node.bits, depends_on) for end in Bounds._fields))


def bound_by_key_range(mask: Expression) -> Bounds:
    """Return bounds from the minimum and maximum of `KV_IDX` alone, which ignore tensors that the key indexes."""
    return _propagate_bounds(mask, {KV_IDX: make_min_max_nodes(KV_IDX)})


def find_reduced_nodes(mask: Expression) -> list[Expression]:
    """Return the nodes whose minimum and maximum `bound_by_key_reductions` needs. NaN rules out floats."""
    return [node for node in ir.find_key_only_nodes(mask) if not node.is_float]


def bound_by_key_reductions(mask: Expression) -> Bounds:
    return _propagate_bounds(mask, {node: make_min_max_nodes(node) for node in find_reduced_nodes(mask)})


def _propagate_bounds(mask: Expression, input_bounds: Mapping[Expression, Bounds]) -> Bounds:
    bounds, uniform_values = dict(input_bounds), _find_uniform_values(mask, input_bounds)  # unbounded floats are absent
    for node in mask.iter_nodes(input_bounds):
        result = None
        if "key" not in node.depends_on:
            result = Bounds(node, node)
        elif node.operation == "element":
            if node in uniform_values and not node.is_float:  # as in a `BlockMask`, all keys may load one element
                value, is_uniform = uniform_values[node]
                result = _guard_bounds(is_uniform, Bounds(value, value), node)
        elif node.operands and all(x in bounds for x in node.operands):
            result = _bound_operation(node, *(bounds[x] for x in node.operands))
        if result or not node.is_float:
            bounds[node] = result or _get_type_range(node)
    return bounds[mask]


def _get_type_range(node: Expression) -> Bounds:
    low, high = (False, True) if node.type == BOOL else (-(1 << node.bits - 1), (1 << node.bits - 1) - 1)
    return Bounds(make_constant(low), make_constant(high))


def _find_uniform_values(
    mask: Expression, input_bounds: Mapping[Expression, Bounds]
) -> dict[Expression, tuple[Expression, Expression]]:
    """Map loads and their offsets' nodes to one value for all keys, and the condition under which that is valid."""
    uniform = {node: (bounds.low, ir.is_equal(*bounds)) for node, bounds in input_bounds.items() if node != KV_IDX}
    loads = [node for node in mask.iter_nodes(input_bounds) if node.operation == "element"]
    for node in ir.iter_nodes(loads, input_bounds):
        varying = [x for x in node.operands if "key" in x.depends_on]
        if varying and node.depends_on != KV_IDX.depends_on and all(x in uniform for x in varying):
            operands = tuple(uniform[x][0] if x in varying else x for x in node.operands)
            condition = reduce(Expression.__and__, dict.fromkeys(uniform[x][1] for x in varying))
            uniform[node] = Expression(node.operation, operands, node.argument, node.bits), condition
    return uniform


def _guard_bounds(condition: Expression, bounds: Bounds, node: Expression) -> Bounds:
    """Return `bounds` where `condition` is true, and elsewhere the whole range of the type of `node`."""
    return Bounds(*map(partial(where, condition), bounds, _get_type_range(node)))


def _compute_hull(*values: Expression) -> Bounds:
    operations = ("and", "or") if values[0].type == BOOL else ("minimum", "maximum")
    return Bounds(*(reduce(partial(apply_op, operation), values) for operation in operations))


def _bound_operation(node: Expression, a: Bounds, *others: Bounds) -> Bounds | None:
    """Return bounds on `node` from those on its operands, or None. The only bounded floats are converted integers."""
    b, operation = others[0] if others else a, node.operation
    match operation:
        case "less" | "less_equal":
            return Bounds(apply_op(operation, a.high, b.low), apply_op(operation, a.low, b.high))
        case "equal":
            return Bounds((a.high <= b.low) & (b.high <= a.low), (a.low <= b.high) & (b.low <= a.high))
        case "convert" if BOOL < node.bits < node.operands[0].bits:
            # Later arithmetic relies on `node.bits` to rule out overflow, so the bounds must fit that width too.
            limit = 1 << node.bits - 1
            ends = apply_op("maximum", a.low, -limit), apply_op("minimum", a.high, limit - 1)
            return Bounds(*(ir.narrow_integer(end, node.bits) for end in ends))
        case "convert" if not node.operands[0].is_float:
            return Bounds(*(ir.to_type(end, node.type if node.is_float else max(end.bits, 2)) for end in a))
        case _ if node.is_float:
            return None
        case "wrap_int32":
            fits_int32 = (a.low >= -(1 << INT - 1)) & (a.high < 1 << INT - 1)
            return _guard_bounds(fits_int32, Bounds(*(ir.wrap_integer(end, INT) for end in a)), node)
        case "require":
            return a
        case "where":
            if_true, if_false = others
            unless_all_true = map(partial(where, a.high), _compute_hull(*if_true, *if_false), if_false)
            return Bounds(*map(partial(where, a.low), if_true, unless_all_true))
        case "and" | "or" if node.type == BOOL:
            return Bounds(*map(partial(apply_op, operation), a, b))
        case "xor" if node.type == BOOL:
            return Bounds((a.low & ~b.high) | (b.low & ~a.high), (a.high & ~b.low) | (b.high & ~a.low))
    bounds = _bound_integer_operation(operation, a, b)
    if bounds is None or node.bits < LONG or operation not in ("add", "subtract", "multiply", "abs", "floor_divide"):
        return bounds
    limit = 1 << (31 if operation == "multiply" else 62)  # larger operands may overflow int64
    cannot_overflow = reduce(Expression.__and__, ((x.low > -limit) & (x.high < limit) for x in (a, b)))
    return _guard_bounds(cannot_overflow, bounds, node)


def _bound_integer_operation(operation: str, a: Bounds, b: Bounds) -> Bounds | None:
    match operation:
        case "add" | "minimum" | "maximum":
            return Bounds(*map(partial(apply_op, operation), a, b))
        case "subtract":
            return Bounds(a.low - b.high, a.high - b.low)
        case "multiply":
            return _compute_hull(*dict.fromkeys(x * y for x in a for y in b))
        case "abs":
            low = apply_op("maximum", apply_op("maximum", a.low, -a.high), 0)
            return Bounds(low, apply_op("maximum", a.high, -a.low))
        case "floor_divide" | "shift_right" if b.low == b.high:
            return _compute_hull(*(apply_op(operation, end, b.low) for end in a))
        case "remainder" if b.low == b.high:
            same_quotient = ir.is_equal(*(apply_op("floor_divide", end, b.low) for end in a))
            remainders = (apply_op(operation, end, b.low) for end in a)
            return Bounds(*map(partial(where, same_quotient), remainders, _compute_hull(make_constant(0), b.low)))
    return None
