"""Translates routines to LLVM IR with Numba. This is the only module that imports Numba or uses its private names.

Only Numba's front end runs. Its back end would optimize each function again inside every caller, and the application's
Numba settings would affect the generated code.
"""

import inspect
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, get_args, get_origin

from llvmlite import binding, ir
from numba import config, types
from numba.core import codegen, compiler, typeconv
from numba.core.compiler_lock import global_compiler_lock
from numba.core.imputils import lower_constant, lower_getattr_generic, lower_setattr_generic
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin, lower_cast, models, register_model, typeof_impl

from cann_bench.backends.cpu.compiler import records, staging
from cann_bench.backends.cpu.compiler.linker import Function
from cann_bench.backends.cpu.compiler.records import Record, View, get_llvm_type, is_function, is_subclass
from cann_bench.backends.cpu.compiler.staging import Pointer

_SCALARS = {None: types.void, int: types.int64, float: types.float64, bool: types.boolean}
_ANY_FUNCTION = Callable[..., None]


class _Structure(types.Type):
    """Represents a record or a view in Numba's type system."""

    def __init__(self, annotation: Any) -> None:
        self.annotation, self.llvm = annotation, get_llvm_type(annotation)
        super().__init__(annotation.__name__)

    def can_convert_to(self, context: Any, other: Any) -> Any:
        inherits = isinstance(other, _Structure) and is_subclass(self.annotation, Record)
        return typeconv.Conversion.safe if inherits and is_subclass(self.annotation, other.annotation) else None


class _Callee(types.Callable):
    """Represents a callee in Numba. Its value is an address, a method's receiver, or null for a view class."""

    class Kind(NamedTuple):
        signature: Any
        method: Function | None = None
        is_constructor: bool = False

    def __init__(self, kind: Kind) -> None:
        self.kind, self.llvm = kind, get_llvm_type(kind.method.owner if kind.method else kind.signature)
        super().__init__(repr(kind))

    def can_convert_to(self, context: Any, other: Any) -> Any:
        return typeconv.Conversion.safe if other == get_numba_type(_ANY_FUNCTION) else None

    def get_call_type(self, context: Any, arguments: Any, keywords: Any) -> Any:
        parameters, result = get_args(self.kind.signature)
        expected = [get_numba_type(parameter) for parameter in parameters[self.kind.method is not None :]]
        conversions = set(map(context.can_convert, arguments, expected))
        if keywords or len(arguments) != len(expected) or conversions & {None, typeconv.Conversion.unsafe}:
            return None
        return templates.signature(get_numba_type(result), *expected, recvr=self)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: Any) -> Any:
        return _Callee


def get_numba_type(annotation: Any) -> Any:
    if get_origin(annotation) is Pointer:
        return types.CPointer({float: types.float32, int: types.int64}[get_args(annotation)[0]])
    if is_function(annotation):
        return _Callee(_Callee.Kind(annotation))
    return _SCALARS[annotation] if annotation in _SCALARS else _Structure(Record if annotation is Any else annotation)


@register_model(_Structure)
@register_model(_Callee)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, numba_type.llvm)


@lower_cast(_Structure, _Structure)
@lower_cast(_Callee, _Callee)
def _lower_upcast(context: Any, builder: ir.IRBuilder, source: Any, target: Any, value: ir.Value) -> ir.Value:
    return value


@typeof_impl.register(Function)
def _infer_function_type(function: Function, context: Any) -> Any:
    return get_numba_type(function.signature)


@typeof_impl.register(records.StructureType)
def _infer_view_class_type(view_type: Any, context: Any) -> Any:
    signature = Callable[list(view_type.fields.values()), view_type]  # type: ignore[valid-type]
    return _Callee(_Callee.Kind(signature, is_constructor=True)) if is_subclass(view_type, View) else None


@lower_constant(_Callee)
def _lower_function_address(context: Any, builder: ir.IRBuilder, callee: _Callee, value: Any) -> ir.Value:
    if callee.kind.is_constructor:
        return callee.llvm(None)
    return builder.bitcast(value.declare_in(builder.module), callee.llvm)


@lower_builtin(_Callee, _Callee, types.VarArg(types.Any))
def _lower_call(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    kind, (value, *others) = signature.args[0].kind, arguments
    with staging.use_builder(builder):
        if kind.is_constructor:
            return records.make_view(signature.return_type.annotation, others)
        if kind.method:
            result = builder.call(kind.method.declare_in(builder.module), arguments)
        else:
            result = records.call_indirect(kind.signature, value, others)
    return context.get_dummy_value() if signature.return_type == types.void else result


@templates.infer_getattr
class _Attributes(templates.AttributeTemplate):
    key = _Structure

    def generic_resolve(self, structure: _Structure, name: str) -> Any:
        if name in structure.annotation.fields:
            return get_numba_type(structure.annotation.fields[name])
        method = inspect.getattr_static(structure.annotation, name, None)
        return _Callee(_Callee.Kind(method.signature, method)) if isinstance(method, Function) else None


@lower_getattr_generic(_Structure)
def _lower_getattr(context: Any, builder: ir.IRBuilder, structure: _Structure, value: ir.Value, name: str) -> ir.Value:
    with staging.use_builder(builder):
        return records.load_field(structure.annotation, value, name) if name in structure.annotation.fields else value


@lower_setattr_generic(_Structure)
def _lower_setattr(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any, name: str) -> None:
    record_type, (record, value) = signature.args[0].annotation, arguments
    if not is_subclass(record_type, Record):
        raise TypeError(f"a view is a value, so {record_type.__name__}.{name} cannot be set")
    value = context.cast(builder, value, signature.args[1], get_numba_type(record_type.fields[name]))
    with staging.use_builder(builder):
        records.store_field(record_type, record, name, value)


@templates.infer_global(operator.add)
class _PointerAdd(templates.AbstractTemplate):
    def generic(self, arguments: Any, keywords: Any) -> Any:
        pointer, count = arguments
        is_pointer_add = isinstance(pointer, types.CPointer) and isinstance(count, types.Integer)
        return templates.signature(pointer, pointer, types.int64) if is_pointer_add else None


@lower_builtin(operator.add, types.CPointer, types.int64)
def _lower_pointer_add(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
    return builder.gep(arguments[0], arguments[1:])


class _Collector(codegen.JITCodeLibrary):
    """Collects the function's module and the built-in functions that it uses, instead of optimizing them."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.modules: list[ir.Module] = []
        self.builtin_libraries: dict[Any, None] = {}

    def add_ir_module(self, module: ir.Module) -> None:
        self.modules.append(module)

    def add_linking_library(self, library: Any) -> None:
        self.builtin_libraries[library] = None


@global_compiler_lock
def translate_routine(routine: Function) -> list[str]:
    typing, context, flags = cpu_target.typing_context, cpu_target.target_context, compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = flags.no_rewrites = True
    flags.error_model = "numpy"  # no exceptions and no allocation, since the GIL is not held
    parameters, result = get_args(routine.signature)
    arguments, library = [get_numba_type(x) for x in parameters], _Collector(context.codegen(), routine.symbol)
    user_settings = config.DISABLE_JIT, config.JIT_COVERAGE
    config.DISABLE_JIT = config.JIT_COVERAGE = False  # Numba's own `min` and `max` need its JIT
    try:
        compiled = compiler.compile_extra(
            typing, context, routine.source, arguments, get_numba_type(result), flags, locals={}, library=library
        )
    finally:
        config.DISABLE_JIT, config.JIT_COVERAGE = user_settings
    _add_c_wrapper(routine, library.modules[-1], compiled)
    return [*map(str, library.modules), *map(_weaken_linkage, library.builtin_libraries)]


def _add_c_wrapper(routine: Function, module: ir.Module, compiled: Any) -> None:
    """Define `routine` with the C calling convention. Numba's returns a status, and the result through a pointer."""
    entry, signature = routine.declare_in(module), compiled.signature
    builder, body = ir.IRBuilder(entry.append_basic_block()), module.globals[compiled.fndesc.llvm_func_name]
    convention = compiled.target_context.call_conv
    status, result = convention.call_function(builder, body, signature.return_type, signature.args, entry.args)
    with staging.use_builder(builder), builder.if_then(status.is_error):
        staging.set_failure_flag()
    builder.ret_void() if signature.return_type == types.void else builder.ret(result)


def _weaken_linkage(library: Any) -> str:
    """Return the IR of `library` with weak linkage, since several routines may link the same built-in function."""
    module = binding.parse_assembly(library.get_llvm_str())
    for function in module.functions:
        if not function.is_declaration and function.linkage == binding.Linkage.external:
            function.linkage = "weak_odr"
    return str(module)
