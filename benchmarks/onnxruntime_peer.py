"""This file makes ONNX Runtime's `MultiHeadAttention` a baseline for `cann-bench bench --peers`."""

import os
from collections.abc import Iterator

import torch

from cann_bench.bench.inputs import Implementation, Inputs
from cann_bench.bench.layouts import make_layout

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this on import

import onnxruntime
from onnx import TensorProto, helper

onnxruntime.disable_telemetry_events()

_DOMAIN = "com.microsoft"
_IR_VERSION = 10  # onnx defaults to its newest version, which the runtime may not support yet


def contestants(inputs: Inputs) -> Iterator[Implementation]:
    """Yield a call in which each KV head is a single-head sequence, so the kernel reads K and V without a copy."""
    if inputs.needs_mask:
        raise NotImplementedError("its fused kernel does not support masks")
    case, layout = inputs.case, make_layout(inputs, torch.float32)
    v = layout.pad_v()
    tensors = {"q": layout.q.flatten(0, 1), "k": layout.k.flatten(0, 1)[:, None], "v": v.flatten(0, 1)[:, None]}
    out = layout.q.new_empty(*layout.q.shape[:-1], v.shape[-1])
    session = _create_session(list(tensors), case.softmax_scale)
    binding = session.io_binding()
    for name, tensor in tensors.items():
        binding.bind_cpu_input(name, tensor.numpy())
    binding.bind_output("out", "cpu", 0, TensorProto.FLOAT, list(out.flatten(0, 1).shape), out.data_ptr())

    def run_session(keep_alive: object = tensors) -> torch.Tensor:
        session.run_with_iobinding(binding)
        return out

    yield layout.make_implementation(run_session)


def _create_session(names: list[str], scale: float) -> onnxruntime.InferenceSession:
    *operands, out = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in (*names, "out"))
    node = helper.make_node("MultiHeadAttention", names, ["out"], domain=_DOMAIN, num_heads=1, scale=scale)
    graph = helper.make_graph([node], "attention", operands, [out])
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
