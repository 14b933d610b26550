"""Interval bounds decide which blocks are skipped, so they must be sound for every key and every mask."""

import random

import numpy as np
import pytest
import torch

from cann_bench.spec.scores import bounds
from cann_bench.spec.scores.aten import LOWERINGS, cast_expression
from cann_bench.spec.scores.dtypes import INTEGER_DTYPES
from cann_bench.spec.scores.expressions import (
    ARITHMETIC,
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    KV_IDX,
    LONG,
    Q_IDX,
    load_element,
    lower_expression,
    make_constant,
    narrow_integer,
)

NUMPY_DTYPES = {DOUBLE: np.float64, FLOAT: np.float32, BOOL: np.bool_, INT: np.int32, LONG: np.int64}
TABLE = np.random.default_rng(0).integers(-50, 50, 64)
NUMPY_LOWERINGS = ARITHMETIC | {
    "constant": lambda node: np.array([node.argument], NUMPY_DTYPES[node.type]),
    "convert": lambda node, x: x.astype(NUMPY_DTYPES[node.type]),
    "element": lambda node, offset: TABLE[offset],
    "require": lambda node, x, assertion: x,
    "wrap_int32": lambda x: x.astype(np.int32),
    "round_float16": lambda x: x.astype(np.float16).astype(np.float32),
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    **{name: getattr(np, name) for name in ("where", "minimum", "maximum", "floor_divide", "remainder")},
}
QUERIES = np.arange(-20, 300, 7, dtype=np.int32)[:, None]


def generate_integer(rng, depth):
    if depth == 0:
        return rng.choice([Q_IDX, KV_IDX, KV_IDX, make_constant(rng.choice([rng.randint(-40, 40), 3**38, -(2**31)]))])
    a, b = generate_integer(rng, depth - 1), generate_integer(rng, rng.randrange(depth))
    divisor = make_constant(rng.choice([-7, -1, 3, 16, 100]))
    return rng.choice(
        [
            LOWERINGS[rng.choice(["add", "sub", "sub", "mul", "minimum", "maximum", "bitwise_xor", "__rshift__"])](
                a, b
            ),
            LOWERINGS[rng.choice(["abs", "neg", "sign"])](a),
            LOWERINGS["div"](a, rng.choice([divisor, b]), rng.choice(["floor", "trunc"])),
            LOWERINGS["remainder"](a, rng.choice([divisor, b])),
            LOWERINGS["where"](generate_condition(rng, depth - 1), a, b),
            cast_expression(a * rng.choice([1, 2**24, -(3**15)]), rng.choice(INTEGER_DTYPES)),
            load_element(
                "captured0", narrow_integer((Q_IDX & 7) * 8 + (LOWERINGS["div"](KV_IDX, 32, "floor") & 7), 29), LONG
            ),
        ]
    )


def generate_condition(rng, depth):
    if depth == 0 or rng.random() < 0.6:
        other = rng.choice([generate_integer(rng, depth), make_constant(rng.uniform(-99, 99))])
        if rng.random() < 0.3:
            other = cast_expression(other, rng.choice([torch.float16, torch.float32, torch.float64]))
        return LOWERINGS[rng.choice(["lt", "le", "gt", "ge", "eq", "ne"])](generate_integer(rng, depth), other)
    return LOWERINGS[f"logical_{rng.choice(['and', 'or', 'xor'])}"](
        generate_condition(rng, depth - 1), generate_condition(rng, depth - 1)
    )


def evaluate_expression(expression, keys, reduced_nodes=()):
    value_cache = {Q_IDX: QUERIES, KV_IDX: keys}
    for node in reduced_nodes:
        values = lower_expression(node, NUMPY_LOWERINGS, value_cache)
        value_cache |= dict(
            zip(bounds.make_min_max_nodes(node), (values.min(keepdims=True), values.max(keepdims=True)), strict=True)
        )
    return lower_expression(expression, NUMPY_LOWERINGS, value_cache)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("seed", range(4))
def test_bounds_are_sound_for_every_key(seed):
    rng, classified_count = random.Random(seed), 0
    for _ in range(60):
        mask, key_begin = generate_condition(rng, rng.randint(1, 3)), rng.randrange(300)
        keys = np.arange(key_begin, key_begin + rng.choice([1, 4, 32, 128]), dtype=np.int32)
        is_unmasked = evaluate_expression(mask, keys)
        for mask_bounds, reduced_nodes in (
            (bounds.bound_by_key_range(mask), [KV_IDX]),
            (bounds.bound_by_key_reductions(mask), bounds.find_reduced_nodes(mask)),
        ):
            is_full, is_nonempty = (evaluate_expression(end, keys, reduced_nodes) for end in mask_bounds)
            assert (is_unmasked | ~is_full).all() and (is_nonempty | ~is_unmasked).all(), mask
            classified_count += np.mean(is_full | ~is_nonempty)
    assert classified_count > 60  # trivial bounds would be sound too


@pytest.mark.parametrize("key_begin,expected_full", [(64, True), (112, False), (250, False)])
def test_an_int32_is_bounded_until_it_wraps(key_begin, expected_full):
    mask, keys = (
        cast_expression(KV_IDX * 2**24, torch.int32) > Q_IDX,
        np.arange(key_begin, key_begin + 32, dtype=np.int32),
    )
    is_full, is_nonempty = (evaluate_expression(end, keys, [KV_IDX]) for end in bounds.bound_by_key_range(mask))
    assert is_nonempty.all() and (is_full == expected_full).all()


def test_a_window_is_bounded_exactly():
    mask, keys = (Q_IDX >= KV_IDX) & (abs(Q_IDX - KV_IDX) <= 90), np.arange(64, 96, dtype=np.int32)
    is_full, is_nonempty = (evaluate_expression(end, keys, [KV_IDX]) for end in bounds.bound_by_key_range(mask))
    is_unmasked = evaluate_expression(mask, keys)
    assert np.array_equal(is_full[:, 0], is_unmasked.all(1)) and np.array_equal(is_nonempty[:, 0], is_unmasked.any(1))
