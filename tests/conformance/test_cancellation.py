"""Tests gradients whose terms nearly cancel, where the rounding error of a 16-bit output would dominate."""

import pytest
import torch
from conformance.cases import BF16, F16, Case, compute_gradients, parametrize_by_id

from cann_bench import accuracy, attention


def add_sink_token(q, k, v):
    k[:, 0] = 1.0
    return q + 1, k, v


INPUT_TRANSFORMS = {
    "offset_keys_and_values": lambda q, k, v: (q, k + 10, v + 10),
    "offset_values": lambda q, k, v: (q, k, v + 30),
    "saturated": lambda q, k, v: (2.5 * k, k, v),
    "sink_token": add_sink_token,
}


def compute_eager_attention(q, k, v):
    """Return attention as Transformers computes it: matmuls in the inputs' dtype, and the softmax in float32."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return ((q @ k.mT / 8).softmax(-1, dtype=torch.float32).to(v.dtype) @ v).transpose(1, 2)


def assert_gradients_accurate(call, run_forward):
    (call, leaves), (reference_call, reference_leaves) = call.make_leaves(), call.make_leaves(torch.float64)
    dtype = call["q"].dtype
    grad_outputs = [torch.randn(call["q"].shape).to(dtype)]
    expected = compute_gradients(reference_call.run_reference()[:1], grad_outputs, reference_leaves)
    eager_grads = compute_gradients([compute_eager_attention(**leaves)], grad_outputs, leaves)
    for name, grad in compute_gradients([run_forward(call)], grad_outputs, leaves).items():
        tolerance = accuracy.get_gradient_tolerance(dtype)
        eager_error = accuracy.compute_gradient_error(eager_grads[name], expected[name])
        error = accuracy.compute_gradient_error(grad, expected[name])
        assert error <= (2 * eager_error if eager_error > tolerance else tolerance), name


def make_cancelling_call(backend, transform, dtype=BF16, q_len=256):
    q, k, v = (x.to(dtype) for x in transform(*torch.randn(3, 1, 256, 2, 64)))
    return Case().make_call(backend, q=q[:, :q_len], k=k, v=v)


@parametrize_by_id("dtype", {"bf16": BF16, "f16": F16})
@parametrize_by_id("transform", INPUT_TRANSFORMS)
def test_gradients(backend, transform, dtype):
    assert_gradients_accurate(make_cancelling_call(backend, transform, dtype), lambda call: call.run()[0])


def test_split_kv_decode(backend):
    assert_gradients_accurate(
        make_cancelling_call(backend, INPUT_TRANSFORMS["offset_values"], q_len=8), lambda call: call.run()[0]
    )


@pytest.mark.backend("cpu")
@pytest.mark.parametrize("tracer", ["compile", "export"])
def test_compiled_and_exported(backend, tracer):
    class Module(torch.nn.Module):
        def forward(self, q, k, v):
            return attention(q, k, v)

    def run_forward(call):
        inputs = tuple(call.values())
        if tracer == "export":
            return torch.export.export(Module(), inputs).module()(*inputs)
        return torch.compile(Module(), backend="aot_eager", fullgraph=True)(*inputs)

    assert_gradients_accurate(make_cancelling_call(backend, INPUT_TRANSFORMS["offset_keys_and_values"]), run_forward)
