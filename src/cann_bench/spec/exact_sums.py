"""Sums the gradient of a captured tensor so that its bits do not depend on the order of its terms.

That gradient is a scatter-add over all (query, key) pairs, so no thread owns an element. Each element has a
superaccumulator: a fixed-point number that spans float32's whole range, to which terms are added with integer atomics.
It is stored as `limbs[limb, offset]`, and a unit of limb k is `2 ** (k * limb_bits - 149)`. The bits of an int64 above
`limb_bits` are headroom for every term that the call can add, so no carry is propagated.

Two more rows follow the limbs. The first is positive for an element with a term of -inf or NaN, and the second for one
with +inf or NaN. A tensor whose elements each get at most one term has no rows: terms are stored in its gradient.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

MIN_EXPONENT = -149  # of float32's smallest subnormal
RANGE_BITS = 128 - MIN_EXPONENT
_NONFINITE_ROWS = 2
# This leaves headroom for 2**47 terms, which is more than a day of atomic additions to one address. A call's bound can
# be larger only because it counts masked pairs too.
_MIN_LIMB_BITS = 16
_CHUNK_SIZE = 1 << 21  # elements that are converted at a time, which bounds the float64 temporaries


def count_limbs(max_term_count: int) -> int:
    """Return the number of limbs that an element needs for a sum of up to `max_term_count` terms."""
    if max_term_count <= 1:
        return 0
    headroom_bits = (max_term_count - 1).bit_length()
    return math.ceil(RANGE_BITS / max(63 - headroom_bits, _MIN_LIMB_BITS))


def get_limb_bits(limbs: Tensor) -> int:
    """Return how many bits of float32's range each limb of `limbs` covers, or 0 if it has no rows."""
    return math.ceil(RANGE_BITS / (len(limbs) - _NONFINITE_ROWS)) if len(limbs) else 0


def allocate_limbs(limb_count: int, tensor: Tensor) -> Tensor:
    """Return a zeroed superaccumulator of `limb_count` limbs for each element of `tensor`."""
    shape = limb_count + _NONFINITE_ROWS if limb_count else 0, tensor.numel()
    if tensor.is_cpu:  # NumPy uses calloc, so the limbs of exponents that no term has take no physical memory
        return torch.from_numpy(np.zeros(shape, np.int64))
    return tensor.new_zeros(shape, dtype=torch.int64)


def find_limb(bit: Any, limb_bits: Any) -> Any:
    """Return `bit // limb_bits` for a `bit` under `RANGE_BITS`, with one scalar division for a whole array of bits."""
    return (bit * (65536 // limb_bits + 1)) >> 16


def split_magnitude(exponent: Any, fraction: Any, limb_bits: Any) -> tuple[Any, Any, Any]:
    """Return `(limb, high, low)`: a finite float32's magnitude is `high` in that limb plus `low` in the one below.

    `exponent` and `fraction` are the float's bit fields, in any array type of 64-bit integers.
    The split is exact if `limb_bits` is at least 23, as it is for up to 2**39 terms. Otherwise it keeps at least
    `limb_bits + 1` significant bits.
    """
    is_normal = (exponent + 255) >> 8
    leading_bit = exponent - is_normal + 23
    limb = find_limb(leading_bit, limb_bits)
    bit_in_limb = leading_bit - limb * limb_bits
    significand = (fraction | (is_normal << 23)) << 39  # the leading bit is now bit 62
    remainder = (significand << (bit_in_limb + 1)) & 0x7FFFFFFFFFFFFFFF
    return limb, significand >> (62 - bit_in_limb), remainder >> (63 - limb_bits)


def add_limbs(grad: Tensor, limbs: Tensor) -> None:
    """Add the values of the superaccumulators `limbs` to the contiguous float32 tensor `grad`."""
    limb_bits = get_limb_bits(limbs)
    if limb_bits == 0:
        return
    for grad_chunk, limbs_chunk in zip(grad.view(-1).split(_CHUNK_SIZE), limbs.split(_CHUNK_SIZE, 1), strict=True):
        *finite_limbs, negative_infinities, positive_infinities = limbs_chunk
        acc = grad_chunk.double()  # adjacent limbs can cancel
        for index, limb in enumerate(finite_limbs):
            acc.add_(limb, alpha=2.0 ** (index * limb_bits + MIN_EXPONENT))
        grad_chunk.copy_(acc).masked_fill_(positive_infinities.bool(), math.inf)
        torch.where(negative_infinities.bool(), grad_chunk - math.inf, grad_chunk, out=grad_chunk)
