"""Checks dtype semantics against eager PyTorch, on each back end and in the reference, and the instruction limit."""

import math
import operator
from functools import reduce

import pytest
import torch
from conformance.cases import BF16, F16, F32, parametrize_by_id
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import cann_bench
from cann_bench import reference
from cann_bench.spec.scores.recording import Recording
from cann_bench.spec.scores.replay import MAX_INSTRUCTIONS

F64 = torch.float64
NARROW_INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32]
TIMESTAMPS = 1.7e9 + torch.arange(8, dtype=F64)


def compute_eager_attention(q, k, v, score_mod=None, mask_mod=None):
    """Return float64 attention for one sequence. The functions run under `vmap`, as in eager `flex_attention`."""
    scores = torch.einsum("shd,thd->hst", q[0].double(), k[0].double()) * q.shape[-1] ** -0.5

    def modify_score(score, h, q_idx, kv_idx):
        indices = torch.zeros_like(h), h, q_idx, kv_idx
        score = score if score_mod is None else score_mod(score, *indices)
        return score if mask_mod is None else torch.where(mask_mod(*indices), score, -math.inf)

    for in_dims in (0, None, None, 0), (0, None, 0, None), (0, 0, None, None):
        modify_score = torch.vmap(modify_score, in_dims)
    scores = modify_score(scores, *map(torch.arange, scores.shape))
    return torch.einsum("hst,thd->shd", scores.softmax(-1).nan_to_num(), v[0].double())[None]


def get_element(values, index):
    """Return `values[index]`, also under `vmap`, where a 0-d index would be read as a Python scalar."""
    return values[index[None]][0] if isinstance(index, torch.Tensor) else values[index]


def check_attention(backend, mod_name, make_function, values, token_count=8):
    """Compare the kernels and the reference with PyTorch, for the function `make_function(values)`."""
    q, k, v = torch.randn(3, 1, token_count, 1, 16)
    expected = compute_eager_attention(q, k, v, **{mod_name: make_function(values)})
    on_device = (x.to(backend.device) for x in (q, k, v))
    actual = cann_bench.attention(*on_device, **{mod_name: make_function(values.to(backend.device))})
    torch.testing.assert_close(actual.cpu().double(), expected, rtol=0, atol=5e-6)
    exact = reference.attention(q, k, v, **{mod_name: make_function(values)})[0]
    torch.testing.assert_close(exact, expected, rtol=0, atol=1e-12)


@parametrize_by_id(
    "predicate,values",
    {
        "float64-order": (lambda a, b: b <= a, TIMESTAMPS),
        "float64-number": (lambda a, b: b <= 1.7e9 + 3, TIMESTAMPS),
        "int64-as-float64": (lambda a, b: a.double() - b.double() > 1.5, TIMESTAMPS.long() * 1000 // 999),
        "uint8-inverted": (lambda a, b: (~b).bool(), torch.tensor([255, 0, 1, 255] * 2, dtype=torch.uint8)),
        "int32-hash": (lambda a, b: (a * 1103515245 + b * 40503) % 7 < 4, torch.arange(8, dtype=torch.int32) * 99991),
    },
)
def test_masks_match_pytorch(backend, predicate, values):
    check_attention(
        backend,
        "mask_mod",
        lambda t: lambda b, h, q, kv: predicate(get_element(t, q), get_element(t, kv)),
        values=values,
    )


def test_blocks_are_not_skipped_where_an_int32_wraps(backend):
    def make_mask(values):
        return lambda b, h, q, kv: get_element(values, q) + kv.int() * 2**24 > 0

    check_attention(backend, "mask_mod", make_mask, torch.arange(200, dtype=torch.int32), token_count=200)


def test_a_float64_bias_and_its_gradients(backend):
    def make_bias(t):
        def score_mod(score, b, h, q, kv):
            distance = get_element(t, q) - get_element(t, kv)
            return score * torch.exp(-distance.abs() / 2.7) + torch.sin(distance)

        return score_mod

    check_attention(backend, "score_mod", make_bias, TIMESTAMPS)
    q, k, v, t = inputs = [x.clone().requires_grad_() for x in (*torch.randn(3, 1, 8, 1, 16), TIMESTAMPS)]
    out = cann_bench.attention(*(x.to(backend.device) for x in (q, k, v)), score_mod=make_bias(t.to(backend.device)))
    actual = torch.autograd.grad(out.square().sum(), inputs)
    expected = torch.autograd.grad(compute_eager_attention(q, k, v, make_bias(t)).square().sum(), inputs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_rounding_a_value_does_not_round_its_gradient(backend, dtype):
    q, k, v = torch.randn(3, 1, 8, 1, 16, device=backend.device)
    bias = torch.randn(8).to(backend.device, dtype).float().requires_grad_()

    def get_gradient(attention, cast):
        out = attention(q, k, v, score_mod=lambda s, b, h, q, kv: s + cast(bias[kv]).float() * 1e-9, return_lse=True)[0]
        return torch.autograd.grad(out.square().sum(), bias)[0]

    expected = get_gradient(reference.attention, lambda x: x)
    for attention in cann_bench.attention, reference.attention:
        torch.testing.assert_close(get_gradient(attention, lambda x: x.to(dtype)), expected, rtol=1e-3, atol=1e-14)


def check_operations(backend, function, values, tolerance=0.0):
    """Compare each result of `function`, for each pair of `values`, with PyTorch's for 0-d tensors.

    The comparison is made inside `score_mod`, since a score has too few bits to return an int64 or a float64.
    """
    count = len(values)
    expected = torch.vmap(function)(*torch.cartesian_prod(values, values).T)
    dtypes = [x.dtype for x in expected]
    expected = torch.stack([x.double() for x in expected]).to(backend.device)
    values = values.to(backend.device)

    def score_mod(score, b, h, q, kv):
        results = function(values[q // count], values[q % count + kv])
        assert [x.dtype for x in results] == dtypes
        actual = results[0].double()
        for head, result in enumerate(results):
            actual = torch.where(h == head, result.double(), actual)
        error = (actual - expected[h, q]).abs()
        is_equal = (actual == expected[h, q]) | (actual.isnan() & expected[h, q].isnan())
        return is_equal | (error < tolerance * expected[h, q].abs())

    q = torch.zeros(1, count * count, len(dtypes), 16, device=backend.device)
    for attention in cann_bench.attention, reference.attention:
        matches = attention(q, q[:, :1, :1], q[:, :1, :1], score_mod=score_mod, q_offset=0, return_lse=True)[1][0]
        failures = (~(matches > 0.5)).nonzero().tolist()
        assert not [(index, values[pair // count].item(), values[pair % count].item()) for index, pair in failures]


@pytest.mark.parametrize("dtype", NARROW_INTEGERS, ids=str)
def test_narrow_integers_wrap(backend, dtype):
    def function(x, y):
        divisor = (y & 62) + 3
        arithmetic = [x + y, x - y, x * y, -x, x.abs(), x * 77 + 100, 5 - x, x // divisor, x % -divisor, x**3]
        in_place = x + 1
        in_place *= y.long() + 2**40
        bits = [in_place, ~x, x << y, x >> y, x << 3, (x * y) >> 2, x < 100, x == -1, torch.where(x < y, x, 7)]
        promotions = [x + y.long(), x.to(torch.int8) + y.byte(), x + (y > 0), x / 100, x * 0.1, x.short(), x.half()]
        return [*arithmetic, *bits, *promotions, x.bfloat16(), x.float(), x ** (y & 127).byte()]

    limits = torch.iinfo(dtype)
    values = torch.tensor([0, 1, 3, 7, 100, -1, limits.min, limits.max, limits.max // 3]).to(dtype)
    check_operations(backend, function, values)


def test_a_true_divisor_does_not_wrap(backend):
    """Only under `vmap` does PyTorch convert the divisor to int32, which makes it 0."""
    hashes = torch.tensor([2**30, -(2**29)], dtype=torch.int32, device=backend.device)
    q = torch.zeros(1, 1, 2, 16, device=backend.device)
    lse = cann_bench.attention(q, q, q, score_mod=lambda s, b, h, q, kv: hashes[h] / 2**32, return_lse=True)[1]
    assert lse.flatten().tolist() == [0.25, -0.125]


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_16_bit_floats_round(backend, dtype):
    def function(x, y):
        arithmetic = [x + y, x - y, x * y, x / y, x * y + x, x.sqrt(), x**2, (x / y).nan_to_num(), x.maximum(y)]
        scalars = [x * 0.1, 0.7 * x, x / 0.3, 0.3 / x, x + 0.1, 0.1 - x, x <= 0.1, x.clamp(max=0.7), x // 0.3, x % 0.3]
        integers = y.clamp(-99, 99).long() * 37
        promotions = [x * integers, x + y.float(), x.half() + y.bfloat16(), x.float().mul(1.1).to(dtype), x * 257]
        return [*arithmetic, *scalars, *promotions, functional.silu(x), torch.full_like(x, 0.1), x.double() * 0.1]

    check_operations(backend, function, torch.tensor([0.0, 0.1, -0.7, 1.0, 3.3, -17.1, 257.0, 6e4], dtype=dtype))


def test_float64_arithmetic_is_exact(backend):
    def function(x, y):
        arithmetic = [x + y, x - y, x * y, x / y, x.sqrt(), x % y, x.fmod(y), x.clamp(max=0.1), x < y, x == 0.1]
        rounding = [x.floor(), x.ceil(), x.round(), x.trunc(), x // 0.1, x.long(), x.float(), x.half(), x.bool()]
        constants = [x * 0.1, x - (1.7e9 + 3), x + 2**40 + 1, functional.leaky_relu(x, 0.1), x.new_full((), 0.1)]
        promotions = [x + y.float(), x.float() * 0.1, x.long().double(), x.long() * 1.0, x.long().int()]
        return [*arithmetic, *rounding, *constants, *promotions, x.abs().log10().floor(), 3 ** x.round().clamp(0, 33)]

    values = [0.0, 0.1, -2.5, 1000.0, 1e15, 1.7e9 + 0.25, -(2.0**40) - 1.5, 2.0**51 + 0.5]
    check_operations(backend, function, torch.tensor(values, dtype=F64))


def test_float64_functions_have_float64_accuracy(backend):
    def function(x, y):
        x = x - y
        exponentials = [x.exp(), x.exp2(), x.expm1(), x.tanh(), x.sigmoid(), x.clamp(-9, 9).sinh(), x.erf()]
        return [*exponentials, x.log(), x.log2(), x.log10(), x.log1p(), x.sin(), x.cos(), x.tan(), x.abs() ** 0.3]

    values = torch.tensor([0.0, 1e-9, 0.03, 0.2, -1.1, 30.0, 1.7e9 + 1], dtype=F64)
    check_operations(backend, function, values, tolerance=1e-13)


@pytest.mark.slow
def test_a_symbolic_float_stays_weakly_typed_under_torch_compile():
    q, k, v = torch.randn(3, 1, 8, 1, 16)
    tenths = torch.arange(8) / 10

    def run_attention(time, threshold):
        def mask_mod(b, h, q, kv):
            return (TIMESTAMPS[kv] <= time) & (tenths[kv] != threshold)

        return cann_bench.attention(q, k, v, mask_mod=mask_mod)

    compiled = torch.compile(run_attention, backend="aot_eager", fullgraph=True)
    for last_key in 3, 4, 5:  # from the second call on, the floats are symbolic
        is_unmasked = (torch.arange(8) <= last_key) & (torch.arange(8) != last_key - 2)
        expected = cann_bench.attention(q, k, v, mask=is_unmasked)
        torch.testing.assert_close(compiled(1.7e9 + last_key, (last_key - 2) / 10), expected)


def test_reading_a_dtype_runs_no_op_in_the_callers_modes():
    """Selective checkpointing pairs the ops of two runs, so the first must have no more than the second."""

    def score_mod(score, b, h, q, kv):
        assert (kv.short() * kv.char() + 41).dtype == torch.int16
        return score

    class ForbidOps(TorchDispatchMode):
        def __torch_dispatch__(self, op, *_):
            pytest.fail(f"{op} ran")

    with ForbidOps():
        Recording(torch.device("cpu"), score_mod)


def test_the_reference_computes_scores_in_float64():
    q, k, v = torch.randn(3, 1, 8, 1, 16)
    actual = reference.attention(q, k, v, score_mod=lambda s, b, h, q, kv: (s.float() / 0.3).tanh() * 0.3)[0]
    torch.testing.assert_close(actual, reference.attention(q, k, v, softcap=0.3)[0], rtol=0, atol=1e-14)


@parametrize_by_id(
    "function,message",
    {
        "cast": (lambda x: x.to(torch.float8_e4m3fn), "float8_e4m3fn: the supported dtypes are bool, uint8"),
        "captured": (lambda x: torch.ones(8, dtype=torch.complex64)[x], "complex64: the supported dtypes"),
        "reinterpreted": (lambda x: x.float().view(torch.int32), "cannot view a tensor as torch.int32"),
    },
)
def test_unsupported_dtypes_raise(function, message):
    q = torch.zeros(1, 8, 1, 16)
    with pytest.raises(NotImplementedError, match=message):
        cann_bench.attention(q, q, q, score_mod=lambda s, b, h, q, kv: s + function(kv).to(F32))


def make_chained_mask(term_count):
    return lambda b, h, q, kv: reduce(operator.or_, (kv == 3 * term for term in range(term_count)))


def test_a_mask_may_chain_400_terms(backend):
    check_attention(backend, "mask_mod", lambda _: make_chained_mask(400), TIMESTAMPS)


def test_a_score_may_chain_more_operations_than_the_recursion_limit(backend):
    def score_mod(score, b, h, q, kv):
        return reduce(operator.add, [kv] * 1100) % 7 * score

    check_attention(backend, "score_mod", lambda _: score_mod, TIMESTAMPS)


def test_too_many_operations_raise():
    q = torch.zeros(1, 8, 1, 16)
    with pytest.raises(ValueError, match=f"at most {MAX_INSTRUCTIONS} operations"):
        cann_bench.attention(q, q, q, mask_mod=make_chained_mask(MAX_INSTRUCTIONS // 3 + 1))
