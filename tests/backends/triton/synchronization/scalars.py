"""Evaluates the scalar integer operations of TTGIR. An integer is held signed, except that `i1` is 0 or 1."""

import functools
import operator
import re
from collections.abc import Callable

from backends.triton.synchronization.parser import Operation


def _divide_toward_zero(dividend: int, divisor: int) -> int:
    return abs(dividend) // abs(divisor) * (1 if (dividend < 0) == (divisor < 0) else -1)


_SIGNED_FUNCTIONS = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.divsi": _divide_toward_zero,
    "arith.remsi": lambda dividend, divisor: dividend - divisor * _divide_toward_zero(dividend, divisor),
    "arith.andi": operator.and_,
    "arith.ori": operator.or_,
    "arith.xori": operator.xor,
    "arith.shli": operator.lshift,
    "arith.shrsi": operator.rshift,
    "arith.minsi": min,
    "arith.maxsi": max,
    "arith.extsi": int,
    "arith.trunci": int,
    "math.absi": abs,
    **{f"arith.cmpi {name}": getattr(operator, name[-2:]) for name in ("eq", "ne", "slt", "sle", "sgt", "sge")},
}
_UNSIGNED_FUNCTIONS = {
    "arith.divui": operator.floordiv,
    "arith.remui": operator.mod,
    "arith.shrui": operator.rshift,
    "arith.minui": min,
    "arith.maxui": max,
    "arith.extui": int,
    **{f"arith.cmpi {name}": getattr(operator, name[-2:]) for name in ("ult", "ule", "ugt", "uge")},
}


def _wrap_signed(value: int, width: int) -> int:
    return (value + (1 << width - 1)) % (1 << width) - (1 << width - 1)


@functools.cache
def make_evaluator(operation: Operation) -> Callable[..., int] | None:
    """Return the function from the operands of `operation` to its result, or None unless all are scalar integers."""
    if operation.name == "arith.constant":
        literal = re.fullmatch(r" (?:(true)|false|(-?\d+) : i\d+)", operation.text)
        return literal and (lambda: int(literal[2] or bool(literal[1])))
    is_comparison = operation.name == "arith.cmpi"
    name = f"{operation.name}{operation.text.partition(',')[0]}" if is_comparison else operation.name
    function = _SIGNED_FUNCTIONS.get(name) or _UNSIGNED_FUNCTIONS.get(name)
    types = re.search(r" : i(\d+)(?: to i(\d+))?$", operation.text)
    if not function or not types:
        return None
    width, result_width = int(types[1]), 1 if is_comparison else int(types[2] or types[1])

    def evaluate(*operands: int) -> int:
        is_signed = name in _SIGNED_FUNCTIONS
        result = function(*(_wrap_signed(x, width) if is_signed else x % (1 << width) for x in operands))
        return result & 1 if result_width == 1 else _wrap_signed(result, result_width)

    return evaluate
