"""`scaled_dot_product_attention` has the semantics of PyTorch's."""

import inspect

import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, bias, sdpa_kernel

from cann_bench import accuracy, reference
from cann_bench import scaled_dot_product_attention as sdpa

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(scope="module")
def op_info():
    from torch.testing._internal.common_methods_invocations import op_db

    return next(op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")


def run_pytorch_sdpa(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    """Return the output of PyTorch's math kernel, with our dropout mask, since the two generators differ."""
    if dropout_p == 0:
        with sdpa_kernel(SDPBackend.MATH):
            return functional.scaled_dot_product_attention(q, k, v, attn_mask, is_causal=is_causal, **options)
    identity = torch.eye(k.shape[-2], dtype=v.dtype).expand(*v.shape[:-1], -1)
    probs = run_pytorch_sdpa(q, k, identity, attn_mask, is_causal=is_causal, **options)
    return (probs * compute_dropout_factors(probs.shape, dropout_p)) @ v


def compute_dropout_factors(shape, dropout_p):
    """Return our dropout factors, as the output of uniform attention over one-hot values."""
    batch, heads, queries, keys = (1, *shape)[-4:]
    q, k = torch.zeros(batch, queries, heads, 1), torch.zeros(batch, keys, heads, 1)
    one_hot = torch.eye(keys)[:, None].expand(batch, keys, heads, keys)
    return keys * reference.attention(q, k, one_hot, dropout_p=dropout_p)[0].transpose(1, 2).reshape(shape)


def assert_matches_pytorch(q, k, v, attn_mask=None, is_saturated=False, **options):
    """Compare the output, with and without autograd, and the gradients with PyTorch's in float64.

    Where a softmax is saturated, the scores' gradients are the difference of two nearly equal terms, one of which
    a fused kernel takes from its rounded result. No relative bound holds for them, so only the value's is checked.
    """
    inputs_with_grad = [t.detach().requires_grad_(t.is_floating_point()) for t in (q, k, v, attn_mask) if t is not None]
    exact = [t.detach().double().requires_grad_() if t.requires_grad else t for t in inputs_with_grad]

    def run_seeded(function, inputs):
        torch.manual_seed(1)
        return function(*inputs, **options)

    out, expected = run_seeded(sdpa, inputs_with_grad), run_seeded(run_pytorch_sdpa, exact)
    assert out.dtype == q.dtype
    assert accuracy.measure_accuracy(out, expected, is_p_rounded=True).passed
    with torch.no_grad():
        assert accuracy.measure_accuracy(run_seeded(sdpa, inputs_with_grad), expected, is_p_rounded=True).passed

    grad_out = torch.randn_like(out)
    out.backward(grad_out)
    expected.backward(grad_out.double())
    for actual_value, expected_value in zip(inputs_with_grad, exact, strict=True):
        if actual_value is inputs_with_grad[2] if is_saturated else actual_value.requires_grad:
            assert accuracy.compute_gradient_error(
                actual_value.grad, expected_value.grad
            ) <= accuracy.get_gradient_tolerance(q.dtype)


@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
def test_pytorchs_own_samples(op_info, dtype, dropout):
    samples = [s for s in op_info.sample_inputs("cpu", dtype) if (s.kwargs["dropout_p"] > 0) == dropout]
    assert len(samples) >= 12
    for sample in samples:
        inputs = sample.input, *sample.args
        assert_matches_pytorch(
            *inputs, is_saturated=True, **sample.kwargs
        )  # drawn from [-9, 9], so scores are tens apart
        assert_matches_pytorch(*(t / t.std() for t in inputs), **sample.kwargs)


def test_float64_is_rejected(op_info):
    for sample in op_info.sample_inputs("cpu", torch.float64):
        with pytest.raises(TypeError, match=r"query must have dtype .* got torch\.float64"):
            sdpa(sample.input, *sample.args, **sample.kwargs)


def test_the_signature_is_pytorchs():
    schema = torch.ops.aten.scaled_dot_product_attention.default._schema
    expected_value = [
        (a.name, a.default_value if a.has_default_value() else ..., a.kwarg_only) for a in schema.arguments
    ]
    actual_value = [
        (p.name, ... if p.default is p.empty else p.default, p.kind == p.KEYWORD_ONLY)
        for p in inspect.signature(sdpa).parameters.values()
    ]
    assert actual_value == expected_value


@pytest.mark.parametrize(
    ("q", "k", "v", "mask", "enable_gqa"),
    [
        ((), (), (), (), False),
        ((3,), (), (3,), (3,), False),
        ((2, 3), (2, 1), (2, 1), (2, 1), False),
        ((2, 1), (2, 3), (1, 3), (3,), False),
        ((1, 3), (2, 3), (2, 3), (2, 3), False),
        ((2, 3), (1, 3), (3,), (1, 1), False),
        ((2, 3, 4), (2, 3, 1), (2, 3, 1), (2, 1, 1), False),
        ((2, 1, 4), (1, 3, 4), (3, 1), (3, 4), False),
        ((2, 6), (2, 2), (2, 2), (6,), True),
        ((2, 6), (2, 2), (2, 3), (), True),
        ((2, 6), (2, 1), (1, 3), (), True),
        ((6,), (3,), (3,), (6,), True),
        ((2, 3, 4), (2, 3, 2), (2, 3, 2), (), True),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", ["causal", "bool", "additive"])
def test_leading_axes(q, k, v, mask, enable_gqa, kind):
    scores = torch.randn(*mask, 5, 7)
    options = {"causal": {"is_causal": True}, "bool": {"attn_mask": scores > -0.5}, "additive": {"attn_mask": scores}}
    inputs = torch.randn(*q, 5, 8), torch.randn(*k, 7, 8), torch.randn(*v, 7, 4)
    assert_matches_pytorch(*inputs, enable_gqa=enable_gqa, **options[kind])


@pytest.mark.parametrize("scale", [0.3, -0.3, 2])
def test_scale(scale):
    assert_matches_pytorch(*torch.randn(3, 2, 2, 9, 8), scale=scale)


@pytest.mark.parametrize(("queries", "expected"), [(2, [0.0, 0.5]), (4, [0.0, 0.5, 1.0, 1.0])])
def test_causality_starts_at_the_top_left(queries, expected):
    out = sdpa(torch.zeros(queries, 1), torch.zeros(3, 1), torch.arange(3.0)[:, None], is_causal=True)
    assert out[:, 0].tolist() == pytest.approx(expected)


def test_a_mask_combines_with_causality():
    (q, k, v), mask = torch.randn(3, 1, 2, 6, 8), torch.rand(6, 6) > 0.3
    torch.testing.assert_close(sdpa(q, k, v, mask, is_causal=True), run_pytorch_sdpa(q, k, v, mask.tril()))


@pytest.mark.parametrize("make_bias", [bias.causal_upper_left, bias.causal_lower_right])
def test_causal_bias(make_bias):
    q, (k, v) = torch.randn(1, 2, 3, 8), torch.randn(2, 1, 2, 7, 8)
    torch.testing.assert_close(
        sdpa(q, k, v, make_bias(3, 7)), functional.scaled_dot_product_attention(q, k, v, make_bias(3, 7))
    )


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)], ids=str)
def test_empty_axes(shape):
    batch, heads, queries, keys = shape
    q, (k, v) = torch.randn(batch, heads, queries, 8), torch.randn(2, batch, heads, keys, 8)
    assert torch.equal(sdpa(q, k, v), torch.zeros_like(q))
    assert torch.equal(sdpa(q[None], k[None], v[None]), torch.zeros_like(q[None]))


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "fused"])
def test_the_result_has_pytorchs_strides(layout, requires_grad):
    q, k, v = {
        "contiguous": torch.randn(3, 2, 4, 5, 8),
        "transposed": torch.randn(3, 2, 5, 4, 8).transpose(2, 3),
        "fused": torch.randn(2, 5, 3, 4, 8).permute(2, 0, 3, 1, 4),
    }[layout].requires_grad_(requires_grad)
    mask = torch.randn(2, 4, 5, 5)
    assert sdpa(q, k, v, mask).stride() == functional.scaled_dot_product_attention(q, k, v, mask).stride()
    assert_matches_pytorch(q, k, v, mask)


X = torch.zeros(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"key": None}, TypeError, "key must be a tensor"),
        ({"value": X.numpy()}, TypeError, "value must be a tensor"),
        ({"attn_mask": True}, TypeError, "attn_mask must be a tensor"),
        ({"query": X.to_sparse()}, TypeError, "query must be a dense tensor"),
        ({"query": X[0, 0, 0]}, ValueError, "query must have at least 2 dimensions"),
        ({"key": X.half()}, TypeError, "key must have dtype torch.float32"),
        ({"key": X[:, :2], "value": X[:, :2]}, ValueError, "enable_gqa=True"),
        ({"key": X[:, :3], "value": X[:, :3], "enable_gqa": True}, ValueError, "multiple of key's 3"),
        ({"key": torch.zeros(3, 4, 5, 8)}, ValueError, "must broadcast"),
        ({"value": X[:, :, :4]}, ValueError, "value has key length 4"),
        ({"attn_mask": torch.zeros(5, 6)}, ValueError, "attn_mask must broadcast"),
        ({"query": X[0], "attn_mask": torch.zeros(3, 1, 5, 5)}, ValueError, "attn_mask must broadcast"),
        ({"attn_mask": torch.zeros(5, 5, dtype=torch.int64)}, TypeError, "attn_mask must have dtype"),
        ({"attn_mask": bias.causal_upper_left(5, 5), "is_causal": True}, ValueError, "is_causal must be False"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be"),
        ({"scale": "auto"}, TypeError, "scale must be a number"),
        ({"is_causal": "yes"}, TypeError, "is_causal must be a bool"),
    ],
)
def test_invalid_calls(changes, error, message):
    with pytest.raises(error, match=message):
        sdpa(**{"query": X, "key": X, "value": X} | changes)


def test_a_0d_tensor_is_accepted_as_a_scalar():
    q, k, v = torch.randn(3, 1, 2, 3, 4)
    options = {"scale": torch.tensor(0.3), "dropout_p": torch.tensor(0.0)}
    expected = functional.scaled_dot_product_attention(q, k, v, **options)
    torch.testing.assert_close(sdpa(q, k, v, **options), expected)
