"""Applies `mask_mod`. Interval bounds classify keys as empty, full or partial, and only partial ones evaluate it."""

import math
import operator
from collections.abc import Iterator
from functools import partial

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import specialized
from cann_bench.backends.cpu.compiler.staging import I1, I32, I64, Value, Variable
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.data.job import Job
from cann_bench.backends.cpu.data.matrices import KeyRange
from cann_bench.backends.cpu.data.tiling import KEY_UNROLL
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.micro.evaluation import Evaluator, ScoreVariant, find_requirements, get_conditions
from cann_bench.spec.scores import bounds
from cann_bench.spec.scores.expressions import BOOL, KV_IDX, Expression

_SUBTILE_KEYS = 32  # a partial tile is classified again in ranges of this many keys


def _get_mask(variant: ScoreVariant) -> Expression:
    assert variant.functions.mask is not None
    return variant.functions.mask


@specialized
def compute_row_bounds(variant: ScoreVariant, /, job: Job, worker: Worker) -> None:
    """Bisect each row's keys for the ranges `[nonempty_begins, nonempty_ends)` and `[nonempty_begins, full_ends)`."""
    mask, evaluator, scratch = _get_mask(variant), Evaluator(variant, job, worker), worker.scratch
    required = [node for node in find_requirements(mask) if "key" not in node.depends_on]
    (is_full, is_nonempty), (min_key, max_key) = bounds.bound_by_key_range(mask), bounds.make_min_max_nodes(KV_IDX)
    for row in st.for_range(0, worker.num_rows, LANES):
        row_cache = evaluator.evaluate_row_nodes(row, [is_full, is_nonempty, *get_conditions(required)])
        start, stop = ((table + row).load().to(I32) for table in (scratch.key_begins, scratch.key_ends))
        evaluator.check_requirements(required, row_cache, partial(operator.lt, start, stop))

        def evaluate_bound(bound: Expression, begin: Value, end: Value, cache: dict = row_cache) -> Value:
            return evaluator.evaluate_node(bound, cache | {min_key: begin, max_key: end - 1})

        begin, end = Variable(start), Variable(stop)
        for step in _iter_bisection_steps(worker):
            new = begin.value + step
            begin.value = st.where((new <= stop) & ~evaluate_bound(is_nonempty, begin.value, new), new, begin.value)
            new = end.value - step
            end.value = st.where((new >= start) & ~evaluate_bound(is_nonempty, new, end.value), new, end.value)
        all_full = (begin.value < end.value) & evaluate_bound(is_full, begin.value, end.value)
        full_end = Variable(st.where(all_full, end.value, begin.value))
        with st.if_then(st.any_lane(full_end.value < end.value)):
            for step in _iter_bisection_steps(worker):
                new = full_end.value + step
                extends = (new <= end.value) & evaluate_bound(is_full, full_end.value, new)
                full_end.value = st.where(extends, new, full_end.value)
        (scratch.nonempty_begins + row).store(begin.value.to(I64))
        (scratch.nonempty_ends + row).store(end.value.to(I64))
        (scratch.full_ends + row).store(full_end.value.to(I64))


def _iter_bisection_steps(worker: Worker) -> Iterator[Value]:
    step = Variable(st.constant(1).to(I32))
    for _ in st.while_loop(lambda: step.value.to(I64) * 2 <= worker.num_keys):
        step.value *= 2
    for _ in st.while_loop(lambda: step.value > 0):
        yield step.value
        step.value >>= 1


@specialized
def classify_tile(variant: ScoreVariant, /, job: Job, worker: Worker, keys: KeyRange) -> KeyRange:
    """Return the range of `keys` that is nonempty for the tile's rows. If it is partial, write its mask to `biases`."""
    mask, evaluator = _get_mask(variant), Evaluator(variant, job, worker)
    required = [node for node in find_requirements(mask) if "key" in node.depends_on]
    begin, end = Variable(keys.begin), Variable(keys.end)
    with st.if_then(~_is_tile_full(worker, keys)):
        evaluator.tabulate_keys(keys.begin, keys.end, [mask, *get_conditions(required)])
        for node in (node for node in required if "row" not in node.depends_on):
            _validate_keys(evaluator, node, worker, keys)
        with st.if_then(_narrow_by_bounds(evaluator, mask, worker, begin, end)):
            pair_requirements = [node for node in required if "row" in node.depends_on]
            any_unmasked = _evaluate_mask(evaluator, mask, pair_requirements, worker, begin.value, end.value)
            end.value = st.where(any_unmasked, end.value, begin.value)
    return KeyRange(begin.value, end.value)


def _validate_keys(evaluator: Evaluator, required: Expression, worker: Worker, keys: KeyRange) -> None:
    """Report violations of `required`, which depends only on the key, at the `keys` in some row's window."""
    condition, tile = required.operands[1], worker.tile
    with st.if_then(st.any_lane(~_compute_min_max(evaluator, condition, keys.begin, keys.end)[0])):
        for key in st.for_range(keys.begin, keys.end):
            for row in st.for_range(tile.row_begin, tile.row_begin + tile.num_rows, LANES):
                is_violated = st.splat(evaluator.get_key_table(condition)[key]) == 0
                evaluator.report_violation(required, is_violated & evaluator.is_in_window(row, key))


def _is_tile_full(worker: Worker, keys: KeyRange) -> Value:
    """Return whether `mask_mod` is known to be true for all of `keys` that are inside the rows' windows."""
    scratch, tile, is_partial = worker.scratch, worker.tile, Variable(st.splat(0).to(I1))
    for row in st.for_range(tile.row_begin, tile.row_begin + tile.num_rows, LANES):
        begin = st.maximum((scratch.key_begins + row).load(), tile.block_start + keys.begin)
        end = st.minimum((scratch.key_ends + row).load(), tile.block_start + keys.end)
        outside = (begin < (scratch.nonempty_begins + row).load()) | (end > (scratch.full_ends + row).load())
        is_partial.value |= (begin < end) & outside
    return ~st.any_lane(is_partial.value)


def _compute_min_max(evaluator: Evaluator, node: Expression, begin: int, end: int) -> tuple[Value, Value]:
    table = evaluator.get_key_table(node)
    low, high = (Variable((table + begin).load(lanes=KEY_UNROLL)) for _ in range(2))
    for key in st.for_range(begin + KEY_UNROLL, end, KEY_UNROLL):
        values = (table + key).load(lanes=KEY_UNROLL)
        low.value, high.value = st.minimum(low.value, values), st.maximum(high.value, values)
    min_value, max_value = st.splat(st.reduce("smin", low.value)), st.splat(st.reduce("smax", high.value))
    return (max_value < 0, min_value < 0) if node.type == BOOL else (min_value, max_value)


def _narrow_by_bounds(evaluator: Evaluator, mask: Expression, worker: Worker, begin: Variable, end: Variable) -> Value:
    """Shrink `[begin, end)` to the nonempty keys, whole and then by subtile. Return whether it is partial."""
    start, stop = begin.value, end.value
    tile, (is_full, is_nonempty) = worker.tile, bounds.bound_by_key_reductions(mask)
    begin.value, end.value = stop, start
    cursor, size, num_full_keys = Variable(start), Variable(stop - start), Variable(0)
    for _ in st.while_loop(lambda: cursor.value < stop):
        low, high = cursor.value, st.minimum(cursor.value + size.value, stop)
        cache: dict[Expression, Value] = {}
        for node in bounds.find_reduced_nodes(mask):
            min_node, max_node = bounds.make_min_max_nodes(node)
            cache[min_node], cache[max_node] = _compute_min_max(evaluator, node, low, high)
        partial_rows, nonempty_rows = Variable(st.splat(0).to(I1)), Variable(st.splat(0).to(I1))
        for row in st.for_range(tile.row_begin, tile.row_begin + tile.num_rows, LANES):
            row_cache = evaluator.evaluate_row_nodes(row, [is_full, is_nonempty]) | cache
            partial_rows.value |= ~evaluator.evaluate_node(is_full, row_cache)
            nonempty_rows.value |= evaluator.evaluate_node(is_nonempty, row_cache)
        any_partial, any_nonempty = st.any_lane(partial_rows.value), st.any_lane(nonempty_rows.value)
        is_classified = ~any_partial | ~any_nonempty | (size.value <= _SUBTILE_KEYS)
        with st.if_then(is_classified & any_nonempty):
            begin.value, end.value = st.minimum(begin.value, low), high
            num_full_keys.value += st.where(any_partial, 0, high - low)
        cursor.value = st.where(is_classified, high, low)
        size.value = st.where(is_classified, size.value, _SUBTILE_KEYS)
    return num_full_keys.value < end.value - begin.value


def _evaluate_mask(
    evaluator: Evaluator, mask: Expression, required: list[Expression], worker: Worker, begin: int, end: int
) -> Value:
    """Combine `mask` for each pair with the mask tensor in `biases`, and return whether any pair is unmasked."""
    tile, biases, has_biases = worker.tile, worker.scratch.biases, worker.tile.needs_mask
    max_bias, min_bias = Variable(st.splat(-math.inf)), Variable(st.splat(0.0))
    for lane in st.for_range(0, tile.num_rows, LANES):
        row_cache = evaluator.evaluate_row_nodes(tile.row_begin + lane, [mask, *get_conditions(required)])
        for key, cache in evaluator.iter_keys(begin, end, row_cache):
            bias = Variable(st.where(evaluator.evaluate_node(mask, cache), 0.0, -math.inf))
            max_bias.value = st.maximum(max_bias.value, bias.value)
            min_bias.value = st.minimum(min_bias.value, bias.value)
            evaluator.check_requirements(required, cache, partial(evaluator.is_in_window, tile.row_begin + lane, key))
            with st.if_then(has_biases):
                bias.value = st.where(bias.value == 0.0, biases.get_ptr(key, lane).load(), bias.value)
            biases.get_ptr(key, lane).store(bias.value)
    tile.needs_mask = has_biases | st.any_lane(min_bias.value != 0.0)
    return st.any_lane(max_bias.value == 0.0)
