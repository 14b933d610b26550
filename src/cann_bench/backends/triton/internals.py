"""Every private name of Triton's compiler and runtime that the package uses. See also `interpreter`."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

from triton.compiler import ASTSource


class KernelRecord:
    """The base of the dataclasses in kernels' annotations. Triton evaluates those, and rejects unmarked classes."""

    __triton_builtin__ = True


def make_source(function: Any, signature: dict[str, Any], constants: dict, attributes: dict) -> ASTSource:
    """Return the source that `triton.compile` takes for `function`, in Triton or in Gluon."""
    if not function.is_gluon():
        return ASTSource(function, signature, constants, attributes)
    from triton.experimental.gluon._runtime import GluonASTSource  # Ascend's Triton never needs it

    return GluonASTSource(function, signature, constants, attributes)


def load_binary(binary: Any) -> Callable[..., None]:
    """Load `binary` on the current device, and return `launch(grid_size, stream, *arguments)`.

    Triton raises OutOfResources if the device has too little shared memory or tensor memory, or too few registers.
    """
    binary = copy.copy(binary)  # the handles belong to one device
    binary._init_handles()
    return partial(_launch_binary, binary)


def _launch_binary(binary: Any, grid_size: int, stream: int, *arguments: Any) -> None:
    binary.run(grid_size, 1, 1, stream, binary.function, binary.packed_metadata, None, None, None, *arguments)
