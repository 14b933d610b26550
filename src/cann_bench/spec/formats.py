"""The storage formats of elements. Each back end has a module that decodes and encodes each format."""

from typing import NamedTuple

import torch


class Format(NamedTuple):
    name: str
    dtype: torch.dtype
    is_quantized: bool = False
    """Whether an element is multiplied by a scale when it is read. Only a KV cache can be quantized."""
    min_value: float = 0.0
    max_value: float = 0.0
    """A stored scale is the smallest that brings its group of elements into `[min_value, max_value]`."""
    needs_stored_scales: bool = False
    """Whether per-token scales are required. If not, one scale per KV head is enough."""
    pack_factor: int = 1
    """The number of logical elements in each tensor element, lowest bits first."""

    @property
    def bits(self) -> int:
        return 8 * self.dtype.itemsize // self.pack_factor

    @property
    def overflow_threshold(self) -> float:
        """Return the largest magnitude that an element of this float format may have once it is dequantized.

        In 16 bits that is a quarter of an ULP above the largest finite value. It still rounds to that value, and it
        admits a float32 scale of `max / max_value` that was rounded up.
        """
        limits = torch.finfo(self.dtype)
        return limits.max * (1 + limits.eps / 8) if self.bits < 32 else limits.max


FLOAT16 = Format("float16", torch.float16)
BFLOAT16 = Format("bfloat16", torch.bfloat16)
FLOAT32 = Format("float32", torch.float32)
FLOAT8 = Format("float8_e4m3", torch.float8_e4m3fn, is_quantized=True, min_value=-448, max_value=448)
INT8 = Format("int8", torch.int8, is_quantized=True, min_value=-127, max_value=127, needs_stored_scales=True)
# An element is its unsigned nibble minus 8.
INT4 = Format(
    "int4", torch.uint8, is_quantized=True, min_value=-8, max_value=7, needs_stored_scales=True, pack_factor=2
)

FORMATS = {format.dtype: format for format in (FLOAT16, BFLOAT16, FLOAT32, FLOAT8, INT8, INT4)}

FLOAT_DTYPES = tuple(dtype for dtype, format in FORMATS.items() if not format.is_quantized)


def get_quantized_dtypes() -> list[torch.dtype]:
    return [dtype for dtype, format in FORMATS.items() if format.is_quantized]


def get_unpacked_width(tensor: torch.Tensor) -> int:
    """Return the number of logical elements in the last axis of `tensor`."""
    return tensor.shape[-1] * (FORMATS[tensor.dtype].pack_factor if tensor.dtype in FORMATS else 1)
