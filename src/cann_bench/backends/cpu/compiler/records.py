"""Structures that Python, routines and micro-kernels all read by field name, and what annotations mean to LLVM.

| Annotation | In compiled code |
|---|---|
| `int`, `bool` | 64 bits; one bit |
| `float` | float64 in a routine, float32 in a micro-kernel |
| `Floats`, `Ints` | The address of float32 or int64 elements |
| `Callable[[...], ...]` | The address of a compiled function |
| A `Record` | Its address. A field cannot name the class that holds it, and says `Any` instead |
| A `View` | Its fields, copied |
"""

import ctypes
import inspect
from collections.abc import Callable
from functools import partial
from itertools import zip_longest
from typing import Any, ClassVar, dataclass_transform, get_args, get_origin

from llvmlite import ir

from cann_bench.backends.cpu.compiler import staging
from cann_bench.backends.cpu.compiler.staging import F32, F64, I1, I8, I64, VOID, Number, Pointer, Value

_SCALARS = {int: (ctypes.c_int64, I64), float: (ctypes.c_double, F64), bool: (ctypes.c_bool, I1)}
_ADDRESS = I8.as_pointer()


_CStructure: Any = ctypes.Structure  # its metaclass has no public name


class StructureType(type(_CStructure)):  # type: ignore[misc]
    """Declares a ctypes field for each annotation of a class."""

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> Any:
        return super().__new__(cls, name, bases, namespace | {"__slots__": ()})  # a misspelt field is then an error

    def __init__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> None:
        super().__init__(name, bases, namespace)
        annotations = inspect.get_annotations(cls)
        declared = {field: x for field, x in annotations.items() if get_origin(x) is not ClassVar}
        storage_names = {field: f"_{field}" if is_function(x) else field for field, x in declared.items()}
        cls._fields_ = [(storage_names[field], _get_c_type(x)) for field, x in declared.items()]
        cls.fields = getattr(cls, "fields", {}) | declared
        cls.offsets = getattr(cls, "offsets", {}) | {
            field: getattr(cls, storage_names[field]).offset for field in declared
        }
        for field in filter(lambda field: is_function(declared[field]), declared):
            setattr(cls, field, property(fset=partial(_set_function, field)))


class _Structure(_CStructure, metaclass=StructureType):
    fields: ClassVar[dict[str, Any]]
    offsets: ClassVar[dict[str, int]]  # in bytes


class Record(_Structure):
    """Compiled code passes a record by reference. Subclasses annotate their fields, which start as zeros."""


@dataclass_transform()
class View(_Structure):
    """A view is a small struct of addresses and strides, which compiled code constructs and passes by value."""

    def __new__(cls, *fields: Any, **keywords: Any) -> Any:
        if any(isinstance(field, (Value, Pointer)) for field in (*fields, *keywords.values())):
            return StagedView(cls, dict(zip(cls.fields, fields, strict=False)) | keywords)
        return super().__new__(cls)


def _set_function(field: str, record: _Structure, function: Any) -> None:
    """Store the address of `function` in `field` of `record`. This compiles or loads the function."""
    (actual, result), (expected, expected_result) = get_args(function.signature), get_args(record.fields[field])
    matches = [x == y or (y is Any and is_subclass(x, Record)) for x, y in zip_longest(actual, expected)]
    if result != expected_result or not all(matches):
        raise TypeError(f"{field} must be a {record.fields[field]}, but {function} is a {function.signature}")
    setattr(record, f"_{field}", function.address)


def is_function(annotation: Any) -> bool:
    return get_origin(annotation) is Callable


def is_subclass(annotation: Any, base: type) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, base)


def _get_c_type(annotation: Any) -> Any:
    if is_subclass(annotation, _Structure):
        return annotation
    return _SCALARS[annotation][0] if annotation in _SCALARS else ctypes.c_int64


def get_llvm_type(annotation: Any) -> ir.Type:
    if annotation is None:
        return VOID
    if get_origin(annotation) is Pointer:
        return {float: F32, int: I64}[get_args(annotation)[0]].as_pointer()
    if is_subclass(annotation, View):
        return ir.LiteralStructType([get_llvm_type(field_type) for field_type in annotation.fields.values()])
    is_address = is_function(annotation) or is_subclass(annotation, Record) or annotation is Any
    return _ADDRESS if is_address else _SCALARS[annotation][1]


def get_function_type(signature: Any) -> ir.FunctionType:
    parameters, result = get_args(signature)
    return ir.FunctionType(get_llvm_type(result), [get_llvm_type(parameter) for parameter in parameters])


def call_indirect(signature: Any, address: ir.Value, arguments: list[ir.Value]) -> ir.Value:
    builder = staging.get_builder()
    return builder.call(builder.bitcast(address, get_function_type(signature).as_pointer()), arguments)


def load_field(struct_type: Any, structure: ir.Value, field: str) -> ir.Value:
    builder, annotation = staging.get_builder(), struct_type.fields[field]
    if is_subclass(struct_type, View):
        return builder.extract_value(structure, list(struct_type.fields).index(field))
    pointer = builder.gep(structure, [I64(struct_type.offsets[field])])
    if is_subclass(annotation, Record):
        return pointer
    return builder.load(builder.bitcast(pointer, get_llvm_type(annotation).as_pointer()))


def store_field(struct_type: Any, record: ir.Value, field: str, value: ir.Value) -> None:
    """Emit a store of `value` to `field` of `record`. A nested record is copied."""
    builder, annotation = staging.get_builder(), struct_type.fields[field]
    if is_subclass(annotation, Record):
        words = ir.ArrayType(I64, ctypes.sizeof(annotation) // 8)
        value = builder.load(builder.bitcast(value, words.as_pointer()))
    builder.store(
        value, builder.bitcast(builder.gep(record, [I64(struct_type.offsets[field])]), value.type.as_pointer())
    )


def make_view(struct_type: Any, fields: list[ir.Value]) -> ir.Value:
    view = ir.Constant(get_llvm_type(struct_type), ir.Undefined)
    for index, field in enumerate(fields):
        view = staging.get_builder().insert_value(view, field, index)
    return view


def wrap_value(annotation: Any, node: ir.Value) -> Any:
    """Return the object that represents the LLVM value `node` in a micro-kernel."""
    if is_subclass(annotation, Record):
        return StagedRecord(annotation, node)
    if is_subclass(annotation, View):
        fields = {name: load_field(annotation, node, name) for name in annotation.fields}
        return StagedView(annotation, {name: wrap_value(annotation.fields[name], x) for name, x in fields.items()})
    if is_function(annotation):
        parameters, result = get_args(annotation)
        return lambda *x: wrap_value(result, call_indirect(annotation, node, list(map(unwrap_value, parameters, x))))
    if get_origin(annotation) is Pointer:
        return Pointer(node)
    return None if annotation is None else Value(node).to(F32) if annotation is float else Value(node)


def unwrap_value(annotation: Any, value: Any) -> ir.Value:
    if is_subclass(annotation, View):
        fields = annotation.fields.items()
        return make_view(annotation, [unwrap_value(field_type, getattr(value, name)) for name, field_type in fields])
    if isinstance(value, (int, float)):
        return ir.Constant(get_llvm_type(annotation), value)
    return value.to(F64).node if annotation is float else value.node


class StagedView:
    def __init__(self, struct_type: Any, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _type=struct_type)

    def __getattr__(self, method: str) -> Any:
        return partial(getattr(self._type, method), self)


class StagedRecord:
    """Represents a record in a micro-kernel. Reading a field emits a load, and assigning one emits a store."""

    def __init__(self, struct_type: Any, node: ir.Value) -> None:
        vars(self).update(_type=struct_type, node=node)

    def __getattr__(self, name: str) -> Any:
        if name not in self._type.fields:
            return partial(getattr(self._type, name), self)
        return wrap_value(self._type.fields[name], load_field(self._type, self.node, name))

    def __setattr__(self, name: str, value: Any) -> None:
        store_field(self._type, self.node, name, unwrap_value(self._type.fields[name], value))


def cast_to_record(struct_type: Any, address: Number) -> Any:
    return StagedRecord(struct_type, Pointer.from_address(I8, address).node)


def get_record_address(record: Any) -> Value:
    return Pointer(record.node).address
