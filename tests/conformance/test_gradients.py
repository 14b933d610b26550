"""Compares gradients with those of float64 autograd."""

import pytest
import torch
from conformance.cases import (
    BF16,
    DTYPES,
    F32,
    INF,
    NAN,
    OPTIONS,
    UNCACHED_CASES,
    Case,
    add_required_options,
    assert_gradients,
    assert_same_bits,
    compute_gradients,
    parametrize_by_id,
    parametrize_dtype,
)

import cann_bench

COMBINED_OPTIONS = ["offset_zero", "scale", "softcap", "alibi_per_batch", "window_left", "causal", "sinks", "dropout"]


@parametrize_dtype
@parametrize_by_id(
    "case",
    {
        "default": Case(70, 150, batch_size=1, num_kv_heads=2),
        "decode": Case(1, 300, num_heads=4, num_kv_heads=2),
        "causal_rope": Case(37, 70, ["causal"], num_heads=6, num_kv_heads=2, rope_dim=8, head_dim_v=24),
        "varlen": Case((1, 0, 37, 5, 3), (130, 9, 37, 0, 2), ["causal"]),
    },
)
def test_gradients(backend, case, dtype):
    case._replace(dtype=dtype).make_call(backend).check_gradients()


@pytest.mark.parametrize("option", [name for name in OPTIONS if name != "window_single"])
def test_option(backend, option):
    dtypes = list(DTYPES.values())
    for dtype in backend.select_value(dtypes, [dtypes[list(OPTIONS).index(option) % 3]]):
        Case(*backend.select_value((37, 170), (19, 83)), add_required_options(option), dtype).make_call(
            backend
        ).check_gradients()


@parametrize_by_id("case", UNCACHED_CASES)
def test_all_options_together_and_through_the_lse(backend, case):
    options = COMBINED_OPTIONS + ([] if isinstance(case.q_len, tuple) else ["mask_additive"])
    case._replace(options=options, num_heads=4, num_kv_heads=2, rope_dim=8).make_call(backend).check_gradients(
        through_lse=True
    )


@parametrize_by_id(
    "case",
    {
        "odd": Case(5, 37, num_heads=9, num_kv_heads=3, head_dim=37, rope_dim=5, head_dim_v=3),
        "large_head_dim_v": Case(20, 20, head_dim=16, head_dim_v=130),
        "448": Case(3, 40, dtype=BF16, batch_size=1, num_heads=8, head_dim=448, rope_dim=64),
        "512_128": Case(3, 40, dtype=F32, batch_size=1, num_heads=8, head_dim=512, rope_dim=128),
        "more_queries": Case(150, 20, ["causal"], batch_size=1),
        "skipped_blocks": Case(200, 200, ["window"], batch_size=1, num_heads=1),
        "no_keys": Case(5, 0, ["sinks"]),
        "no_queries": Case(0, 5),
        "no_sequences": Case(batch_size=0),
    },
)
def test_shapes(backend, case):
    call, leaves = case.make_call(backend).make_leaves()
    if case.batch_size > 0:
        call.check_gradients(through_lse=True)
    else:  # the reference's result is then a constant
        call.run()[0].sum().backward()
        assert all(leaf.grad.shape == leaf.shape for leaf in leaves.values())


@pytest.mark.backend("cpu")
@parametrize_by_id("options", {"full": [], "causal": ["causal"], "documents": ["mask_documents"]})
def test_lengths_around_tile_boundaries(backend, options):
    for q_len in 2, 15, 16, 17, 64, 65, 300:
        for kv_len in 17, 63, 64, 65, 129, 700:
            Case(q_len, kv_len, options, F32, batch_size=1, num_kv_heads=2).make_call(backend).check_gradients()
    Case(20, 70, options, batch_size=1, head_dim=1024).make_call(backend).check_gradients()


@pytest.mark.parametrize(
    "shape",
    [(), (83,), (19, 1), (4, 1, 1), (2, 1, 1, 83), (19, 83), (1, 4, 19, 83), (2, 1, 19, 83), (2, 4, 19, 1)],
    ids=str,
)
def test_broadcast_masks(backend, shape):
    """The loss includes the LSE, because a bias that is constant along a row does not change the output."""
    case = Case(options=["sinks"], dtype=F32, num_heads=4, num_kv_heads=2)
    case.make_call(backend, mask=torch.randn(shape)).check_gradients(through_lse=True)


def test_gradients_of_the_lse_only(backend):
    call = Case(options=["causal", "sinks"]).make_call(backend)
    (call, leaves), (reference_call, reference_leaves) = call.make_leaves(), call.make_leaves(torch.float64)
    del reference_leaves["v"]
    grad_outputs = [torch.randn(2, 2, 19)]
    grads = compute_gradients(call.run()[1:], grad_outputs, leaves)
    assert not grads.pop("v").any()
    assert_gradients(
        grads, compute_gradients(reference_call.run_reference()[1:], grad_outputs, reference_leaves), call["q"].dtype
    )


@parametrize_by_id("layout", {"BSND": "BSND", "BNSD": "BNSD"})
@parametrize_by_id("is_v_shared", {"v_is_k": True, "separate_v": False})
def test_mla(backend, is_v_shared, layout):
    call = Case(9, 40, ["causal"], num_heads=4, num_kv_heads=2, rope_dim=16).make_call(backend)
    (call, leaves), (reference_call, reference_leaves) = call.make_leaves(), call.make_leaves(torch.float64)
    if is_v_shared:
        call["v"], reference_call["v"] = call["k"], reference_call["k"]
        del leaves["v"], reference_leaves["v"]
    axes = (1, 2) if layout == "BNSD" else (1, 1)
    tensors = [call[name].transpose(*axes) for name in ("q", "q_rope", "k", "k_rope", "v")]
    y = torch.ops.cann_bench.mla(*tensors, 2, -1.0, layout, True).transpose(*axes)
    grad_outputs = [torch.randn(y.shape).to(y.dtype)]
    expected = compute_gradients(reference_call.run_reference()[:1], grad_outputs, reference_leaves)
    assert_gradients(compute_gradients([y], grad_outputs, leaves), expected, y.dtype)


def test_mha_with_one_tensor_as_q_k_and_v(backend):
    call = Case(40, 40, ["causal"], num_kv_heads=2).make_call(backend, softmax_scale=0.05)
    x, reference_x = call["q"].requires_grad_(), call["q"].detach().cpu().double().requires_grad_()
    reference_call = call.replace()
    reference_call.update(q=reference_x, k=reference_x, v=reference_x)
    grad_outputs = [torch.randn(x.shape).to(x.dtype)]
    grads = compute_gradients([cann_bench.mha(x, x, x, 0.05, True)], grad_outputs, {"x": x})
    assert_gradients(
        grads, compute_gradients(reference_call.run_reference()[:1], grad_outputs, {"x": reference_x}), x.dtype
    )


@parametrize_dtype
def test_masked_rows_and_keys_get_zero_gradients(backend, dtype):
    bias = torch.randn(19, 83)
    bias[4] = bias[:, 70:] = -INF
    grads = (
        Case(dtype=dtype)
        .make_call(backend, mask=bias, sinks=torch.tensor([-INF, 1.0]))
        .check_gradients(through_lse=True)
    )
    assert not grads["q"][:, 4].any() and not grads["mask"][4].any()
    assert not grads["k"][:, 70:].any() and not grads["v"][:, 70:].any()


@parametrize_by_id("dtype", {"bf16": BF16, "f32": F32})
def test_rows_fully_masked_with_finfo_min(backend, dtype):
    """A fully masked row has uniform probabilities, although its LSE is so large that it absorbs `log(row_sum)`."""
    mask = torch.zeros(19, 83, dtype=dtype).masked_fill(torch.rand(19, 83) < 0.3, torch.finfo(dtype).min)
    mask[::3] = torch.finfo(dtype).min
    call = Case(dtype=dtype).make_call(backend, mask=mask)
    call.check_outputs()
    call.check_gradients()


def test_large_negative_scores(backend):
    """A tile's padding columns have the score 0, for which `exp(0 - lse)` overflows."""
    Case(dtype=F32).make_call(backend, mask=torch.full((83,), -120.0)).check_gradients()


def test_single_unmasked_key_gives_a_gradient_only_to_its_value(backend):
    call, leaves = Case(20, 20, ["window_single"], F32, num_heads=1).make_call(backend).make_leaves()
    grad_outputs = torch.randn(2, 20, 1, 32, device=backend.device)
    expected = {"q": torch.zeros_like(grad_outputs), "k": torch.zeros_like(grad_outputs), "v": grad_outputs}
    torch.testing.assert_close(compute_gradients(call.run()[:1], [grad_outputs], leaves), expected)


def test_nan_does_not_propagate_to_other_sequences(backend):
    call, leaves = Case((20, 20), (30, 30)).make_call(backend).make_leaves()
    grad_outputs = torch.randn(40, 2, 32)
    expected = compute_gradients(call.run()[:1], [grad_outputs], leaves)
    for tensor in *leaves.values(), grad_outputs:
        tensor.detach()[len(tensor) // 2 :] = NAN
    for name, grad in compute_gradients(call.run()[:1], [grad_outputs], leaves).items():
        assert_same_bits(grad.chunk(2)[0], expected[name].chunk(2)[0])


@parametrize_by_id(
    "make_view",
    {
        "expanded": lambda grad: grad.flatten()[0].expand_as(grad),
        "reversed_axes": lambda grad: grad.transpose(0, -1).contiguous().transpose(0, -1),
        "stride_2": lambda grad: grad.repeat_interleave(2, -1)[..., ::2],
    },
)
def test_strided_grad_outputs(backend, make_view):
    call = Case(dtype=F32).make_call(backend)
    (call, leaves), (reference_call, reference_leaves) = call.make_leaves(), call.make_leaves(torch.float64)
    results = call.run()
    grad_outputs = [make_view(torch.randn_like(result)) for result in results]
    expected = compute_gradients(reference_call.run_reference(), grad_outputs, reference_leaves)
    assert_gradients(compute_gradients(results, grad_outputs, leaves), expected, F32)


@parametrize_by_id(
    "case",
    {"dense": Case(70, 150, ["mask_per_key", "sinks", "dropout"], num_heads=4), "varlen": UNCACHED_CASES["varlen"]},
)
def test_gradients_are_deterministic(backend, case):
    call, leaves = case._replace(dtype=F32).make_call(backend).make_leaves()
    grad_outputs = [torch.randn(call["q"].shape)]
    assert_same_bits(*(compute_gradients(call.run()[:1], grad_outputs, leaves) for _ in range(2)))


@pytest.mark.parametrize("name", ["q", "k", "v", "k_rope", "mask", "sinks"])
def test_only_one_input_requires_a_gradient(backend, name):
    call = Case(5, 20, ["mask_per_head", "sinks"], rope_dim=8).make_call(backend)
    grad_outputs = [torch.randn(call["q"].shape)]
    all_leaves_call, leaves = call.make_leaves()
    leaf = {name: leaves[name]}
    expected = compute_gradients(all_leaves_call.run()[:1], grad_outputs, leaf)
    torch.testing.assert_close(compute_gradients(call.replace(**leaf).run()[:1], grad_outputs, leaf), expected)


def test_training_and_inference_give_the_same_result(backend):
    call = Case(options=["causal"]).make_call(backend)
    assert_same_bits(call.make_leaves()[0].run(), call.run())


@pytest.mark.parametrize("name", ["q", "k_cache", "v_cache"])
def test_backward_through_a_cache_raises(backend, name):
    call = Case(1, 20, page_size=16).make_call(backend)
    call[name].requires_grad_()
    out, _ = call.run()
    with pytest.raises(NotImplementedError, match="cache"):
        out.sum().backward()


@pytest.mark.parametrize("options", [["mask_additive"], ["mask_rows"], [*COMBINED_OPTIONS, "mask_per_head"]])
def test_second_derivatives(backend, options):
    def differentiate_penalty(results, leaves):
        loss = results[0].sin().sum() + results[1].nan_to_num(neginf=0.0).cos().sum()
        grads = torch.autograd.grad(loss, list(leaves.values()), create_graph=True)
        penalty = sum(grad.square().sum() for grad in grads)
        return dict(zip(leaves, torch.autograd.grad(penalty, list(leaves.values())), strict=True))

    call = Case(5, 20, options, dtype=F32).make_call(backend)
    (call, leaves), (reference_call, reference_leaves) = call.make_leaves(), call.make_leaves(torch.float64)
    expected = differentiate_penalty(reference_call.run_reference(), reference_leaves)
    assert_gradients(differentiate_penalty(call.run(), leaves), expected, F32)


def test_varlen_second_derivative_raises(backend):
    q = torch.randn(5, 2, 16, device=backend.device, requires_grad=True)
    cu_seqlens = torch.tensor([0, 2, 5], dtype=torch.int32, device=backend.device)
    (grad,) = torch.autograd.grad(
        cann_bench.varlen_attention(q, q, q, cu_seqlens, cu_seqlens).sum(), q, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="second derivative"):
        grad.sum().backward()


def test_modifying_an_input_before_the_backward_pass_raises(backend):
    call = Case(3, 3, num_kv_heads=2).make_call(backend)
    out, _ = call.replace(q=call["q"].clone().requires_grad_()).run()
    call.replace(k=call["q"], out=call["k"]).run()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.backend("cpu")
@pytest.mark.parametrize("q_len", [1, 7, 40])
def test_backward_recomputes_large_scores_exactly(backend, q_len):
    """Each row's softmax is one-hot, so the gradient of `v` is exact."""
    q, k = 1e4 * torch.randn(1, q_len, 1, 64), 1e4 * torch.randn(1, 40, 1, 64)
    v = torch.randn(1, 40, 1, 8, requires_grad=True)
    (grad,) = torch.autograd.grad(cann_bench.attention(q, k, v).sum(), v)
    argmax_keys = (q[0, :, 0].double() @ k[0, :, 0].double().T).argmax(1)
    torch.testing.assert_close(grad[0, :, 0, 0], argmax_keys.bincount(minlength=40).float())
