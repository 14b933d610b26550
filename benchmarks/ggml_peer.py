"""This file makes llama.cpp's `ggml_flash_attn_ext` a baseline for `cann-bench bench --peers`.

GGML_LIBRARY names a `libggml-cpu` shared library, built for this processor.
"""

import ctypes
import os
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any

import torch

from cann_bench.bench.inputs import Implementation, Inputs
from cann_bench.bench.layouts import HeadsFirst, iter_layouts, make_layout

if "GGML_LIBRARY" not in os.environ:
    raise ValueError("the ggml baseline needs GGML_LIBRARY, the path of a libggml-cpu built for this processor")

_library = ctypes.CDLL(os.environ["GGML_LIBRARY"])
_GGML_TYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 30, "q4_0": 2, "q8_0": 8}
_ARENA_OVERHEAD_BYTES = 1 << 20  # for the graph and the tensors' headers


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class _Plan(ctypes.Structure):
    """This mirrors the leading fields of `ggml_cplan`, with padding for the others."""

    _fields_ = (("work_size", c_size_t), ("work_data", c_void_p), ("padding", c_void_p * 32))


def _load_function(name: str, return_type: Any, *argument_types: Any) -> Callable[..., Any]:
    return ctypes.CFUNCTYPE(return_type, *argument_types)((f"ggml_{name}", _library))


_init_context = _load_function("init", c_void_p, _InitParams)
_free_context = _load_function("free", None, c_void_p)
_new_tensor = _load_function("new_tensor_4d", c_void_p, c_void_p, c_int, *[c_int64] * 4)
_get_data = _load_function("get_data", c_void_p, c_void_p)
_add_attention = _load_function("flash_attn_ext", c_void_p, *[c_void_p] * 5, *[c_float] * 3)
_new_graph = _load_function("new_graph", c_void_p, c_void_p)
_add_to_graph = _load_function("build_forward_expand", None, c_void_p, c_void_p)
_plan_graph = _load_function("graph_plan", _Plan, c_void_p, c_int, c_void_p)
_compute_graph = _load_function("graph_compute", c_int, c_void_p, ctypes.POINTER(_Plan))
_quantize_chunk = _load_function("quantize_chunk", c_size_t, c_int, c_void_p, c_void_p, *[c_int64] * 3, c_void_p)
_load_function("cpu_init", None)()


def contestants(inputs: Inputs) -> Iterator[Implementation]:
    """Yield ggml for keys and values in each layout and dtype. Its queries are always float32."""
    for layout in iter_layouts(inputs):
        yield bind_layout(layout, make_layout(inputs, torch.float32, layout.pack_gqa).q)


def bind_layout(layout: HeadsFirst, q: torch.Tensor, quant_type: str | None = None) -> Implementation:
    """Build the ggml graph for `q` and `layout`, whose float32 k and v are quantized if `quant_type` is set."""
    batch, heads, rows, _ = q.shape
    out_shape = batch, rows, heads, layout.v.shape[-1]
    tensors = q, layout.k, layout.v, layout.make_bias(torch.float16)
    out_bytes = 4 * torch.Size(out_shape).numel()
    input_bytes = sum(tensor.nbytes for tensor in tensors if tensor is not None)
    arena = torch.empty(input_bytes + out_bytes + _ARENA_OVERHEAD_BYTES, dtype=torch.uint8)
    context = _init_context(_InitParams(arena.nbytes, arena.data_ptr(), False))

    def copy_to_ggml(tensor: torch.Tensor) -> int:
        quantize = quant_type is not None and (tensor is layout.k or tensor is layout.v)
        ggml_type, row_size = _GGML_TYPES[quant_type if quantize else tensor.dtype], tensor.shape[-1]
        handle = _new_tensor(context, ggml_type, *(*tensor.shape[::-1], 1, 1)[:4])
        if quantize:
            row_count = tensor.numel() // row_size
            _quantize_chunk(ggml_type, tensor.data_ptr(), _get_data(handle), 0, row_count, row_size, None)
        else:
            ctypes.memmove(_get_data(handle), tensor.data_ptr(), tensor.nbytes)
        return handle

    handles = [None if tensor is None else copy_to_ggml(tensor) for tensor in tensors]
    result = _add_attention(context, *handles, layout.inputs.case.softmax_scale, 0.0, 0.0)
    graph = _new_graph(context)
    _add_to_graph(graph, result)
    _free_context(context)  # the graph and tensors remain valid in the arena
    out_offset = _get_data(result) - arena.data_ptr()
    out = arena[out_offset : out_offset + out_bytes].view(torch.float32).view(out_shape).transpose(1, 2)
    plan = _plan_graph(graph, torch.get_num_threads(), None)
    workspace = torch.empty(plan.work_size, dtype=torch.uint8)

    def compute_graph() -> torch.Tensor:
        plan.work_data = workspace.data_ptr()
        if status := _compute_graph(graph, plan):
            raise RuntimeError(f"ggml_graph_compute failed with status {status}")
        return out

    return layout.make_implementation(compute_graph)
