"""The only uses of llvmlite's undocumented names."""

from typing import Any

from llvmlite import ir


def mangle_type(llvm_type: ir.Type) -> str:
    """Return the suffix that `llvm_type` adds to the name of an overloaded intrinsic."""
    if isinstance(llvm_type, ir.VectorType):
        return f"v{llvm_type.count}{llvm_type.element.intrinsic_name}"
    return "p0" if isinstance(llvm_type, ir.PointerType) else llvm_type.intrinsic_name


def make_loop_id(module: ir.Module, hint: list[Any]) -> ir.MDValue:
    """Return `llvm.loop` metadata with `hint`. It must refer to itself, which `add_metadata` cannot express."""
    loop_id = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop_id.operands = loop_id, module.add_metadata(hint)
    return loop_id
