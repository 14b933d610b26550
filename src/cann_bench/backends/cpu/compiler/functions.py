"""Decorators that mark a function for compilation, which happens when its address is first needed.

A *routine* is ordinary Python, which Numba translates. A *micro-kernel* emits LLVM IR through `staging`. Both are typed
by their annotations (see `records`), and a routine can call either.
"""

import ctypes
from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar, cast, get_args

from llvmlite import binding, ir

from cann_bench.backends.cpu.compiler import staging
from cann_bench.backends.cpu.compiler.linker import Function
from cann_bench.backends.cpu.compiler.records import unwrap_value, wrap_value

Source = TypeVar("Source", bound=Callable[..., Any])


class _Routine(Function):
    @cache  # noqa: B019 (routines are module-level, unlike the micro-kernels of a user's functions)
    def translate_to_llvm(self) -> list[str]:
        from cann_bench.backends.cpu.compiler import numba_frontend  # a cached program needs no Numba

        return numba_frontend.translate_routine(self)


class _Microkernel(Function):
    def translate_to_llvm(self) -> list[str]:
        module, (parameters, result) = ir.Module(), get_args(self.signature)
        definition = self.declare_in(module)
        builder = ir.IRBuilder(definition.append_basic_block())
        with staging.use_builder(builder):
            value = self(*map(wrap_value, parameters, definition.args))
            builder.ret_void() if result is None else builder.ret(unwrap_value(result, value))
        return [str(module)]


class _External(Function):
    def __init__(self, library: str | None, name: str | None, source: Callable[..., Any]) -> None:
        super().__init__(source)
        self.symbol = name or source.__name__
        binding.add_symbol(self.symbol, ctypes.cast(getattr(ctypes.CDLL(library), self.symbol), ctypes.c_void_p).value)

    def translate_to_llvm(self) -> list[str]:
        return []


def routine(source: Source) -> Source:
    return cast(Source, _Routine(source))


def microkernel(source: Source) -> Source:
    """Mark `source` as a micro-kernel. If it is only arithmetic, Python can also call it on plain numbers."""
    return cast(Source, _Microkernel(source))


def specialized(source: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function from the compile-time constants of `source`, before its `/`, to a micro-kernel.

    The constants need distinct `repr`s, which identify the micro-kernel in the disk cache.
    """
    return cache(lambda *constants: _Microkernel(source, constants))


def external(library: str | None, name: str | None = None) -> Callable[[Source], Source]:
    """Declare the C function `name` (default: the decorated name) of `library` (None on Unix: the process)."""
    return cast(Any, partial(_External, library, name))


@cache
def get_entry_point(function: Any) -> Callable[..., int]:
    """Return a Python callable for `function`, which takes integers and record addresses. It releases the GIL."""
    return ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(function.parameters))(function.address)
