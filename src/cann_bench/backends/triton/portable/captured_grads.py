"""Adds a tile's terms to the gradients of captured tensors, as `spec.exact_sums` describes."""

import triton
import triton.language as tl

from cann_bench.backends.triton.portable.configs import BackwardConfig
from cann_bench.backends.triton.steps.spec_functions import find_limb
from cann_bench.spec import exact_sums

_MIN_EXPONENT, _RANGE_BITS = tl.constexpr(exact_sums.MIN_EXPONENT), tl.constexpr(exact_sums.RANGE_BITS)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def accumulate_captured_grads(
    results: tl.tuple, ds: tl.tensor, is_unmasked: tl.tensor, captured: tl.tuple, config: BackwardConfig
) -> None:
    """Scatter-add `ds` times the `results` of `ScoreModIR.captured_grads`, after summing any axis with one offset."""
    for i in tl.static_range(len(results) // 4):
        offsets = results[4 * i] + tl.full([1, 1], 0, tl.int64)
        terms = tl.where(is_unmasked, ds * results[4 * i + 1], 0.0)
        for axis in tl.static_range(2):
            if offsets.shape[axis] == 1:
                terms = tl.sum(terms, axis, keep_dims=True)
        if (config.direct_store_bitmask >> i) & 1:
            tl.store(captured[2 * i] + offsets, terms, mask=terms != 0)
        else:
            _add_to_limbs(terms, captured[2 * i + 1], offsets, results[4 * i + 2], results[4 * i + 3])


@triton.jit
def _make_power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _add_to_limbs(
    terms: tl.tensor, limbs: tl.tensor, offsets: tl.tensor, limb_bits: tl.tensor, numel: tl.tensor
) -> None:
    """Add `terms` to the superaccumulators at `offsets`.

    The parts are those of `exact_sums.split_magnitude`, computed in float32 since a GPU has no 64-bit shifter.
    """
    exponent = (terms.to(tl.int32, bitcast=True) >> 23) & 0xFF
    limb = find_limb(exponent + 22, limb_bits)
    shift = -_MIN_EXPONENT - limb * limb_bits
    # In units of the limb. `2**shift` itself may be out of float32's range.
    scaled = terms * _make_power_of_two(shift >> 1) * _make_power_of_two(shift - (shift >> 1))
    # A non-finite term takes the same two atomics: its integer part marks +inf or NaN, and its fraction -inf or NaN.
    marker = tl.where(terms == _INFINITY, 1.0, tl.where(terms == -_INFINITY, 0.5, 1.5))
    scaled = tl.where(exponent == 0xFF, marker, scaled)
    row = tl.where(exponent == 0xFF, (_RANGE_BITS - 1) // limb_bits + 2, limb)
    high = scaled.to(tl.int64)
    low = (scaled - high.to(tl.float32)) * _make_power_of_two(limb_bits)
    ptrs = limbs + (offsets + row * numel)
    tl.atomic_add(ptrs, high, mask=terms != 0, sem="relaxed")
    tl.atomic_add(ptrs - numel, low.to(tl.int64), mask=low != 0, sem="relaxed")
