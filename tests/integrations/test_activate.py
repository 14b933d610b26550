"""PyTorch's own attention while `activate` is active, against itself in float64."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, activate_flash_attention_impl, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import cann_bench
from cann_bench import reference
from cann_bench.integrations.pytorch.kernels import OVERRIDES

pytestmark = pytest.mark.filterwarnings("error:(?s).*Overriding", "ignore:.*nested tensors is in prototype")

PADDING = torch.arange(9) >= torch.tensor([[9], [4], [7]])
CAUSAL = torch.ones(9, 9, dtype=torch.bool).triu(1)


@pytest.fixture
def active():
    with cann_bench.activate() as handle:
        yield handle


def make_qkv(*shape, **options):
    return [torch.randn(shape or (2, 4, 9, 16), **options) for _ in "qkv"]


def run_with_grads(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return [out, *torch.autograd.grad(out.sin().sum(), leaves)]


def run_in_float64(function, inputs):
    with sdpa_kernel(SDPBackend.MATH):
        return [x.float() for x in run_with_grads(function, [x.double() for x in inputs])]


def get_counts(handle):
    return handle.served, handle.passed_on


def make_encoder(**options):
    layer = nn.TransformerEncoderLayer(32, 4, 64, **{"dropout": 0.0, "batch_first": True} | options)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=layer.self_attn.batch_first and not layer.norm_first)


@pytest.mark.parametrize(
    "function",
    [
        sdpa,
        lambda q, k, v: sdpa(q, k[:, :, :5], v[:, :, :5], is_causal=True, scale=0.3),
        lambda q, k, v: sdpa(q, k[:, :2], v[:, :2, :, :8], ~CAUSAL, enable_gqa=True),
        lambda q, k, v: sdpa(q[0], k[0], v[0], v[1, :, :, :9]),
        lambda q, k, v: sdpa(q[:, :, :3], k, v, causal_lower_right(3, 9)),
        lambda q, k, v: torch.ops.aten.scaled_dot_product_attention(query=q, key=k, value=v),
    ],
)
def test_results_and_gradients(function):
    inputs = make_qkv()
    expected = run_in_float64(function, inputs)
    with cann_bench.activate() as handle:
        torch.testing.assert_close(run_with_grads(function, inputs), expected)
        with torch.inference_mode():
            torch.testing.assert_close(function(*[x.clone() for x in inputs]), expected[0])
    assert get_counts(handle) == (2, 0)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 2, 0, 3), (1, 0, 2, 3), (0, 1, 3, 2)])
@pytest.mark.parametrize("mask", [(), (5, 5), (5, 5, 5), (1, 1, 5, 5)])
@pytest.mark.parametrize("value_width", [5, 3])
def test_the_result_is_laid_out_as_pytorchs(order, mask, value_width):
    q, k, v = (x.permute(order) for x in make_qkv(5, 5, 5, 5))
    inputs = [q, k, v[..., :value_width], torch.randn(mask) if mask else None]
    expected = sdpa(*inputs)
    with cann_bench.activate():
        torch.testing.assert_close(sdpa(*inputs), expected, check_stride=True)


def test_callers_may_change_what_pytorch_would_not_have_saved(active):
    def attend_and_mutate(q, k, v):
        with torch.inference_mode():
            bias = torch.zeros(9, 9, dtype=q.dtype)
        keep_mask = ~CAUSAL
        out = sdpa(q[0], k[0], v[0], keep_mask) + sdpa(q[1], k[1], v[1], bias).add_(q[1])
        keep_mask.fill_(True)
        return out

    inputs = make_qkv()
    torch.testing.assert_close(run_with_grads(attend_and_mutate, inputs), run_in_float64(attend_and_mutate, inputs))
    with torch.inference_mode(), torch.enable_grad():
        assert not sdpa(nn.Parameter(inputs[0]), *make_qkv()[1:]).requires_grad


@torch.no_grad()
def test_a_bias_in_the_fast_path_is_left_to_pytorch():
    model, x, bias = make_encoder().eval(), torch.randn(3, 9, 32), torch.randn(9, 9).triu(1)
    expected = model(x, bias)
    with cann_bench.activate() as handle:
        assert torch.equal(model(x, bias), expected) and get_counts(handle) == (0, 2)


def test_compiled_training_keeps_the_batch_dynamic(active):
    compiled = torch.compile(lambda x: sdpa(*[x.permute(1, 2, 0, 3)] * 3), backend="aot_eager", dynamic=True)
    compiled(torch.randn(9, 2, 4, 8, requires_grad=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert len(compiled(torch.randn(9, 3, 4, 8, requires_grad=True))) == 3


def test_autocast_matches_our_function_bitwise(active):
    inputs = make_qkv()
    with torch.autocast("cpu"):
        assert torch.equal(sdpa(*inputs), cann_bench.scaled_dot_product_attention(*inputs))


def attend_nested(layout):
    rows = torch.nested.nested_tensor([torch.ones(3, 2, 8), torch.ones(5, 2, 8)], layout=layout)
    rows = rows.transpose(1, 2) if layout == torch.jagged else rows
    return torch.cat([x.flatten() for x in sdpa(rows, rows, rows).unbind()])


@pytest.mark.parametrize(
    "call",
    [
        lambda: sdpa(*make_qkv(dtype=torch.float64)),
        lambda: sdpa(*make_qkv(5, 8, dtype=torch.float64)),
        lambda: sdpa(*make_qkv(1, 1, 3, 1040)),
        lambda: attend_nested(torch.strided),
        lambda: attend_nested(torch.jagged),
        lambda: nn.MultiheadAttention(8, 2, batch_first=True).eval()(*[torch.randn(2, 3, 8)] * 3)[1],
        lambda: sdpa_kernel(SDPBackend.MATH)(sdpa)(*make_qkv()),
    ],
)
@torch.no_grad()
def test_unsupported_calls_fall_back_to_pytorch(call):
    expected = call()
    torch.manual_seed(0)
    with cann_bench.activate() as handle:
        assert torch.equal(call(), expected)
    assert get_counts(handle) == (0, 1)


def test_bad_arguments_get_pytorchs_error(active):
    q, k, v = make_qkv()
    with pytest.raises(RuntimeError, match="same dtype"):
        sdpa(q, k.half(), v)


def test_other_devices_are_left_alone(active):
    assert sdpa(*make_qkv(device="meta")).is_meta and get_counts(active) == (0, 0)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize(
    "masks",
    [{}, {"mask": CAUSAL}, {"src_key_padding_mask": PADDING}, {"mask": CAUSAL, "src_key_padding_mask": PADDING}],
)
@torch.no_grad()
def test_the_fast_path_of_an_encoder(masks, norm_first):
    model, x = make_encoder(norm_first=norm_first).eval(), torch.randn(3, 9, 32)
    expected = model(x, **masks)
    with cann_bench.activate() as handle:
        torch.testing.assert_close(model(x, **masks), expected)
    assert get_counts(handle) == (2, 0)


@pytest.mark.parametrize("batch_first", [False, True])
def test_training_a_transformer(batch_first):
    model = nn.Transformer(32, 4, 1, 1, 64, dropout=0.0, batch_first=batch_first)
    inputs = [x if batch_first else x.transpose(0, 1) for x in make_qkv(3, 9, 32)[:2]]
    masks = {"tgt_mask": CAUSAL, "src_key_padding_mask": PADDING, "memory_key_padding_mask": PADDING}
    expected = run_in_float64(lambda *x: copy.deepcopy(model).double()(*x, **masks), inputs)
    with cann_bench.activate() as handle:
        torch.testing.assert_close(run_with_grads(lambda *x: model(*x, **masks), inputs), expected)
    assert get_counts(handle) == (3, 0)


def test_under_a_mode_our_forward_pass_works_with_pytorchs_backward_pass():
    row_mask = torch.arange(9)[:, None].expand(9, 9) != 4
    inputs, function = make_qkv(), lambda *x: sdpa(*x, row_mask)
    with cann_bench.activate() as handle, FlopCounterMode(display=False):
        actual = run_with_grads(function, inputs)
    torch.testing.assert_close(actual, run_in_float64(function, inputs))
    assert get_counts(handle) == (1, 0)


def test_transforms_and_second_derivatives(active):
    q, k, v = make_qkv(2, 3, 4)
    function = lambda q: sdpa(q, k, v).sin().sum()  # noqa: E731
    torch.testing.assert_close(torch.func.grad(function)(q), run_with_grads(function, [q])[1] / function(q).cos())
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(torch.autograd.functional.hessian(function, q), torch.func.hessian(function)(q))


def test_a_gradient_penalty_on_a_default_encoder_layer(active, monkeypatch):
    """The expected value comes from PyTorch's ops in float64, given the dropout mask of our kernels."""
    layer, x = nn.TransformerEncoderLayer(16, 2), torch.randn(9, 3, 16)

    def differentiate_penalty(layer, x):
        torch.manual_seed(1)
        (grad,) = torch.autograd.grad(layer(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return [grad.float() for grad in torch.autograd.grad(grad.norm(), [x, layer.self_attn.in_proj_weight])]

    def attend_in_float64(q, k, v, mask, dropout_p, is_causal):
        out, _ = reference.attention(*(x.transpose(1, 2) for x in (q, k, v)), dropout_p=dropout_p)
        return out.transpose(1, 2)

    actual = differentiate_penalty(layer, x)
    assert get_counts(active) == (1, 0)
    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", attend_in_float64)
    torch.testing.assert_close(actual, differentiate_penalty(layer.double(), x.detach().double()))


@pytest.mark.parametrize("attend", [sdpa, cann_bench.scaled_dot_product_attention], ids=["activate", "function"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("dropout_p", "shape", "is_bias_learned"),
    [(0.5, (2, 4, 9, 16), False), (0, (2, 4, 9, 16), True), (0, (4, 9, 16), False)],
)
def test_what_pytorchs_unfused_kernel_does_not_save_may_be_modified(
    active, attend, dtype, dropout_p, shape, is_bias_learned
):
    def add_residual(x, k, bias=None, *, in_place):
        torch.manual_seed(1)
        x, k, bias = x.clone(), k.clone(), bias.clone() if is_bias_learned else torch.eye(9, dtype=dtype)
        out = attend(x, k, x, bias.expand(*shape[:-1], 9), dropout_p)
        if not in_place:
            return x + out
        x += out
        for tensor in k, bias, out:
            tensor.detach().normal_()
        return x

    inputs = [*make_qkv(*shape, dtype=dtype)[:2], torch.randn(9, 9, dtype=dtype)]
    differentiated = inputs if is_bias_learned else inputs[:2]
    actual, expected = (run_with_grads(partial(add_residual, in_place=x), differentiated) for x in (True, False))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("monitored_pass", ["forward", "backward"])
def test_checkpointing_with_a_mode_in_only_one_pass(active, dropout_p, use_reentrant, monitored_pass):
    """With identity values, both the output and the transpose of their gradient are P after dropout."""
    q, k, v = *make_qkv(1, 1, 16, 16)[:2], torch.eye(16)[None, None].requires_grad_()
    modes = {"forward": nullcontext(), "backward": nullcontext(), monitored_pass: FlopCounterMode(display=False)}
    with modes["forward"]:
        dropped_probs = checkpoint(sdpa, q, k, v, None, dropout_p, use_reentrant=use_reentrant)
    with modes["backward"]:
        dropped_probs.backward(v.detach())
    torch.testing.assert_close(v.grad, dropped_probs.mT)


def test_a_compiled_graph_follows_the_activation():
    inputs, compiled = make_qkv(), torch.compile(lambda *x: sdpa(*x, ~CAUSAL), backend="aot_eager", fullgraph=True)
    before = compiled(*inputs)
    with cann_bench.activate() as handle:
        assert torch.equal(compiled(*inputs), cann_bench.scaled_dot_product_attention(*inputs, ~CAUSAL))
    assert torch.equal(compiled(*inputs), before) and get_counts(handle) == (1, 0)


def test_compiled_training_holds_our_ops_only_while_active():
    inputs, tag = make_qkv(), torch.compiler.config.cache_key_tag
    compiled = torch.compile(lambda *x: sdpa(*x, dropout_p=0.5), backend="aot_eager", fullgraph=True)

    def run_seeded(function):
        torch.manual_seed(1)
        return run_with_grads(function, inputs)

    pytorch_results = run_seeded(compiled)
    torch.compiler.reset()
    with cann_bench.activate():
        assert torch.compiler.config.cache_key_tag != tag
        torch.testing.assert_close(run_seeded(compiled), run_seeded(lambda *x: sdpa(*x, dropout_p=0.5)))
    torch.testing.assert_close(run_seeded(compiled), pytorch_results)
    assert torch.compiler.config.cache_key_tag == tag


def test_an_exported_program_contains_only_aten_ops(active):
    program = torch.export.export(make_encoder(), (torch.randn(3, 9, 32),))
    assert "cann_bench" not in program.graph_module.code + program.run_decompositions().graph_module.code


def test_the_last_removal_restores_the_dispatcher():
    def dump_dispatch_tables():
        return [torch._C._dispatch_dump_table(kernel.op.name()) for kernel in OVERRIDES]

    before, outer = dump_dispatch_tables(), cann_bench.activate()
    with cann_bench.activate() as inner:
        sdpa(*make_qkv())
    inner.remove()
    gc.collect()
    with ThreadPoolExecutor() as pool:
        pool.submit(sdpa, *make_qkv()).result()
    assert dump_dispatch_tables() != before
    outer.remove()
    sdpa(*make_qkv())
    assert dump_dispatch_tables() == before and (inner.served, outer.served) == (1, 2)


@pytest.mark.skipif(not hasattr(nn.attention, "restore_flash_attention_impl"), reason="it could not be undone")
def test_activate_flash_attention_impl():
    inputs = make_qkv(dtype=torch.bfloat16)
    ours = cann_bench.scaled_dot_product_attention(*inputs)
    activate_flash_attention_impl("cann_bench")
    try:
        assert torch.equal(sdpa(*inputs), ours)
    finally:
        nn.attention.restore_flash_attention_impl()
    assert not torch.equal(sdpa(*inputs), ours)


def test_diffusers():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "block_out_channels": [32]}
    model, x = UNet2DModel(layers_per_block=1, **blocks), torch.randn(2, 3, 8, 8)
    expected = run_with_grads(lambda x: model(x, 5).sample, [x])
    with cann_bench.activate() as handle:
        torch.testing.assert_close(run_with_grads(lambda x: model(x, 5).sample, [x]), expected)
    assert get_counts(handle) == (4, 0)
