"""Checks `score_mod` and `mask_mod` against the reference, on each back end."""

import math

import pytest
import torch
from conformance.cases import (
    BF16,
    F16,
    F32,
    NAN,
    PATH_CASES,
    UNCACHED_CASES,
    Case,
    Sizes,
    assert_gradients,
    parametrize_by_id,
)
from conformance.variants import MASK_MODS, SCORE_MODS
from torch.nn import functional

import cann_bench
from cann_bench import reference

MULTI_BLOCK_CASE = Case(150, 330, num_heads=4, num_kv_heads=2)


def make_call_with_mods(case, backend, mask=None, score=None):
    q_lens, kv_lens = case.get_lengths()
    sizes = Sizes(len(q_lens), case.num_heads, max(q_lens), max(kv_lens), case.dtype)
    factories = {"mask_mod": MASK_MODS.get(mask), "score_mod": SCORE_MODS.get(score)}
    return case.make_call(backend, **{name: make(sizes, backend.device) for name, make in factories.items() if make})


def get_captured_floats(function):
    cells = [cell.cell_contents for cell in function.__closure__ or ()]
    return [x for x in cells if isinstance(x, torch.Tensor) and x.is_floating_point()]


@pytest.fixture(autouse=True)
def run_reference_on_cpu(monkeypatch):
    """Copy captured tensors to the CPU for the reference, as `Call.exact` does with the other arguments."""
    original = reference.evaluate_broadcast

    def evaluate_on_cpu(text, integers, floats, captured, inputs):
        return original(text, integers, floats, [x.cpu() for x in captured], inputs)

    monkeypatch.setattr(reference, "evaluate_broadcast", evaluate_on_cpu)


@parametrize_by_id("case", PATH_CASES | {"multi-block": MULTI_BLOCK_CASE})
@pytest.mark.parametrize("mask", MASK_MODS)
def test_mask_mod_matches_reference(backend, case, mask):
    make_call_with_mods(case, backend, mask=mask).check_outputs()


@parametrize_by_id("case", PATH_CASES)
@pytest.mark.parametrize("score", SCORE_MODS)
def test_score_mod_matches_reference(backend, case, score):
    make_call_with_mods(case, backend, score=score).check_outputs()


@pytest.mark.parametrize("mask", MASK_MODS)
def test_gradients_with_mask_mod(backend, mask):
    make_call_with_mods(
        MULTI_BLOCK_CASE._replace(dtype=F32, batch_size=backend.select_value(2, 1)), backend, mask=mask
    ).check_gradients()


@parametrize_by_id("case", UNCACHED_CASES)
@pytest.mark.parametrize("score", SCORE_MODS)
def test_gradients_reach_captured_tensors(backend, case, score):
    call = make_call_with_mods(case._replace(dtype=F32, options=["softcap"]), backend, "window", score)
    parameters = [tensor.requires_grad_() for tensor in get_captured_floats(call["score_mod"])]
    call.check_gradients(through_lse=True)
    if parameters:
        out, exact = call.run(False), call.run_reference()[0]
        grad_out = torch.randn(out.shape)
        actual, expected = (dict(enumerate(torch.autograd.grad(x, parameters, grad_out.to(x)))) for x in (out, exact))
        assert_gradients(
            {i: x.cpu() for i, x in actual.items()}, {i: x.cpu().double() for i, x in expected.items()}, F32
        )


@parametrize_by_id(
    "case",
    {
        "all-options": Case(37, 170, ["softcap", "alibi", "mask_additive", "window", "sinks", "dropout"], num_heads=4),
        "offsets": Case(37, 170, ["offset_per_batch", "mask_padding"], BF16, rope_dim=16),
        "top-k": Case(5, (300, 70), ["causal"], page_size=16, top_k=150),
        "decode-gqa": Case(3, 700, num_heads=6, num_kv_heads=3),
    },
)
def test_mods_compose_with_other_options(backend, case):
    make_call_with_mods(case, backend, "documents", "relative").check_outputs()


@pytest.mark.parametrize("mask", ["window", "documents", "dense"])
def test_nonfinite_masked_keys_have_no_effect(backend, mask):
    call = make_call_with_mods(Case(20, 400, batch_size=1), backend, mask=mask)
    call = call.replace(k=call["k"].clone(), v=call["v"].clone())
    indices = (
        torch.zeros((), dtype=torch.long),
        torch.arange(2)[:, None, None],
        torch.arange(380, 400)[:, None],
        torch.arange(400),
    )
    masked_keys = (
        ~call["mask_mod"](*(x.to(backend.device) for x in indices)).expand(2, 20, 400).flatten(0, 1).any(0)
        if mask != "dense"
        else slice(128, 256)
    )
    expected, grads = call.run(False), call.check_gradients()
    call["k"][:, masked_keys], call["v"][:, masked_keys] = NAN, math.inf
    assert torch.equal(call.run(False), expected)
    torch.manual_seed(0)
    leaves = call.make_leaves()
    assert all(x.isfinite().all() for x in torch.autograd.grad(leaves[0].run(False).sum(), list(leaves[1].values())))
    assert not grads["v"][:, masked_keys].any()


@pytest.mark.backend("cpu")
@pytest.mark.parametrize("mask", ["causal", "prefix", "documents", "anticausal"])
def test_results_are_bitwise_equal_across_thread_counts(backend, set_threads, mask):
    call = make_call_with_mods(Case(700, 700, dtype=BF16, num_heads=3, head_dim=64), backend, mask, "relative")
    (table,) = (tensor.requires_grad_() for tensor in get_captured_floats(call["score_mod"]))
    results = []
    for thread_count in 1, 2, 7:
        set_threads(thread_count)
        with torch.no_grad():
            out = call.run(False)
        training_call, leaves = call.make_leaves()
        results.append([out, *torch.autograd.grad(training_call.run(False), [table, *leaves.values()], out)])
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 1e-3, -1e-5, 8.0, 17.3, -40.0, 100.0, 3e9, math.inf, -math.inf, NAN]
INTEGERS = [0, 1, -1, 2, -3, 7, 49, 63, 64, -98, 2**27 - 1, 2**31, -(2**31) - 5, 2**40 + 3, -(2**62)]
FLOAT_OPERATIONS = {
    "exponentials": lambda x, y: [x.exp(), x.exp2(), x.expm1(), x.sigmoid(), x.tanh(), x.clamp(-20, 20).sinh()],
    "logarithms": lambda x, y: [x.log(), x.log2(), x.log10(), x.log1p(), x.sqrt(), x.rsqrt(), functional.softplus(x)],
    "activations": lambda x, y: [
        x.clamp(-50, 50).sin(),
        x.clamp(-50, 50).cos(),
        x.double().erf(),  # on Arm, PyTorch's float32 one is inexact near 0
        functional.logsigmoid(x),
        functional.silu(x),
        x.relu(),
    ],
    "rounding": lambda x, y: [x.floor(), x.ceil(), x.round(), x.trunc(), x.clamp(-1e10, 1e10).nan_to_num().long()],
    "binary": lambda x, y: [
        x - y,
        x * y,
        x / y,
        torch.maximum(x, y),
        x.minimum(y),
        x <= y,
        x != y,
        x**2,
        x.abs() ** 0.5,
    ],
    "powers": lambda x, y: [x.nan_to_num(2.0).clamp(-3, 3) ** y.nan_to_num(2.0).clamp(-8, 8), 2**x],
}
INTEGER_OPERATIONS = {
    "division": lambda x, y: [x // (y | 1), x % (y | 1), x.fmod(y | 1), torch.div(x, y | 1, rounding_mode="trunc")],
    "bits": lambda x, y: [x & y, x | y, x ^ y, ~x, x << y, x >> y, x * y, (x - y).abs(), (x % 5) ** (y % 7)],
    "logic": lambda x, y: [
        (x > y) & ~(y > 0),
        torch.logical_xor(x, y),
        (x > 0) + 1,
        torch.where(x < y, x, 3),
        x.sign(),
    ],
}


def evaluate_in_kernel(backend, function, values):
    """Return each result of `function` for each pair of `values`, read from the LSE of rows that have one key."""
    count, device = len(values), backend.device
    values, q = values.to(device), torch.zeros(1, count * count, len(function(values, values)), 16, device=device)

    def score_mod(score, b, h, q, kv):
        results = function(values[q // count], values[q % count + kv])
        for head, result in enumerate(results):
            score = torch.where(h == head, result if values.is_floating_point() else result % 1000003, score)
        return score

    k = q[:, :1, :1]
    return cann_bench.attention(q, k, k, score_mod=score_mod, q_offset=0, return_lse=True)[1][0].cpu()


@parametrize_by_id("function", FLOAT_OPERATIONS)
def test_operations_on_floats(backend, function):
    values = torch.tensor(FLOATS)
    expected = torch.stack([x.float() for x in function(*torch.cartesian_prod(values, values).T)])
    expected[expected == math.inf] = NAN  # the LSE of an infinite score is NaN
    torch.testing.assert_close(
        evaluate_in_kernel(backend, function, values), expected, rtol=1e-5, atol=1e-30, equal_nan=True
    )


def test_float_remainders_and_integer_powers_are_exact(backend):
    def function(x, y):
        return [x % y, x.fmod(y), x // y, x.round().clamp(-10, 10) ** y.round().clamp(-1, 7)]

    values = torch.tensor([0.0, 1.0, 2.0, 3.0, 5.0, 10.0, 0.1, -0.1, -7.0, math.tau, 170049.0, -1e9, math.inf])
    expected = torch.stack(function(*torch.cartesian_prod(values, values).T))
    expected[expected == math.inf] = NAN
    torch.testing.assert_close(evaluate_in_kernel(backend, function, values), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@parametrize_by_id("function", INTEGER_OPERATIONS)
def test_operations_on_integers(backend, function, dtype):
    values = torch.tensor([n for n in INTEGERS if dtype == torch.int64 or abs(n) < 2**31], dtype=dtype)
    expected = torch.stack([(x % 1000003).float() for x in function(*torch.cartesian_prod(values, values).T)])
    assert torch.equal(evaluate_in_kernel(backend, function, values), expected)


def test_an_index_out_of_range_stays_in_bounds(backend):
    short_table, call = torch.ones(50, device=backend.device), Case(37, 170, dtype=F16).make_call(backend)
    for functions in (
        {"score_mod": lambda score, b, h, q, kv: score + short_table[kv * 10**9]},
        {"score_mod": lambda score, b, h, q, kv: score + short_table[kv - q]},
        {"mask_mod": lambda b, h, q, kv: short_table[kv] < 0},
        {"mask_mod": lambda b, h, q, kv: short_table[q] < 0},
        {"mask_mod": lambda b, h, q, kv: short_table[q - kv] > 0},
    ):
        if backend.name == "cpu":
            with pytest.raises(IndexError, match=r"out of range for its tensor of shape \[50\]"):
                call.replace(**functions).run()
        else:
            assert call.replace(**functions).run(False).isfinite().all()


def test_masked_pairs_may_index_out_of_range(backend):
    short_table = torch.randn(41, device=backend.device)
    functions = {"score_mod": lambda s, b, h, q, kv: s + short_table[q - kv]}
    Case(37, 170).make_call(backend, **functions, window_size=(40, 0)).check_outputs()
    Case(37, 170).make_call(backend, **functions, mask_mod=lambda b, h, q, kv: (q - kv) // 41 == 0).check_outputs()
    Case(100, 41).make_call(
        backend, mask_mod=lambda b, h, q, kv: short_table[q] >= short_table[kv], causal=True
    ).check_outputs()
    Case(41, 100).make_call(
        backend, mask_mod=lambda b, h, q, kv: short_table[q] >= short_table[kv], causal=True, q_offset=0
    ).check_outputs()


@pytest.mark.backend("cpu")
def test_dividing_by_zero_is_an_error(backend):
    with pytest.raises(ZeroDivisionError, match="divides an integer by zero"):
        Case().make_call(backend, mask_mod=lambda b, h, q, kv: q % kv == 0).run()
    sizes = torch.tensor([3, 4])
    Case().make_call(backend, mask_mod=lambda b, h, q, kv: kv % (sizes[h % 2] - 1) == 0).check_outputs()
