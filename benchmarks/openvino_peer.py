"""This file makes OpenVINO's `scaled_dot_product_attention` op a baseline for `cann-bench bench --peers`."""

import sys
from collections.abc import Iterator

import torch

from cann_bench.bench.inputs import Implementation, Inputs
from cann_bench.bench.layouts import HeadsFirst, iter_layouts

# Importing openvino also imports its model converter, if it can, and that sends telemetry.
sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]

import openvino as ov  # noqa: E402
from openvino import opset13  # noqa: E402

_ELEMENT_TYPES = {torch.float32: ov.Type.f32, torch.float16: ov.Type.f16, torch.bfloat16: ov.Type.bf16}
_core = ov.Core()


def contestants(inputs: Inputs) -> Iterator[Implementation]:
    return map(_bind_layout, iter_layouts(inputs))


def _wrap_tensor(tensor: torch.Tensor) -> ov.Tensor:
    """Return an OpenVINO view of `tensor`. It is passed as bytes, because NumPy has no bfloat16."""
    return ov.Tensor(tensor.view(torch.uint8).numpy(), ov.Shape(list(tensor.shape)), _ELEMENT_TYPES[tensor.dtype])


def _bind_layout(layout: HeadsFirst) -> Implementation:
    element_type, case = _ELEMENT_TYPES[layout.q.dtype], layout.inputs.case
    bias = None if layout.use_causal_flag else layout.make_bias()
    tensors = [layout.q, layout.k, layout.v] + ([] if bias is None else [bias[None, None]])
    parameters = [opset13.parameter(list(tensor.shape), element_type) for tensor in tensors]
    scale = opset13.convert(opset13.constant(case.softmax_scale, ov.Type.f32), element_type)
    node = opset13.scaled_dot_product_attention(*parameters, scale=scale, causal=layout.use_causal_flag)
    properties = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": element_type,  # the default is bfloat16 where supported, even for float32
        "ENABLE_CPU_PINNING": False,  # the affinity would persist, and restrict the other implementations
    }
    request = _core.compile_model(ov.Model([node], parameters), "CPU", properties).create_infer_request()
    out = layout.q.new_empty(*layout.q.shape[:-1], case.value_dim)
    ov_tensors = [_wrap_tensor(tensor) for tensor in (*tensors, out)]
    request.set_input_tensors(dict(enumerate(ov_tensors[:-1])))
    request.set_output_tensor(ov_tensors[-1])

    def run_inference(keep_alive: object = ov_tensors) -> torch.Tensor:
        request.infer(share_outputs=True)
        return out

    return layout.make_implementation(run_inference)
