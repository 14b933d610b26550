"""The accuracy rule accepts right results and rejects wrong ones."""

import pytest
import torch
from conformance.cases import BF16, F16, INF, NAN, parametrize_by_id, parametrize_dtype

from cann_bench import reference
from cann_bench.accuracy import compute_gradient_error, get_gradient_tolerance, measure_accuracy

narrow_dtypes = parametrize_by_id("dtype", {"f16": F16, "bf16": BF16})


def make_problem(dtype):
    """Return the float64 probabilities [S,T], values [T,E] and output [S,E] of one head."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 256, 1, 64).to(dtype) for _ in range(3))
    probs = (q.squeeze().double() @ k.squeeze().double().T / 8).softmax(-1)
    return probs, v.squeeze().double(), reference.attention(q, k, v)[0].squeeze()


def replace_max(exact, value):
    return torch.where(exact == exact.max(), value, exact)


@parametrize_dtype
def test_float32_arithmetic_passes(dtype):
    probs, v, exact = make_problem(dtype)
    assert measure_accuracy((probs.float() @ v.float()).to(dtype), exact).passed


@parametrize_dtype
@parametrize_by_id("is_p_rounded", {"precise": False, "rounded": True})
@parametrize_by_id(
    "corrupt",
    {
        "nan": lambda probs, v, exact: replace_max(exact, NAN),
        "inf": lambda probs, v, exact: replace_max(exact, INF),
        "one_element": lambda probs, v, exact: replace_max(exact, 0.0),
        "zeros": lambda probs, v, exact: 0 * exact,
        "one_percent": lambda probs, v, exact: 1.01 * exact,
        "last_key_lost": lambda probs, v, exact: probs[:, :-1] @ v[:-1],
        "rows_shifted": lambda probs, v, exact: exact.roll(1, 0),
    },
)
def test_wrong_results_fail(corrupt, is_p_rounded, dtype):
    probs, v, exact = make_problem(dtype)
    assert not measure_accuracy(corrupt(probs, v, exact).to(dtype), exact, is_p_rounded).passed


@narrow_dtypes
def test_rounded_probabilities_pass_only_with_is_p_rounded(dtype):
    probs, v, exact = make_problem(dtype)
    result = (probs.to(dtype).double() @ v).to(dtype)
    assert measure_accuracy(result, exact, is_p_rounded=True).passed
    assert not measure_accuracy(result, exact).passed


def test_tf32_fails():
    probs, v, exact = make_problem(F16)  # float16 has TF32's ten bits
    assert not measure_accuracy((probs.half().double() @ v).float(), exact).passed


@parametrize_dtype
def test_tiny_results(dtype):
    exact = torch.tensor([1.1, -0.3, 1e-5], dtype=torch.float64)
    assert measure_accuracy((exact + 3e-8).to(dtype), exact).passed
    assert not measure_accuracy((exact * 1.02).to(dtype), exact).passed


@parametrize_dtype
def test_an_all_zero_reference_must_match_exactly(dtype):
    exact = torch.zeros(5000, dtype=torch.float64)
    assert measure_accuracy(exact.to(dtype), exact).passed
    assert not measure_accuracy(exact.to(dtype).index_fill(0, torch.tensor(7), 1e-7), exact).passed


def test_the_statistics():
    exact = torch.tensor([1.0, 2.0, 4.0, 2.0**-12], dtype=torch.float64)
    accuracy = measure_accuracy(torch.tensor([1.0, 2.5, 4.0, 2.0**-11], dtype=F16), exact)
    assert (accuracy.mere, accuracy.mare, accuracy.mare_all) == pytest.approx((1.25 / 4, 0.25, 1.0), rel=1e-3)
    assert accuracy.l2 == pytest.approx(0.5 / 21**0.5)


@pytest.mark.parametrize("measure", [measure_accuracy, compute_gradient_error])
def test_shapes_never_broadcast(measure):
    with pytest.raises(ValueError, match="shape"):
        measure(torch.ones(1, 3), torch.ones(2, 3, dtype=torch.float64))


@parametrize_dtype
def test_gradient_limits(dtype):
    exact = make_problem(dtype)[2]
    assert compute_gradient_error(exact.to(dtype), exact) <= get_gradient_tolerance(dtype)
    assert compute_gradient_error((1.03 * exact).to(dtype), exact) > get_gradient_tolerance(dtype)
