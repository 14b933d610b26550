"""Every public function under PyTorch's tracers and modes, against its plain eager result."""

import pytest
import torch
from runtime.calls import CALLS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import cann_bench

SIZES = [(3, 5, 11), (6, 7, 19), (2, 33, 42)]
every_call = pytest.mark.parametrize("name", CALLS)


def run_and_collect(function, inputs):
    """Return the outputs, the inputs afterwards (some calls write to them) and any gradients."""
    torch.manual_seed(0)
    results = tree_leaves(function(*inputs))
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    gradients = torch.autograd.grad(sum(result.sin().sum() for result in results), leaves) if leaves else ()
    return [*results, *(tensor.float() for tensor in inputs), *gradients]


def assert_matches_eager(function, call, *sizes, requires_grad=False):
    actual, expected = (
        run_and_collect(f, call.make_inputs(*sizes, requires_grad=requires_grad)) for f in (function, call.function)
    )
    torch.testing.assert_close(actual, expected)


def assert_one_graph(call, **compiler):
    compiled = torch.compile(call.function, fullgraph=True, dynamic=True, **compiler)
    for sizes in SIZES:
        with torch.compiler.set_stance("default" if sizes == SIZES[0] else "fail_on_recompile"):
            assert_matches_eager(compiled, call, *sizes, requires_grad=call.differentiable)


class RecordOps(TorchDispatchMode):
    """Keeps a copy of the arguments of each of our ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "cann_bench":
            self.calls.append((op, [a.detach().clone() if isinstance(a, torch.Tensor) else a for a in args]))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", ["options", "dropout", "varlen", "sdpa", "paged cache", "dense cache"])
def test_opcheck(name, backend):
    call = CALLS[name]._replace(device=backend.device)
    with RecordOps() as recorded:
        run_and_collect(call.function, call.make_inputs(2, 3, 7, call.differentiable))
    names = [op.name().removeprefix("cann_bench::") for op, _ in recorded.calls]
    training = ["attention_for_training", "attention_gradients"]
    assert names == (training if call.differentiable else ["append_kv", "attention"])
    if call.differentiable:
        for tensor in recorded.calls[0][1][:3]:
            tensor.requires_grad_()
    for op, arguments in recorded.calls:
        torch.library.opcheck(op, arguments)


@pytest.mark.parametrize(("name", "scalars"), [("mha", (0.2, True)), ("mla", (2,))])
def test_opcheck_of_the_operators(name, scalars):
    inputs = CALLS[f"ops.{name}"].make_inputs(requires_grad=True)
    torch.library.opcheck(getattr(torch.ops.cann_bench, name).default, (*inputs, *scalars))


@every_call
def test_one_graph_handles_every_size(name):
    assert_one_graph(CALLS[name], backend="aot_eager")


@pytest.mark.backend("triton")
@pytest.mark.parametrize("name", ["options", "paged cache"])
def test_the_triton_kernels_run_in_a_graph(name, backend):
    call = CALLS[name]._replace(device=backend.device)
    compiled = torch.compile(call.function, fullgraph=True, backend="aot_eager")
    assert_matches_eager(compiled, call, 2, 3, 7, requires_grad=call.differentiable)


def test_a_graph_writes_and_reads_views_of_one_pool():
    def append_and_attend(pool, q, k):
        latent, scales = pool[..., :32].view(torch.float8_e4m3fn), pool[..., 32:36].view(torch.float32)
        rope = pool[..., 36:].view(torch.float32)
        cann_bench.append_kv(latent, rope, k[..., :32], k[..., 32:], 0, k_scale=scales)
        return cann_bench.paged_attention(
            q[..., :32], latent, latent, 5, q_rope=q[..., 32:], k_rope=rope, k_scale=scales
        )

    pools, (q, k) = [torch.zeros(1, 8, 1, 68, dtype=torch.uint8) for _ in range(2)], torch.randn(2, 1, 5, 1, 40)
    compiled = torch.compile(append_and_attend, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(pools[0], q, k), append_and_attend(pools[1], q, k))
    assert torch.equal(*pools)


def test_new_int_arguments_do_not_recompile():
    def function(q, offset, left):
        return cann_bench.attention(q, q, q, q_offset=offset, window_size=(left, 0))

    compiled, q = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager"), torch.randn(2, 9, 3, 8)
    compiled(q, 4, 5)
    with torch.compiler.set_stance("fail_on_recompile"):
        for integers in (7, 3), (-3, 20), (2, 2):
            torch.testing.assert_close(compiled(q, *integers), function(q, *integers))


@pytest.mark.parametrize("name", ["sdpa transposed", "dropout", "paged cache"])
def test_inductor(name):
    assert_one_graph(CALLS[name], options={"fallback_random": True})


def test_compiled_dropout_draws_a_seed_for_each_call():
    def attend_twice(q):
        return [cann_bench.attention(q, q, q, dropout_p=0.5) for _ in range(2)]

    compiled, q = (
        torch.compile(attend_twice, fullgraph=True, backend="aot_eager"),
        torch.randn(1, 9, 2, 8, requires_grad=True),
    )
    assert len(torch.stack([*compiled(q), *compiled(q)]).detach().unique(dim=0)) == 4


@pytest.mark.parametrize("budget,compiler", [(0.0, "aot_eager"), (0.5, "aot_eager"), (0.0, "inductor")])
def test_recomputed_dropout_uses_the_same_mask(budget, compiler):
    """With identity values, both the output and the transpose of their gradient are P after dropout."""
    q, k, v = torch.randn(1, 1, 16, 16), torch.randn(1, 1, 16, 16), torch.eye(16)[None, None].requires_grad_()
    compiled = torch.compile(cann_bench.scaled_dot_product_attention, fullgraph=True, backend=compiler)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        dropped_probs = compiled(q, k, v, dropout_p=0.5)
        torch.testing.assert_close(torch.autograd.grad(dropped_probs, v, v.detach())[0], dropped_probs.mT)
        assert not torch.equal(dropped_probs, compiled(q, k, v, dropout_p=0.5))


@pytest.mark.parametrize("strict", [False, True])
@every_call
def test_export(name, strict):
    call = CALLS[name]

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return call.function(*inputs)

    inputs, larger = call.make_inputs(*SIZES[0]), call.make_inputs(*SIZES[1])
    varying = tuple(
        {axis: torch.export.Dim.DYNAMIC for axis in range(one.ndim) if one.shape[axis] != other.shape[axis]}
        for one, other in zip(inputs, larger, strict=True)
    )
    program = torch.export.export(Module(), inputs, dynamic_shapes=(varying,), strict=strict)
    assert_matches_eager(program.module(), call, *SIZES[2])


@every_call
def test_inference_mode(name):
    call = CALLS[name]
    expected = run_and_collect(call.function, call.make_inputs())
    with torch.inference_mode():
        torch.testing.assert_close(run_and_collect(call.function, call.make_inputs()), expected, rtol=0, atol=0)


@every_call
def test_meta_tensors(name):
    call = CALLS[name]
    inputs = call.make_inputs(requires_grad=call.differentiable)
    meta = run_and_collect(call.function, [tensor.to("meta") for tensor in inputs])
    assert all(tensor.is_meta for tensor in meta)
    real = run_and_collect(call.function, inputs)
    assert [(t.shape, t.stride(), t.dtype) for t in meta] == [(t.shape, t.stride(), t.dtype) for t in real]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["mha", "ops.mla", "dropout", "varlen", "sdpa"])
def test_autocast_casts_the_inputs(name, compiled):
    call = CALLS[name]
    function = torch.compile(call.function, fullgraph=True, backend="aot_eager") if compiled else call.function
    actual = run_and_collect(torch.autocast("cpu")(function), call.make_inputs(requires_grad=True))
    expected = run_and_collect(
        lambda *inputs: call.function(*(t.bfloat16() for t in inputs)), call.make_inputs(requires_grad=True)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", ["out", "dense cache", "paged cache", "sparse"])
def test_autocast_follows_the_dtype_of_a_cache_or_out(name):
    """The query and the new tokens come from a projection, which autocast has made 16-bit."""
    call = CALLS[name]
    projected = 1 if name == "sparse" else 3

    def call_in_bfloat16(*inputs):
        return call.function(*(t.bfloat16() for t in inputs[:projected]), *inputs[projected:])

    def call_with_rounded_inputs(*inputs):
        return call.function(*(t.bfloat16().float() for t in inputs[:projected]), *inputs[projected:])

    actual, expected = (
        run_and_collect(torch.autocast("cpu")(call_in_bfloat16), call.make_inputs()),
        run_and_collect(call_with_rounded_inputs, call.make_inputs()),
    )
    tolerance = 0.02 if name == "out" else 1e-5  # only there do the 16-bit kernels run
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


def test_autocast_leaves_a_merge_in_full_precision():
    outs, lses = torch.randn(3, 2, 5, 4, 8), torch.randn(3, 2, 4, 5)
    merged = torch.autocast("cpu")(cann_bench.merge_states)(outs, lses)
    torch.testing.assert_close(merged, cann_bench.merge_states(outs, lses), rtol=0, atol=0)


def test_an_invalid_call_is_rejected_when_traced():
    q = torch.empty(1, 3, 2, 8, device="meta")
    with pytest.raises(ValueError, match="head size 4"):
        cann_bench.attention(q, q[..., :4], q)
    with pytest.raises(Exception, match="head size"):
        torch.compile(cann_bench.attention, fullgraph=True, backend="eager")(q, q[..., :4], q)


@pytest.mark.parametrize("name", ["mha", "mla", "options", "varlen", "sdpa", "sdpa transposed", "sdpa broadcast"])
def test_gradients_of_each_sample_with_torch_func(name):
    call = CALLS[name]
    first, *others = call.make_inputs(*SIZES[0])
    samples = torch.randn(2, *first.shape)

    def compute_loss(x):
        return sum(result.sin().sum() for result in tree_leaves(call.function(x, *others)))

    expected = torch.stack([torch.autograd.grad(compute_loss(x), x)[0] for x in samples.clone().requires_grad_()])
    torch.testing.assert_close(torch.func.grad(compute_loss)(samples[0]), expected[0])
    torch.testing.assert_close(torch.func.vmap(torch.func.grad(compute_loss))(samples), expected)


def test_jacobian_with_torch_func():
    q, k, v = torch.randn(3, 1, 2, 3, 4)
    our_sdpa, pytorch_sdpa = cann_bench.scaled_dot_product_attention, torch.nn.functional.scaled_dot_product_attention
    jacobians = (
        torch.func.jacrev(our_sdpa, (0, 1, 2))(q, k, v),
        torch.autograd.functional.jacobian(pytorch_sdpa, (q, k, v)),
    )
    torch.testing.assert_close(*jacobians)


@pytest.mark.parametrize("name", ["mha", "options", "varlen", "sdpa transposed", "merge"])
def test_vectorized_jacobian(name):
    call = CALLS[name]

    def function(*floats):
        return tuple(tree_leaves(call.function(*floats, *inputs[len(floats) :])))

    inputs = call.make_inputs(1, 2, 3)
    floats = tuple(x for x in inputs if x.is_floating_point())
    torch.testing.assert_close(
        *(torch.autograd.functional.jacobian(function, floats, vectorize=v) for v in (True, False))
    )


def test_efficient_zero_tensors():
    q = torch.randn(1, 2, 4, 8, requires_grad=True)
    assert not torch.autograd.grad(cann_bench.mha(q, q, q).sgn().sum(), q)[0].any()  # sgn's derivative is such zeros
    assert not cann_bench.mha(q, q, torch._efficientzerotensor(q.shape)).any()


def test_checkpointing_may_recompute_on_another_dispatch_path():
    q, k, v = (torch.randn(1, length, 2, 8, requires_grad=True) for length in (3, 5, 5))
    with RecordOps():
        out = checkpoint(cann_bench.attention, q, k, v, use_reentrant=False)
    actual, expected = (torch.autograd.grad(y.sum(), (q, k, v)) for y in (out, cann_bench.attention(q, k, v)))
    torch.testing.assert_close(actual, expected)
