"""Links a function and its static callees into one object file, and loads it into the process."""

import ctypes
import inspect
import os
import signal
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cache
from types import MethodType
from typing import Any

from llvmlite import binding, ir

from cann_bench.backends.cpu.compiler import disk_cache, target
from cann_bench.backends.cpu.compiler.records import get_function_type
from cann_bench.backends.cpu.compiler.staging import FAILURE_FLAG


class Function:
    """Wraps a compilable Python function. A call from Python or from a micro-kernel runs `source` directly."""

    def __init__(self, source: Callable[..., Any], constants: tuple[Hashable, ...] = ()) -> None:
        self.source, self.constants, self.owner = source, constants, None
        self.symbol = f"{source.__module__}.{source.__qualname__}" + (repr(constants) if constants else "")

    def __repr__(self) -> str:
        return self.symbol

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.source(*self.constants, *arguments, **keywords)

    def __set_name__(self, owner: Any, name: str) -> None:
        self.owner = owner

    def __get__(self, instance: Any, owner: Any) -> Any:
        return self if instance is None else MethodType(self, instance)

    @property
    def parameters(self) -> dict[str, Any]:
        """Map each run-time parameter to its annotation. A method's `self` has the type of its class."""
        runtime_parameters = list(inspect.signature(self.source).parameters.values())[len(self.constants) :]
        return {
            p.name: self.owner if p.name == "self" else self._resolve_annotation(p.annotation)
            for p in runtime_parameters
        }

    @property
    @cache  # noqa: B019 (a function lives as long as its code does)
    def signature(self) -> Any:
        result = self._resolve_annotation(inspect.signature(self.source).return_annotation)
        return Callable[list(self.parameters.values()), result]

    def _resolve_annotation(self, annotation: Any) -> Any:
        """Return `annotation`, or the class that it names if it is a forward reference."""
        return self.source.__globals__[annotation] if isinstance(annotation, str) else annotation

    @property
    def address(self) -> int:
        return _addresses.get(self) or _load_function(self)

    def declare_in(self, module: ir.Module) -> ir.Function:
        """Return this function's declaration in `module`, and register it for linking."""
        _declared_functions[self.symbol] = self
        return module.globals.get(self.symbol) or ir.Function(module, get_function_type(self.signature), self.symbol)

    def translate_to_llvm(self) -> list[str]:
        """Return the text of the LLVM modules that together define this function."""
        raise NotImplementedError


_declared_functions: dict[str, Function] = {}
"""The functions that translated code refers to, by symbol."""
failure_flag = ctypes.c_int64()
"""Becomes 1 permanently when compiled code reaches `staging.set_failure_flag`."""

_addresses: dict[Function, int] = {}
_lock = threading.Lock()  # neither LLVM's context nor `staging` is thread-safe
if sys.platform != "win32":
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _load_function(function: Function) -> int:
    """Return the address of `function`, which is compiled unless it is in the disk cache."""
    with _lock:
        if function in _addresses:
            return _addresses[function]
        code = disk_cache.read_entry(function.symbol)
        if code is None:
            code = _get_target_machine().emit_object(link_and_optimize(function))
            disk_cache.write_entry(function.symbol, code)
        with _defer_sigint():
            engine = _get_engine()
            engine.add_object_file(binding.ObjectFileRef.from_data(code))
            engine.finalize_object()
            _addresses[function] = engine.get_function_address(function.symbol)
        return _addresses[function]


def emit_assembly(function: Function) -> str:
    """Return the assembly listing of `function`, for inspection."""
    with _lock:
        return _get_target_machine().emit_assembly(link_and_optimize(function))


def link_and_optimize(entry: Function) -> Any:
    machine, program = _get_target_machine(), binding.parse_assembly("")
    program.triple, program.data_layout = target.TRIPLE, str(machine.target_data)
    pending, linked_symbols = [entry], {entry.symbol}
    while pending:
        with _defer_sigint():
            texts = pending.pop().translate_to_llvm()
        for text in texts:
            module = binding.parse_assembly(text)
            module.triple, module.data_layout = program.triple, program.data_layout
            for symbol in (function.name for function in module.functions if function.is_declaration):
                if symbol in _declared_functions and symbol not in linked_symbols:
                    linked_symbols.add(symbol)
                    pending.append(_declared_functions[symbol])
            program.link_in(module)
    for definition in *program.functions, *program.global_variables:
        if not definition.is_declaration and definition.name != entry.symbol:
            definition.linkage = "internal"
    program.verify()

    # Micro-kernels are vectorized and unrolled explicitly. Doing so to the outer loops only costs compile time.
    tuning = binding.PipelineTuningOptions(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(program, passes)
    return program


@cache
def _get_target_machine() -> Any:
    return _create_target_machine()


def _create_target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(target.TRIPLE).create_target_machine(
        cpu=target.CPU_NAME,
        features=target.FLAGS,
        opt=3,
        reloc="static" if target.TRIPLE.startswith("x86") else "default",
        codemodel="jitdefault",
        jit=True,
    )


@cache
def _get_engine() -> Any:
    binding.add_symbol(FAILURE_FLAG, ctypes.addressof(failure_flag))
    # the engine owns its target machine
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _create_target_machine())


@contextmanager
def _defer_sigint() -> Iterator[None]:
    """Defer Ctrl-C to the end of the block: Numba imports lazily, and cannot recover from an interrupted import."""
    handler, received = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
