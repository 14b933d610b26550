"""Compiles kernels from explicit signatures.

Triton's own `kernel[grid](...)` inspects every argument at every call, which takes longer than a small attention,
and compiles again whenever a length becomes 1 or a multiple of 16.
"""

from collections import namedtuple
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from triton.runtime.errors import OutOfResources

from cann_bench.backends.triton import internals
from cann_bench.backends.triton.formats.encoding import Encoding
from cann_bench.backends.triton.score_mod_ir import ScoreModIR
from cann_bench.backends.triton.sizes import Int64
from cann_bench.backends.triton.targets import Target
from cann_bench.backends.triton.views import TensorView, Views
from cann_bench.spec.scores.expressions import FLOAT, INT, LONG
from cann_bench.spec.window import Window

VECTOR_BYTES = 16  # of the widest load
VIEW_INDICES = {name: index for index, name in enumerate(Views._fields)}

_SIZE_TYPES: dict[Any, Any] = {int: "i32", Int64: "i64", float: "fp32", Window: Window._make(["i64", "i64"])}
_SCALAR_TYPES = {FLOAT: "fp32", INT: "i32", LONG: "i64"}


class TensorSpecialization(NamedTuple):
    """What compiled code may assume of a tensor."""

    encoding: Encoding
    is_aligned: bool  # each row starts on a multiple of VECTOR_BYTES
    const_strides: tuple[int | None, ...]  # for each field of `Strides`, its value if that is compiled in

    @property
    def vector_size(self) -> int:
        return VECTOR_BYTES // self.encoding.storage_dtype.itemsize


class Kernel(NamedTuple):
    """Everything that determines the compiled code."""

    function: Any
    specializations: tuple[tuple[str, TensorSpecialization], ...]
    sizes_type: type
    config: Any  # a `KernelConfig`
    num_warps: int
    num_stages: int | None
    target: Target

    @property
    def strided_tensors(self) -> list[tuple[str, TensorSpecialization]]:
        """The tensors that have a `TensorView`."""
        return [(name, specialization) for name, specialization in self.specializations if name in VIEW_INDICES]

    @property
    def score_mod_ir(self) -> ScoreModIR:
        return getattr(self.config, "score_mod_ir", ScoreModIR())


@cache
def _get_tuple_type(record_type: type) -> Any:
    return namedtuple(record_type.__name__, [field.name for field in fields(record_type)])


def to_named_tuple(record: Any) -> Any:
    """Return the dataclass `record` as a named tuple, which is the only record that a kernel can take."""
    return _get_tuple_type(record.__class__)(**vars(record))


def _make_divisibility(factor: int) -> list[list[Any]]:
    return [["tt.divisibility", factor]]


def make_source(kernel: Kernel) -> Any:
    """Return the typed source of `kernel`. Constants and attributes are keyed by their path in its three arguments."""
    config, specializations = to_named_tuple(kernel.config), dict(kernel.specializations)
    constants: dict[tuple[int, ...], Any] = {(2, index): value for index, value in enumerate(config)}
    attributes: dict[tuple[int, ...], Any] = {}

    view_types: dict[str, Any] = dict.fromkeys(VIEW_INDICES, "constexpr")
    stride_type = "i64" if config.use_int64_offsets else "i32"
    for name, specialization in kernel.strided_tensors:
        index, const_fields = VIEW_INDICES[name], (*specialization.const_strides, specialization.encoding)
        field_types = (stride_type if value is None else "constexpr" for value in const_fields)
        view_types[name] = TensorView(specialization.encoding.pointer_type, *field_types)
        if specialization.is_aligned:
            attributes[0, index, 0] = _make_divisibility(VECTOR_BYTES)
        for field, value in enumerate(const_fields, 1):
            if value is not None:
                constants[0, index, field] = value
            elif specialization.is_aligned:
                attributes[0, index, field] = _make_divisibility(specialization.vector_size)
    if captured := kernel.score_mod_ir.captured:
        view_types["captured"] = tuple(specializations[name].encoding.pointer_type for name in captured)
    constants |= {(0, VIEW_INDICES[name]): None for name, view_type in view_types.items() if view_type == "constexpr"}

    size_types = []
    scalar_types = tuple(_SCALAR_TYPES[bits] for _, bits in kernel.score_mod_ir.aux_scalars)
    for index, size in enumerate(fields(kernel.sizes_type)):
        size_types.append((scalar_types or "constexpr") if size.name == "aux_scalars" else _SIZE_TYPES[size.type])
        if size_types[-1] == "constexpr":
            constants[1, index] = None
        if size.name == "mask_seqlen" and "mask" in specializations and specializations["mask"].is_aligned:
            attributes[1, index] = _make_divisibility(specializations["mask"].vector_size)

    signature = {
        "views": Views(**view_types),
        "sizes": _get_tuple_type(kernel.sizes_type)._make(size_types),
        "config": config._make(["constexpr"] * len(config)),
    }
    return internals.make_source(kernel.function, signature, constants, attributes)


@cache
def compile_kernel(kernel: Kernel) -> Any:
    # Kernels spell out each FMA. One that the compiler chose could round a score differently in two places.
    options: dict[str, Any] = {"enable_fp_fusion": False}
    if kernel.target.vendor != "npu":
        options |= {"num_warps": kernel.num_warps, "num_stages": kernel.num_stages}
    return triton.compile(make_source(kernel), target=kernel.target.compiler, options=options)


@cache
def load_kernel(kernel: Kernel, device: torch.device) -> Callable[..., None]:
    with torch.get_device_module(device).device(device.index):
        return internals.load_binary(compile_kernel(kernel))


@cache
def find_resource_error(kernel: Kernel, device: torch.device) -> str | None:
    """Return the on-chip limit of `device` that `kernel` exceeds, or None. Only compiling and loading it can tell."""
    try:
        if kernel.target.compiler is not None:
            load_kernel(kernel, device)
    except OutOfResources as error:
        return f"{error.name}: {error.required} required, limit {error.limit}"
    except Exception as error:
        if "overflow, requires" not in str(error):  # Ascend's compiler has no exception type for this
            raise
        return "an on-chip buffer overflows"
    return None
