"""How a kernel loads, decodes and encodes the elements of one format."""

from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

_TRITON_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


@dataclass(frozen=True, eq=False)
class Encoding:
    """A compile-time part of each `TensorView`. Its functions are `triton.jit` functions of a tile."""

    storage_dtype: torch.dtype
    """The type that is loaded and stored. It has the width of the tensor's dtype, and must exist on the target."""
    decode: Any
    """`decode(stored, dtype)` gives the values in a float dtype, before any scale.

    Masked loads give zero bits, which must decode to zero, or with stored scales any finite value.
    """
    encode: Any
    """`encode(values, storage_dtype)` rounds values that have been divided by any scale.

    With stored scales, they are within the format's range.
    """
    # Filled in from `spec.formats`
    is_scaled: bool = False
    packing: int = 1
    lowest: float = 0.0
    highest: float = 0.0
    overflow_threshold: float = 0.0

    @property
    def pointer_type(self) -> str:
        return "*" + _TRITON_NAMES[self.storage_dtype]

    @property
    def type(self) -> Any:
        """The Triton type, which Triton reads from each field of a view when a kernel compares the view with None."""
        return tl.constexpr(self).type

    @property
    def cache_key(self) -> str:
        """The key in Triton's disk cache, which changes with the source of `decode` and `encode`."""
        fields = self.is_scaled, self.packing, self.lowest, self.highest, self.overflow_threshold
        return f"{self}-{fields}-{self.decode.cache_key}-{self.encode.cache_key}"

    def __repr__(self) -> str:
        """Return a short name that is unique to the format. Triton puts it in the names of specialized functions."""
        module = self.decode.fn.__module__.rpartition(".")[2]
        return f"{module}_{self.decode.__name__}_{self.encode.__name__}_{_TRITON_NAMES[self.storage_dtype]}"
