"""Exports a module to ONNX and runs the graph in ONNX Runtime."""

import io
import os

import onnx
import pytest
import torch

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


class Calling(torch.nn.Module):
    def __init__(self, function, *modules):
        super().__init__()
        self.function, self.submodules = function, torch.nn.ModuleList(modules)
        self.eval()

    def forward(self, *tensors):
        return self.function(*tensors)


def exported(module, inputs, axes, exporter):
    """Return the graph as a function of tensors. `axes` maps each input's dynamic axes to their names.

    `exporter` is "dynamo", "torchscript", or "program" to go through `torch.export` first.
    """
    names = [f"input{i}" for i in range(len(inputs))]
    shapes = (tuple(dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC) for dynamic in axes),)
    if exporter == "torchscript":
        dynamic_axes = dict(zip(names, axes, strict=True))
        torch.onnx.export(
            module, inputs, file := io.BytesIO(), input_names=names, dynamic_axes=dynamic_axes, dynamo=False
        )
        graph = onnx.load_from_string(file.getvalue())
    elif exporter == "dynamo":
        graph = torch.onnx.export(module, inputs, input_names=names, dynamic_shapes=shapes, verbose=False).model_proto
    else:
        program = torch.export.export(module, inputs, dynamic_shapes=shapes)
        assert "cann_bench" in program.graph_module.code
        graph = torch.onnx.export(program, input_names=names, verbose=False).model_proto
    onnx.checker.check_model(graph, full_check=True)
    assert {node.domain for node in graph.graph.node} == {""} and not graph.functions
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(graph.SerializeToString(), options, providers=["CPUExecutionProvider"])

    def run(*tensors):
        feeds = {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}
        return tuple(map(torch.from_numpy, session.run(None, feeds)))

    return run
