"""How kernels read and write each format of `spec.formats`. A new one is an `Encoding` and a line of `ENCODINGS`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import torch

from cann_bench.backends.triton.formats.encoding import Encoding
from cann_bench.backends.triton.formats.float8 import make_float8_encoding
from cann_bench.backends.triton.formats.integers import make_int4_encoding, make_int8_encoding
from cann_bench.backends.triton.formats.plain import make_plain_encoding
from cann_bench.backends.triton.targets import Target
from cann_bench.spec.formats import FORMATS

# Each is a function of the target, since some targets have an instruction for a format that others must emulate.
ENCODINGS: dict[torch.dtype, Callable[[Target], Encoding]] = {
    torch.float16: partial(make_plain_encoding, torch.float16),
    torch.bfloat16: partial(make_plain_encoding, torch.bfloat16),
    torch.float32: partial(make_plain_encoding, torch.float32),
    torch.float8_e4m3fn: make_float8_encoding,
    torch.int8: make_int8_encoding,
    torch.uint8: make_int4_encoding,
    # Masks, indices and captured tensors
    torch.float64: partial(make_plain_encoding, torch.float64),
    torch.bool: partial(make_plain_encoding, torch.uint8),
    torch.int32: partial(make_plain_encoding, torch.int32),
    torch.int64: partial(make_plain_encoding, torch.int64),
}


@cache
def get_encoding(dtype: torch.dtype, target: Target) -> Encoding:
    encoding, format = ENCODINGS[dtype](target), FORMATS.get(dtype)
    if format is None:
        return encoding
    if not format.is_quantized:
        return replace(encoding, overflow_threshold=format.overflow_threshold)
    lowest, highest = float(format.min_value), float(format.max_value)
    return replace(encoding, is_scaled=True, packing=format.pack_factor, lowest=lowest, highest=highest)
