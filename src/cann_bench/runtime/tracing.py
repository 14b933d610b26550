"""Traces the text of a `Recording` to expressions with `make_fx`, and differentiates it with autograd."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, lru_cache
from importlib import import_module
from itertools import count
from typing import Any

import torch
from torch import Tensor

from cann_bench.runtime.internals import get_core_decompositions
from cann_bench.spec.scores import expressions as ir
from cann_bench.spec.scores.aten import LOWERINGS, cast_expression
from cann_bench.spec.scores.dtypes import check_dtype, get_compute_dtype, get_element_bits
from cann_bench.spec.scores.expressions import Expression
from cann_bench.spec.scores.replay import INPUT_DTYPES, SCALAR_DTYPES, parse_instruction, replay_text

_INPUTS = ir.SCORE, ir.BATCH_IDX, ir.HEAD_IDX, ir.Q_IDX, ir.KV_IDX
_SCALAR_TYPES = {"small": ("integer", ir.INDEX_BITS), "long": ("integer", ir.LONG), "float": ("float", ir.DOUBLE)}


@lru_cache(maxsize=1024)
def trace_graph(text: str, on_cpu: bool) -> Expression:
    """Return a node whose operands are the outputs of `text`, which `spec.scores.builder` specializes for a call.

    They are `score_mod(score, derivative)`, `mask_mod(mask)`, and `captured_grad(derivative, *indices)` for each
    differentiable `load(*indices)`. The argument of the last two is the tensor's slot.
    """
    # Importing `make_fx` takes over a second, so a CPU keeps the graph in the disk cache of its kernels.
    disk_cache = import_module("cann_bench.backends.cpu.compiler.disk_cache") if on_cpu else None
    key = f"graph for PyTorch {torch.__version__}: {text}"
    if disk_cache and (serialized := disk_cache.read_entry(key)):
        return _deserialize_graph(serialized)
    graph = _get_tracing_thread(os.getpid()).submit(_trace_text, text).result()
    if disk_cache:
        disk_cache.write_entry(key, _serialize_graph(graph))
    return graph


def _serialize_graph(graph: Expression) -> bytes:
    indices = {node: index for index, node in enumerate(graph.iter_nodes())}  # flat, since `pickle` would recurse
    rows = [(x.operation, [indices[y] for y in x.operands], x.argument, x.bits, sorted(x.depends_on)) for x in indices]
    return json.dumps(rows).encode()


def _deserialize_graph(serialized: bytes) -> Expression:
    nodes: list[Expression] = []
    for operation, operands, argument, bits, depends_on in json.loads(serialized):
        nodes.append(Expression(operation, tuple(nodes[i] for i in operands), argument, bits, frozenset(depends_on)))
    return nodes[-1]


@cache
def _get_tracing_thread(process_id: int) -> ThreadPoolExecutor:
    """Return a thread without the caller's modes, in which autograd works even if the caller runs below it.

    Each process has one, since `make_fx` patches globals. It never exits, since a CUDA build of PyTorch without a GPU
    keeps using a device guard that belongs to the first thread to trace.
    """
    return ThreadPoolExecutor(1)


def _trace_text(text: str) -> Expression:
    from torch.fx.experimental.proxy_tensor import make_fx

    # Scalars and loaded elements become extra inputs, which leaves only pointwise ops to trace.
    leaves = [x for x in map(parse_instruction, text.split(";")) if x.function in ("load", *SCALAR_DTYPES)]
    examples = [torch.ones((), dtype=dtype, device="cpu") for dtype in INPUT_DTYPES]
    for leaf in leaves:
        dtype = SCALAR_DTYPES.get(leaf.function) or get_compute_dtype(leaf.dtypes[0], torch.float32)
        requires_grad = leaf.function == "load" and dtype.is_floating_point
        examples.append(torch.ones((), dtype=dtype, device="cpu", requires_grad=requires_grad))
    # Autograd counts devices once. After `make_fx` it would count a fake GPU, and then fail in forked processes.
    torch.autograd.grad(examples[0].requires_grad_(), examples[0])

    def run_with_grads(*inputs: Tensor) -> tuple[Any, ...]:
        leaf_indices: list[tuple[Tensor, ...]] = []

        def read_leaf(kind: str, slot: int = 0, dtype: Any = None, *indices: Tensor) -> Tensor:
            if any(index.dtype != torch.int64 for index in indices):
                raise IndexError("score_mod and mask_mod must index with integers: convert the index with long()")
            leaf_indices.append(indices)
            return inputs[len(_INPUTS) + len(leaf_indices) - 1]

        results, grads = replay_text(text, inputs[: len(_INPUTS)], read_leaf), []
        if "score_mod" in results and results["score_mod"].requires_grad:
            variables = [x for x in inputs if x.requires_grad]
            derivatives = torch.autograd.grad(results["score_mod"], variables, allow_unused=True)
            grads = list(zip(variables, derivatives, strict=True))
        return results, grads, leaf_indices

    decompositions = {op: rule for op, rule in get_core_decompositions().items() if _get_op_name(op) not in LOWERINGS}
    return _lower_module(make_fx(run_with_grads, decompositions, "fake")(*examples), leaves)  # fakes divide by 0 safely


def _get_op_name(op: Any) -> str:
    return op.__name__.partition(".")[0]


def _lower_module(module: Any, leaves: list[Any]) -> Expression:
    """Return the result of `trace_graph` for the FX `module`, whose extra inputs are the instructions `leaves`."""
    inputs = module.graph.find_nodes(op="placeholder")
    results, grads, leaf_indices = module.graph.process_outputs(module.graph.output_node().args[0])
    values, loads, counters = dict(zip(inputs, _INPUTS, strict=False)), {}, {"integer": count(), "float": count()}
    for node, leaf, indices in zip(inputs[len(_INPUTS) :], leaves, leaf_indices, strict=True):
        if leaf.function == "load":
            loads[node] = indices, leaf.arguments[0].value, get_element_bits(leaf.dtypes[0])
        else:
            prefix, bits = _SCALAR_TYPES[leaf.function]
            values[node] = ir.make_aux_scalar(f"{prefix}{next(counters[prefix])}", bits)

    def lower_node(root: Any) -> Expression:
        for node in ir.iter_postorder([root], lambda x: loads[x][0] if x in loads else _get_operands(x), values):
            if node in loads:
                indices, slot, bits = loads[node]
                values[node] = Expression("load", tuple(values[x] for x in indices), slot, bits)
            else:
                values[node] = _lower_op(node, values)
        return values[root]

    grads, outputs = {variable: grad for variable, grad in grads if grad is not None}, []
    if "score_mod" in results:
        score = lower_node(results["score_mod"])  # first, so that an error names the user's op and not its derivative
        derivative = lower_node(grads.pop(inputs[0])) if inputs[0] in grads else ir.make_constant(0.0)
        outputs.append(Expression("score_mod", (score, derivative)))
    if "mask_mod" in results:
        outputs.append(Expression("mask_mod", (lower_node(results["mask_mod"]),)))
    for variable, grad in grads.items():
        derivative, load = ir.to_type(lower_node(grad), ir.FLOAT), lower_node(variable)
        outputs.append(Expression("captured_grad", (derivative, *load.operands), load.argument))
    return Expression("outputs", tuple(outputs))


def _get_operands(node: Any) -> list[Any]:
    """Return the FX nodes whose values `node` reads, or raise `NotImplementedError` if it has no lowering."""
    if node.op == "get_attr":
        return []
    name = _get_op_name(node.target)
    if name not in LOWERINGS or "decimals" in node.kwargs:
        raise NotImplementedError(f"score_mod and mask_mod cannot use {name} ({node.target})")
    if (example := node.meta["val"]).numel() != 1:
        raise NotImplementedError(f"score_mod and mask_mod cannot use {name} to create shape {list(example.shape)}")
    return [] if name == "full_like" else node.all_input_nodes


def _lower_op(node: Any, values: dict[Any, Any]) -> Expression:
    if node.op == "get_attr":
        constant = getattr(node.graph.owning_module, node.target)
        dtype, value = check_dtype(constant.dtype), ir.make_constant(constant.item())
    else:
        dtype = check_dtype(node.meta["val"].dtype)
        arguments, keywords = torch.fx.map_arg((node.args, node.kwargs), lambda x: values.get(x))
        value = LOWERINGS[_get_op_name(node.target)](*arguments, **keywords)
    return cast_expression(value, dtype)
