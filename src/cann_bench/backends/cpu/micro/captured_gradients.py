"""Scatter-adds a tile's terms to the gradients of captured tensors, in the fixed point of `spec.exact_sums`.

Atomic additions are slow, and a tile's terms usually target few elements, so they are first combined in a small float
table. Its contents depend only on the tile, so they have the same bits on any thread.
"""

import math
from typing import Any

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import specialized
from cann_bench.backends.cpu.compiler.staging import F32, I32, I64, Pointer, Value, Variable
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.data.job import Job
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.micro.evaluation import Evaluator, ScoreVariant
from cann_bench.backends.cpu.micro.operations import TYPES
from cann_bench.backends.cpu.micro.softmax import iter_row_vectors
from cann_bench.spec.exact_sums import RANGE_BITS, split_magnitude
from cann_bench.spec.scores import SCORE

_NUM_SLOTS = 512
_MAX_UNROLLED_TERMS = 2  # unrolling over the lanes takes most of the time to compile a term
_HASH_MULTIPLIER = 197  # odd, and far from a power of two, so that rows of a table seldom share slots


class _CombiningBuffer:
    """Holds partial sums in a direct-mapped table. An element that collides with another flushes it."""

    def __init__(self, arguments: Any, tensor: str, unroll: int) -> None:
        self._unroll = unroll
        self._grad = Pointer.from_address(F32, getattr(arguments, f"grad_{tensor}").address)
        self._limbs = Pointer.from_address(I64, getattr(arguments, f"limbs_{tensor}").address)
        self._limb_bits, self._numel = getattr(arguments, f"{tensor}_limb_bits"), getattr(arguments, f"{tensor}_numel")
        self._offsets, self._sums = st.allocate_stack(I64, _NUM_SLOTS), st.allocate_stack(F32, _NUM_SLOTS)
        for slot in st.for_range(0, _NUM_SLOTS, LANES):
            (self._offsets + slot).store(st.splat(0))
            (self._sums + slot).store(st.splat(0.0))

    def add_terms(self, offsets: Value, terms: Value) -> None:
        """Add `terms` at `offsets`. Zero terms occupy no slot, so masked pairs do not affect the order of summation."""
        slots = (offsets + offsets // _NUM_SLOTS * _HASH_MULTIPLIER) % _NUM_SLOTS
        spilled = [st.allocate_stack(x.element, LANES) for x in (slots, offsets, terms)]
        for table, x in zip(spilled, (slots, offsets, terms), strict=True):
            table.store(x)
        for lane in st.for_range(0, LANES, unroll=self._unroll):
            slot, offset, term = spilled[0][lane].to(I64), spilled[1][lane].to(I64), spilled[2][lane]
            with st.if_then(term != 0.0):
                with st.if_then(self._offsets[slot] != offset):
                    self._flush_slot(slot)
                    self._offsets[slot], self._sums[slot] = offset, 0.0
                self._sums[slot] += term

    def flush_all(self) -> None:
        for slot in st.for_range(0, _NUM_SLOTS):
            self._flush_slot(slot)

    def _flush_slot(self, slot: Value) -> None:
        term, offset = self._sums[slot], self._offsets[slot]
        with st.if_then(term != 0.0):
            has_limbs, is_finite = self._limb_bits != 0, abs(term) < math.inf
            with st.if_then(~has_limbs):
                self._grad[offset] = term
            with st.if_then(has_limbs & is_finite):
                bits = term.view(I32).to(I64)
                limb, high, low = split_magnitude((bits >> 23) & 0xFF, bits & 0x7FFFFF, self._limb_bits)
                for row, magnitude in (limb, high), (limb - 1, low):
                    with st.if_then(magnitude != 0):
                        self._add_to_limb(row, offset, st.where(term < 0.0, -magnitude, magnitude))
            with st.if_then(has_limbs & ~is_finite):
                limb_count = (RANGE_BITS - 1) // self._limb_bits + 1
                self._add_to_limb(limb_count, offset, (term != math.inf).to(I64))
                self._add_to_limb(limb_count + 1, offset, (term != -math.inf).to(I64))

    def _add_to_limb(self, row: Value, offset: Value, amount: Value) -> None:
        (self._limbs + (row * self._numel + offset)).fetch_and_add(amount)


@specialized
def accumulate_captured_grads(variant: ScoreVariant, /, job: Job, worker: Worker) -> None:
    """Accumulate the captured tensors' gradients from the tile's `ds`, the gradient of the modified scores."""
    evaluator, tile, grad_scratch = Evaluator(variant, job, worker), worker.tile, worker.grad_scratch
    unroll = LANES if len(variant.functions.captured_grads) <= _MAX_UNROLLED_TERMS else 1
    for term in variant.functions.captured_grads:
        roots, buffer = [term.offset, term.derivative], _CombiningBuffer(evaluator.arguments, term.tensor, unroll)
        evaluator.tabulate_keys(tile.key_begin, tile.key_end, roots)
        for lane, key_end in iter_row_vectors(worker):
            row_cache = evaluator.evaluate_row_nodes(tile.row_begin + lane, roots)
            is_valid_row = st.arange(I64) + lane < tile.num_rows
            last_offsets, acc = Variable(st.splat(0).to(TYPES[term.offset.type])), Variable(st.splat(0.0))
            for key, cache in evaluator.iter_keys(tile.key_begin, key_end, row_cache):
                cache[SCORE], ds = grad_scratch.qk.get_ptr(key, lane).load(), grad_scratch.ds.get_ptr(key, lane).load()
                offsets = evaluator.evaluate_node(term.offset, cache)
                with st.if_then(st.any_lane(offsets != last_offsets.value)):  # until then, terms add up in `acc`
                    buffer.add_terms(last_offsets.value, acc.value)
                    last_offsets.value, acc.value = offsets, st.splat(0.0)
                derivative = evaluator.evaluate_node(term.derivative, cache)
                acc.value += st.where(is_valid_row & (ds != 0.0), ds * derivative, 0.0)
            buffer.add_terms(last_offsets.value, acc.value)
        buffer.flush_all()
