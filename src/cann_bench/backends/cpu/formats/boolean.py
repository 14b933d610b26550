"""Decodes a bool mask as an additive bias: 0 for True and -inf for False."""

import math

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.staging import Value
from cann_bench.backends.cpu.formats.codec import Codec


class Boolean(Codec):
    bits = 8

    def decode(self, stored: Value) -> Value:
        return st.where(stored != 0, 0.0, -math.inf)
