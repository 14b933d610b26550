"""Loads and stores for each format of `spec.formats`. A new format is a `Codec` and a line in `CODECS`."""

import torch

from cann_bench.backends.cpu.formats.boolean import Boolean
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.formats.float8 import Float8E4m3
from cann_bench.backends.cpu.formats.floats import BFLOAT16, FLOAT16, FLOAT32
from cann_bench.backends.cpu.formats.integers import Int4, Int8

CODECS: dict[torch.dtype, Codec] = {
    torch.float16: FLOAT16,
    torch.bfloat16: BFLOAT16,
    torch.float32: FLOAT32,
    torch.float8_e4m3fn: Float8E4m3(),
    torch.int8: Int8(),
    torch.uint8: Int4(),
    torch.bool: Boolean(),
}
