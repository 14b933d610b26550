"""Checks `flex_attention` against PyTorch's, and the recording of `score_mod` and `mask_mod`."""

import io
import operator
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
from conformance.cases import assert_accurate, parametrize_by_id
from torch.nn.attention import flex_attention as pytorch_flex
from torch.utils._python_dispatch import TorchDispatchMode

import cann_bench
from cann_bench import reference
from cann_bench.backends.cpu.compiler import linker


def make_qkv(batch=2, heads=4, kv_heads=4, q_len=200, kv_len=300):
    return torch.randn(batch, heads, q_len, 16), *torch.randn(2, batch, kv_heads, kv_len, 16)


def compute_reference(q, k, v, **functions):
    rows = (x.expand(len(q), -1, -1, -1).transpose(1, 2) for x in (q, k, v))
    out, lse = reference.attention(*rows, q_offset=0, **functions)
    return out.transpose(1, 2), lse


def maybe_compile(compiled, function):
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager") if compiled else function


def is_in_band(b, h, q, kv):
    return (q + 20 * h >= kv) & (q - kv < 150 + b)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_output_matches_pytorch():
    (q, k, v), bias = make_qkv(kv_heads=2), torch.randn(4, 300)
    block_mask = pytorch_flex.create_block_mask(
        pytorch_flex.or_masks(is_in_band, lambda b, h, q, kv: kv == 290), 2, 4, 200, 300, "cpu"
    )
    arguments = q, k, v, lambda score, b, h, q, kv: score * 2 + bias[h][kv], block_mask, 0.3, True
    torch.testing.assert_close(
        *(module.flex_attention(*arguments) for module in (cann_bench, pytorch_flex)), rtol=1e-4, atol=1e-5
    )


def test_return_aux_gives_lse_and_max_scores():
    (q, k, v), indices = make_qkv(), torch.meshgrid(*map(torch.arange, (2, 4, 200, 300)), indexing="ij")
    block_mask, request = (
        pytorch_flex.create_block_mask(is_in_band, 2, 4, 200, 300, "cpu"),
        pytorch_flex.AuxRequest(lse=True, max_scores=True),
    )
    _, aux = cann_bench.flex_attention(q, k, v, lambda score, b, h, q, kv: score - h, block_mask, return_aux=request)
    scores = (q @ k.mT / 4 - indices[1]).masked_fill(~is_in_band(*indices), -torch.inf)
    assert type(aux) is pytorch_flex.AuxOutput
    torch.testing.assert_close(tuple(aux), (scores.logsumexp(-1), scores.amax(-1)))


def test_max_scores_of_any_size():
    head_maxima = torch.tensor([-1e30, torch.finfo().min, 1e25, 2.0])
    request = pytorch_flex.AuxRequest(max_scores=True)
    aux = cann_bench.flex_attention(*make_qkv(), lambda s, b, h, q, kv: head_maxima[h] - kv, return_aux=request)[1]
    assert aux.lse is None and torch.equal(aux.max_scores, head_maxima[:, None].expand(2, 4, 200))


@pytest.mark.parametrize("size", [16, 100, 128, (64, 256)])
@pytest.mark.parametrize("mask_shape", [(None, None), (2, 4)])
def test_block_masks_of_any_size(size, mask_shape):
    def mask_mod(b, h, q, kv):
        return is_in_band(b if mask_shape[0] else 0, h if mask_shape[1] else 0, q, kv)

    q, k, v = make_qkv()
    block_mask = pytorch_flex.create_block_mask(mask_mod, *mask_shape, 200, 300, "cpu", BLOCK_SIZE=size)
    out, lse = cann_bench.flex_attention(q, k[:1], v[:1], block_mask=block_mask, return_lse=True)
    exact, exact_lse = compute_reference(q, k[:1], v[:1], mask_mod=mask_mod)
    assert_accurate(out, exact)
    torch.testing.assert_close(lse, exact_lse.float())


def test_random_blocks_with_and_without_gaps(backend):
    block_kinds = torch.randint(0, 3, (25, 13), generator=torch.Generator().manual_seed(0))
    block_kinds[::2] = block_kinds[::2].sort().values
    lists = [
        x[None, None].int()
        for kind in (1, 2)
        for x in ((block_kinds == kind).sum(-1), (block_kinds != kind).int().argsort(stable=True))
    ]
    block_mask = pytorch_flex.BlockMask.from_kv_blocks(*lists, (8, 24), lambda b, h, q, kv: kv > q, (200, 300))
    block_kinds, (q, k, v) = block_kinds.repeat_interleave(8, 0).repeat_interleave(24, 1)[:, :300], make_qkv()
    mask = (block_kinds == 2) | ((block_kinds == 1) & (torch.arange(300) > torch.arange(200)[:, None]))
    out = cann_bench.flex_attention(
        *(x.to(backend.device) for x in (q, k, v)), block_mask=block_mask.to(backend.device)
    )
    assert_accurate(out.cpu(), compute_reference(q, k, v, mask=mask)[0])


def test_block_lists_take_precedence_over_mask_mod():
    def make_index_tensor(*rows):
        return torch.tensor([[rows]], dtype=torch.int32)

    partial, full = (
        (make_index_tensor(1, 1), make_index_tensor([2, 0, 1], [0, 2, 1])),
        (make_index_tensor(0, 1), make_index_tensor([1, 0, 2], [1, 0, 2])),
    )
    block_mask = pytorch_flex.BlockMask.from_kv_blocks(
        *partial, *full, 128, lambda b, h, q, kv: kv % 2 == 0, (200, 300)
    )
    block_kinds, (q, k, v) = torch.tensor([[0, 0, 1], [1, 2, 0]]), make_qkv()
    block_kinds = block_kinds.repeat_interleave(128, 0).repeat_interleave(128, 1)[:200, :300]
    mask = (block_kinds == 2) | ((block_kinds == 1) & (torch.arange(300) % 2 == 0))
    assert_accurate(cann_bench.flex_attention(q, k, v, block_mask=block_mask), compute_reference(q, k, v, mask=mask)[0])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_block_mask_may_list_blocks_for_each_kv_head(backend, compiled):
    q, k, v = make_qkv(batch=1, heads=6, kv_heads=2, q_len=16, kv_len=48)
    block_counts = torch.tensor([[[1], [2]]], dtype=torch.int32)
    block_indices = torch.tensor([[[[1, 0, 2]], [[2, 0, 1]]]], dtype=torch.int32)
    block_mask = pytorch_flex.BlockMask.from_kv_blocks(
        block_counts, block_indices, BLOCK_SIZE=16, mask_mod=lambda b, h, q, kv: kv % 6 != h
    )
    is_listed = torch.tensor([[False, True, False]] * 3 + [[True, False, True]] * 3).repeat_interleave(16, 1)
    mask = is_listed & (torch.arange(48) % 6 != torch.arange(6)[:, None])
    run_attention = maybe_compile(compiled, cann_bench.flex_attention)
    out = run_attention(
        *(x.to(backend.device) for x in (q, k, v)), block_mask=block_mask.to(backend.device), enable_gqa=True
    )
    assert_accurate(out, compute_reference(q, k, v, mask=mask[:, None])[0])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kv_dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
def test_keys_and_values_may_be_narrower_than_the_query(backend, kv_dtype, compiled):
    q, k, v = make_qkv(kv_heads=2, q_len=9, kv_len=40)
    k, v = k.to(kv_dtype), v.to(kv_dtype)
    expected = pytorch_flex.flex_attention(q, k, v, enable_gqa=True)
    inputs = [x.to(backend.device).requires_grad_() for x in (q, k, v)]
    out = maybe_compile(compiled, cann_bench.flex_attention)(*inputs, enable_gqa=True)
    torch.testing.assert_close(out.cpu(), expected)
    float_inputs = [x.detach().float().requires_grad_() for x in inputs]
    float_grads = torch.autograd.grad(cann_bench.flex_attention(*float_inputs, enable_gqa=True).sum(), float_inputs)
    for grad, float_grad in zip(torch.autograd.grad(out.sum(), inputs), float_grads, strict=True):
        assert torch.equal(grad.float(), float_grad.to(grad.dtype).float())


def test_autocast_covers_the_query_of_float8_keys():
    q, k, v = make_qkv(q_len=9, kv_len=40)
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    with torch.autocast("cpu", torch.bfloat16):
        out = cann_bench.flex_attention(q, k, v)
    assert torch.equal(out, cann_bench.flex_attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))


class ForbidCopiesFromCpu(TorchDispatchMode):
    """Raises on the ops that CUDA graph capture does not allow."""

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **(keywords or {}))
        if op in (torch.ops.aten._to_copy.default, torch.ops.aten.copy_.default):
            assert result.is_cpu or not any(x.is_cpu for x in arguments if isinstance(x, torch.Tensor))
        return result


@pytest.mark.parametrize("count", [1, 20])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool])
def test_0d_cpu_tensors_reach_a_device_without_a_copy(dtype, count):
    q = torch.empty(1, 2, 8, 16, device="meta")
    scalars = [torch.ones((), dtype=dtype, requires_grad=dtype.is_floating_point) for _ in range(count)]
    with ForbidCopiesFromCpu():
        out = cann_bench.flex_attention(q, q, q, lambda score, b, h, q, kv: sum(score * x for x in scalars))
    assert out.is_meta and out.requires_grad == dtype.is_floating_point


def test_new_captured_values_apply_without_recompilation():
    q, k, v = make_qkv()
    state = types.SimpleNamespace(window=50, gain=np.float32(0.5), table=torch.randn(4, 300))

    def score_mod(score, b, h, q, kv):
        return torch.where((q - kv).abs() < state.window, state.gain * score + state.table[h, kv], -torch.inf)

    def check_result():
        assert_accurate(
            cann_bench.flex_attention(q, k, v, score_mod), compute_reference(q, k, v, score_mod=score_mod)[0]
        )

    check_result()
    kernel_count = len(linker._addresses)
    for name, value in ("window", 7), ("gain", 3.0), ("table", torch.randn(5, 999)):
        setattr(state, name, value)
        check_result()
    state.table.neg_()
    check_result()
    assert len(linker._addresses) == kernel_count


def apply_every_operator(x, n):
    """Return a sum that uses each Python operator, with a tensor or a scalar on either side."""
    three, total = torch.tensor(3), x.new_zeros(())
    alias = total
    alias += x
    alias.mul_(x)
    for a, b in (three, n + 1), (n, three), (5, n + 1), (n, 5):
        total = total + (a + b) - (a - b) * (a / b) + a // b + a % b + a**b + (a << b) + (a >> b)
        total = total + (a & b) + (a | b) + (a ^ b) + (a < b) + (a <= b) + (a > b) + (a >= b) + (a == b) + (a != b)
    return (-total + abs(~n) + pow(n, 2)) / 100


@pytest.mark.parametrize("compiled", [False, True])
def test_operators_match_eager(compiled):
    def run_attention(q, k):
        return cann_bench.flex_attention(q, k, k, lambda s, b, h, q, kv: apply_every_operator(s, h), return_lse=True)[1]

    q, k, _ = make_qkv(batch=1, q_len=1, kv_len=1)
    scores = (q * k).sum(-1).flatten() / 4
    expected = torch.stack([apply_every_operator(score, torch.tensor(h)) for h, score in enumerate(scores)])
    actual = (torch.compile(run_attention, fullgraph=True, backend="eager") if compiled else run_attention)(q, k)
    torch.testing.assert_close(actual.flatten(), expected)


class LearnedBiasAttention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.bias, self.log_gain = torch.nn.Embedding(600, 4), torch.nn.Parameter(torch.zeros(()))
        self.register_buffer("key_ranges", torch.tensor([[0, 90], [30, 260]], dtype=torch.int16))

    def forward(self, q, k, v, block_mask=None):
        def score_mod(score, b, h, q_idx, kv_idx):
            begin, end = self.key_ranges[b]
            score = score * self.log_gain.exp() + self.bias(kv_idx - q_idx + q.shape[2])[h].to(score.dtype)
            score += torch.where((kv_idx >= begin) & (kv_idx < end), 0, -2.5)
            return score

        return cann_bench.flex_attention(q, k, v, score_mod, block_mask)


def compute_output_and_grads(model, run_attention, *inputs):
    out = run_attention(*inputs)
    return out, *torch.autograd.grad(out.square().sum(), [inputs[0], *model.parameters()])


@pytest.mark.parametrize("backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_training_compiles_to_one_graph(backend_name):
    model = LearnedBiasAttention()
    compiled = torch.compile(model, fullgraph=True, backend=backend_name)
    for q_len in 200, 130, 77:  # the second value makes the length symbolic
        q, k, v = make_qkv(q_len=q_len)
        inputs = q.requires_grad_(), k, v, pytorch_flex.create_block_mask(is_in_band, 2, 4, q_len, 300, "cpu")
        torch.testing.assert_close(
            *(compute_output_and_grads(model, run_attention, *inputs) for run_attention in (compiled, model))
        )


def test_a_compiled_call_sees_new_values():
    (q, k, v), state = make_qkv(heads=16, kv_heads=16, q_len=4, kv_len=4), types.SimpleNamespace(window=0, gain=1.0)

    def run_attention(q, k, v):
        functions = {
            "score_mod": lambda s, b, h, q, kv: s * state.gain,
            "mask_mod": lambda b, h, q, kv: kv <= state.window,
        }
        return cann_bench.attention(q, k, v, **functions)

    compiled = torch.compile(run_attention, fullgraph=True, backend="aot_eager")
    for step in range(12):  # exceeds the recompilation limit of `torch.compile`
        state.window, state.gain = step + 2, step / 7 - 0.3
        assert torch.equal(compiled(q, k, v), run_attention(q, k, v))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_can_be_saved_and_trained(strict):
    model, (q, k, v), file = LearnedBiasAttention(), make_qkv(), io.BytesIO()
    shapes = {2: torch.export.Dim("queries", max=250)}, None, None
    torch.export.save(torch.export.export(model, (q, k, v), dynamic_shapes=shapes, strict=strict), file)
    loaded, inputs = torch.export.load(io.BytesIO(file.getvalue())).module(), (q[:, :, :99].requires_grad_(), k, v)
    torch.testing.assert_close(
        *(compute_output_and_grads(run_attention, run_attention, *inputs)[:2] for run_attention in (loaded, model))
    )


def test_torch_func_maps_over_captured_tensors():
    (q, k, v), tables = make_qkv(q_len=9, kv_len=20), torch.randn(3, 20)

    def compute_loss(table):
        return cann_bench.flex_attention(q, k, v, lambda score, b, h, q, kv: score + table[kv]).square().sum()

    expected = [torch.autograd.grad(compute_loss(table), table)[0] for table in tables.clone().requires_grad_()]
    assert torch.equal(torch.func.vmap(torch.func.grad(compute_loss))(tables), torch.stack(expected))


class _GradientReversal(torch.autograd.Function):
    forward, backward = staticmethod(lambda ctx, x: x * 1), staticmethod(lambda ctx, grad: -grad)


ROWS = torch.randn(300, 8)
INVALID_SCORE_MODS = {
    "op": (lambda s, b, h, q, kv: torch.lgamma(s), NotImplementedError, "cannot use lgamma"),
    "random": (lambda s, b, h, q, kv: s + torch.rand_like(s), NotImplementedError, "cannot use rand"),
    "in-place": (lambda s, b, h, q, kv: s.normal_(), NotImplementedError, "normal_, which works in place"),
    "accumulate": (lambda s, b, h, q, kv: operator.iadd(torch.zeros(()), s), NotImplementedError, "total = total"),
    "accumulate-bits": (lambda s, b, h, q, kv: operator.ior(torch.tensor(0), q), NotImplementedError, "in place"),
    "branch": (lambda s, b, h, q, kv: s if q > kv else -s, TypeError, "use torch.where"),
    "item": (lambda s, b, h, q, kv: s + h.item(), TypeError, "Python values"),
    "long-row": (lambda s, b, h, q, kv: s + ROWS[:, h].sum(), NotImplementedError, r"1 to 32 elements.*\[300\]"),
    "broadcast": (lambda s, b, h, q, kv: (ROWS[q, :, None] * ROWS[kv]).sum(), NotImplementedError, r"\[8, 8\]"),
    "unreduced": (lambda s, b, h, q, kv: s + ROWS[q], NotImplementedError, r"shape \[8\]: index every axis"),
    "scan": (lambda s, b, h, q, kv: ROWS[q].cumsum(0)[3], NotImplementedError, r"cumsum on .* shape \[8\]"),
    "assignment": (lambda s, b, h, q, kv: operator.setitem(ROWS[q] * 2, 0, s), NotImplementedError, "cannot assign"),
    "aten-op": (lambda s, b, h, q, kv: torch.ops.aten.sum(ROWS[q]), NotImplementedError, "cannot use aten.sum"),
    "row-index": (lambda s, b, h, q, kv: (ROWS[q] * s)[h + 5], IndexError, r"out of range .* shape \[8\]"),
    "float-index": (lambda s, b, h, q, kv: s + ROWS[q / 2, 0], IndexError, "with integers"),
    "many-indices": (lambda s, b, h, q, kv: s + ROWS[q, h, b], IndexError, "too many indices"),
    "custom-backward": (lambda s, b, h, q, kv: _GradientReversal.apply(s), NotImplementedError, "autograd.Function"),
    "no-result": (lambda s, b, h, q, kv: None, TypeError, "score_mod must return a tensor"),
    "no-function": (torch.ones(3), TypeError, "score_mod must be a function"),
    "packed-index": (lambda s, b, h, q, kv: ROWS[0][h + 5] + sum(x[h] for x in ROWS[:20]), IndexError, "out of range"),
    "device": (lambda s, b, h, q, kv: s + ROWS.to("meta")[q, h], ValueError, "reads is on device meta"),
}


@parametrize_by_id("score_mod,error,message", INVALID_SCORE_MODS)
def test_invalid_score_mods_raise(score_mod, error, message):
    with pytest.raises(error, match=message):
        cann_bench.flex_attention(*make_qkv(), score_mod)


def test_invalid_arguments_raise():
    q, k, v = make_qkv(kv_heads=2)
    with pytest.raises(ValueError, match="need enable_gqa=True"):
        cann_bench.flex_attention(q, k, v)
    with pytest.raises(ValueError, match=r"made for \[200, 256\] .* has \[200, 300\]"):
        cann_bench.flex_attention(
            q, k, v, None, pytorch_flex.create_block_mask(is_in_band, 1, 1, 200, 256, "cpu"), None, True
        )
    with pytest.raises(ValueError, match=r"batch and heads of \[1, 3\], but query has \[2, 4\]"):
        cann_bench.flex_attention(
            q, k, v, None, pytorch_flex.create_block_mask(is_in_band, 1, 3, 200, 300, "cpu"), None, True
        )
    with pytest.raises(TypeError, match="mask_mod must return a bool"):
        cann_bench.attention(q, q, q, mask_mod=lambda b, h, q, kv: torch.where(q >= kv, 0.0, -torch.inf))
    with pytest.raises(TypeError, match="block_mask must be a BlockMask"):
        cann_bench.flex_attention(q, q, q, block_mask=is_in_band)
    for offset in 2**27, torch.tensor([0, 2**27]):
        with pytest.raises(ValueError, match=r"q_offset.* 134217727"):
            cann_bench.attention(q, q, q, mask_mod=is_in_band, q_offset=offset)


FORK_AFTER_TRACING = """
import os, torch, cann_bench
from cann_bench.runtime import tracing
from cann_bench.spec.scores.recording import Recording

def trace_score_mod(score_mod):
    tracing.trace_graph(Recording(torch.device("cpu"), score_mod, None).text, False)

trace_score_mod(lambda score, *_: score.sin())
trace_score_mod(lambda score, *_: score.cos())
if os.fork() == 0:
    trace_score_mod(lambda score, *_: score.exp())
    torch.ones((), requires_grad=True).backward()
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.forks
@pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, autograd never survives a fork")
def test_a_forked_process_can_still_trace_and_differentiate():
    subprocess.run([sys.executable, "-c", FORK_AFTER_TRACING], check=True, timeout=120)
