"""Checks the gradients of captured tensors and of `alibi_slopes`."""

import io
import math

import pytest
import torch
from conformance.cases import BF16, F32, INF, NAN, Case, parametrize_by_id
from torch.utils.flop_counter import FlopCounterMode

import cann_bench
from cann_bench import accuracy
from cann_bench.integrations import flash_attn
from cann_bench.spec import exact_sums


def make_inputs(batch=2, q_len=20, kv_len=40, heads=2):
    return [torch.randn(batch, length, heads, 16) for length in (q_len, kv_len, kv_len)]


def compute_float64_attention(q, k, v, score_mod, q_offset):
    scores = torch.einsum("bsnd,btnd->bnst", q.double(), k.double()) / math.sqrt(q.shape[-1])
    b, h, i, j = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    return torch.einsum("bnst,btnd->bsnd", score_mod(scores, b, h, i + q_offset, j).softmax(-1), v.double())


def compute_gradient(backend, make_score_mod, parameter, inputs, grad_out, **options):
    """Return the gradient of `parameter` through the function `make_score_mod(parameter)`."""
    leaf = parameter.to(backend.device, copy=True).requires_grad_()
    out = cann_bench.attention(*(x.to(backend.device) for x in inputs), score_mod=make_score_mod(leaf), **options)
    return torch.autograd.grad(out, leaf, grad_out.to(out))[0].cpu()


def compute_actual_and_expected(backend, make_score_mod, parameter, inputs, grad_out, q_offset=0):
    leaf = parameter.double().requires_grad_()
    (expected,) = torch.autograd.grad(
        compute_float64_attention(*inputs, make_score_mod(leaf), q_offset), leaf, grad_out.double()
    )
    return compute_gradient(backend, make_score_mod, parameter, inputs, grad_out, q_offset=q_offset), expected


def assert_float32_accuracy(actual, expected):
    assert (actual.double() - expected).norm() <= accuracy.get_gradient_tolerance(F32) * expected.norm()


def test_a_large_sum_does_not_wrap(backend):
    q_len, kv_len, distance_scale = backend.select_value((1024, 8192, 1), (64, 512, 64))
    q, k = torch.zeros(1, q_len, 1, 8), torch.zeros(1, kv_len, 1, 8)
    v = (torch.arange(kv_len) / kv_len).view(1, -1, 1, 1).repeat(1, 1, 1, 8)

    def make_score_mod(weight):
        return lambda score, b, h, i, j: score - weight[h] * ((i - j) * distance_scale) ** 2

    actual = compute_gradient(backend, make_score_mod, torch.zeros(1), (q, k, v), torch.ones_like(q), q_offset=0)
    # The probabilities are uniform, so the gradient is a covariance over the keys, summed over the queries.
    values, keys = v[0, :, 0, 0].double(), torch.arange(kv_len).double()
    squares = sum(((i - keys) * distance_scale) ** 2 for i in range(q_len))
    expected = -8 * ((values - values.mean()) * squares).mean()
    assert expected < -(2**35)
    assert_float32_accuracy(actual, expected)


@pytest.mark.parametrize("ticks_per_millisecond", [1, 1000])
def test_a_function_may_have_a_large_derivative(backend, ticks_per_millisecond):
    inputs, milliseconds = make_inputs(q_len=40), 1_700_000_000_000 + torch.arange(40) * 864_000_000

    def make_score_mod(rate):
        times = milliseconds.to(rate.device) * ticks_per_millisecond
        return lambda score, b, h, i, j: score - rate[h] * (times[i] - times[j]).abs()

    rates, grad_out = torch.full((2,), 1e-10 / ticks_per_millisecond), torch.randn_like(inputs[0])
    assert_float32_accuracy(*compute_actual_and_expected(backend, make_score_mod, rates, inputs, grad_out))


def make_key_bias(bias):
    return lambda score, b, h, i, j: score + bias[b, j]


def make_pair_bias(bias):
    return lambda score, b, h, i, j: score + bias[b, h, i, j]


PER_SAMPLE_BIASES = {"per-key": (make_key_bias, (2, 40)), "per-pair": (make_pair_bias, (2, 2, 20, 40))}


@parametrize_by_id(("make_score_mod", "shape"), PER_SAMPLE_BIASES)
@pytest.mark.parametrize("loss_scales", [(1.0, 1e-16), (1e-36, 1e-36), (1e35, 1e-33)], ids=str)
def test_each_element_has_the_range_of_float32(backend, make_score_mod, shape, loss_scales):
    inputs = make_inputs()
    grad_out = torch.randn_like(inputs[0]) * torch.tensor(loss_scales).view(2, 1, 1, 1)
    actual, expected = compute_actual_and_expected(backend, make_score_mod, torch.randn(shape), inputs, grad_out)
    for sample in range(2):
        assert_float32_accuracy(actual[sample], expected[sample])


@parametrize_by_id(("make_score_mod", "shape"), PER_SAMPLE_BIASES)
def test_nan_reaches_only_its_own_elements(backend, make_score_mod, shape):
    inputs, bias, grad_out = make_inputs(), torch.randn(shape), torch.randn(2, 20, 2, 16)
    finite = compute_gradient(backend, make_score_mod, bias, inputs, grad_out, q_offset=0)
    grad_out[0] = NAN
    actual = compute_gradient(backend, make_score_mod, bias, inputs, grad_out, q_offset=0)
    assert actual[0].isnan().all()
    assert torch.equal(actual[1], finite[1])


def test_an_infinite_derivative_gives_an_infinite_gradient(backend):
    def make_score_mod(bias):
        return lambda score, b, h, i, j: score + bias[j].sqrt()

    inputs, bias = make_inputs(q_len=1, heads=1), (torch.arange(40) % 2).float()
    actual, expected = compute_actual_and_expected(backend, make_score_mod, bias, inputs, torch.randn(2, 1, 1, 16))
    assert {"inf", "-inf", "nan"} <= set(map(str, expected.tolist()))
    torch.testing.assert_close(actual, expected.float(), equal_nan=True)


@parametrize_by_id(
    ("make_score_mod", "shape", "q_offset"),
    {
        "shared-by-batch": (lambda bias: lambda score, b, h, i, j: score + bias[h, i, j], (2, 20, 40), 0),
        "loaded-twice": (lambda bias: lambda s, b, h, i, j: s * bias[b, h, i, j] + bias[b, h, i, j], (2, 2, 20, 40), 0),
        "negative-positions": (make_pair_bias, (2, 2, 10, 40), -10),
    },
)
def test_pairs_may_share_an_element_of_a_large_bias(backend, make_score_mod, shape, q_offset):
    inputs, bias, grad_out = make_inputs(), torch.randn(shape), torch.randn(2, 20, 2, 16)
    assert_float32_accuracy(*compute_actual_and_expected(backend, make_score_mod, bias, inputs, grad_out, q_offset))


@pytest.mark.parametrize("term_count", [2, 2**7, 2**7 + 1, 2**20, 2**28, 2**39, 2**47])
def test_limbs_hold_the_largest_sum_at_every_exponent(term_count):
    bits = (torch.arange(255)[:, None] << 23 | torch.tensor([1, 0x2AAAAB, 0x7FFFFF])).flatten()
    limbs = exact_sums.allocate_limbs(exact_sums.count_limbs(term_count), bits)
    limb_bits = exact_sums.get_limb_bits(limbs)
    limb, high, low = exact_sums.split_magnitude(bits >> 23, bits & 0x7FFFFF, limb_bits)
    assert int(max(high.max(), low.max())) * term_count < 2**63
    limbs[limb, torch.arange(len(bits))] += high
    limbs[limb - 1, torch.arange(len(bits))] += low
    actual = torch.zeros(len(bits))
    exact_sums.add_limbs(actual, limbs)
    tolerance = 0 if term_count <= 2**39 else 2.0**-limb_bits
    torch.testing.assert_close(actual, bits.int().view(F32), rtol=tolerance, atol=0)


@parametrize_by_id(
    "case",
    {
        "per-head": Case(20, 70, ["alibi", "causal"], F32),
        "per-sequence": Case(20, 70, ["alibi_per_batch", "softcap", "mask_bool", "offset_per_batch"], BF16),
        "packed": Case((9, 0, 20), (30, 4, 20), ["alibi_per_batch", "dropout"], F32),
    },
)
def test_alibi_slopes_get_a_gradient(backend, case):
    assert case.make_call(backend).check_gradients(through_lse=True)["alibi_slopes"].any()


def test_alibi_slopes_get_a_gradient_through_score_mod(backend):
    call = Case(20, 70, ["alibi"], F32).make_call(backend, score_mod=lambda score, b, h, i, j: score.tanh() * 3)
    assert call.check_gradients()["alibi_slopes"].all()


def test_flash_attn_differentiates_its_shifted_lse_by_alibi_slopes():
    (q, k, v), slopes = make_inputs(), torch.tensor([0.1, 0.2], requires_grad=True)
    _, lse, _ = flash_attn.flash_attn_func(q, k, v, causal=True, alibi_slopes=slopes, return_attn_probs=True)
    keys = torch.arange(40)
    scores = torch.einsum("bsnd,btnd->bnst", q, k).double() / 4 + slopes.view(2, 1, 1) * keys
    expected_lse = scores.masked_fill(keys > torch.arange(20, 40)[:, None], -INF).logsumexp(-1)
    assert_float32_accuracy(*(torch.autograd.grad(x.sum(), slopes)[0] for x in (lse, expected_lse)))


class LearnedAttention(torch.nn.Module):
    """Only `slopes`, `bias` and `rounded` have a path to the result that autograd can follow."""

    def __init__(self):
        super().__init__()
        for name in "slopes", "bias", "rounded", "unused", "compared", "detached", "in_mask":
            self.register_parameter(name, torch.nn.Parameter(torch.rand(2)))

    def forward(self, q, k, v):
        def score_mod(score, b, h, i, j):
            _ = self.unused[h] * 2
            scale = self.detached[h].detach() + (self.compared[h] > 0.5) + self.rounded[h].floor()
            return score * scale + self.bias[h] * (j % 3)

        def mask_mod(b, h, i, j):
            return j <= i + self.in_mask[h]

        return cann_bench.attention(q, k, v, alibi_slopes=self.slopes, score_mod=score_mod, mask_mod=mask_mod)


def compute_parameter_gradients(module, out, **options):
    names, parameters = zip(*module.named_parameters(), strict=True)
    return dict(
        zip(names, torch.autograd.grad(out.square().sum(), parameters, allow_unused=True, **options), strict=True)
    )


def test_unused_parameters_get_no_gradient(backend):
    module, inputs = LearnedAttention().to(backend.device), [x.to(backend.device) for x in make_inputs()]
    grads = compute_parameter_gradients(module, module(*inputs))
    nonzero = {name: bool(grad.any()) for name, grad in grads.items() if grad is not None}
    assert nonzero == {"slopes": True, "bias": True, "rounded": False}


def test_unused_parameters_get_no_second_derivative():
    module = LearnedAttention()
    grads = compute_parameter_gradients(module, module(*make_inputs()), create_graph=True)
    second_grads = compute_parameter_gradients(module, grads["slopes"])
    assert {name for name, grad in second_grads.items() if grad is not None} == {"slopes", "bias", "rounded"}


@pytest.mark.parametrize("dispatch_path", ["compile", "export", "dispatch_mode"])
def test_every_dispatch_path_gives_the_eager_gradients(dispatch_path):
    module, inputs = LearnedAttention(), make_inputs()
    traced = module
    if dispatch_path == "compile":
        out = torch.compile(module, fullgraph=True, backend="aot_eager")(*inputs)
    elif dispatch_path == "export":
        torch.export.save(torch.export.export(module, tuple(inputs)), file := io.BytesIO())
        traced = torch.export.load(io.BytesIO(file.getvalue())).module()
        out = traced(*inputs)
    else:
        with FlopCounterMode(display=False):
            out = module(*inputs)
    actual = compute_parameter_gradients(traced, out)
    torch.testing.assert_close(actual, compute_parameter_gradients(module, module(*inputs)))


def test_alibi_slopes_alone_get_a_compiled_gradient():
    (q, k, v), slopes = make_inputs(), torch.rand(2, 2, dtype=BF16, requires_grad=True)

    def compute_loss(slopes):
        return cann_bench.attention(q, k, v, alibi_slopes=slopes).square().sum()

    compiled = torch.compile(compute_loss, fullgraph=True, dynamic=True, backend="aot_eager")
    (expected,) = torch.autograd.grad(compute_loss(slopes), slopes)
    assert torch.equal(torch.autograd.grad(compiled(slopes), slopes)[0], expected)
    assert torch.equal(torch.func.grad(compute_loss)(slopes), expected)
