"""Composes a call's built-in and traced functions, and specializes them for the layouts of its captured tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from typing import NamedTuple

from torch import Tensor

from cann_bench.spec.scores import expressions as ir
from cann_bench.spec.scores.dtypes import get_element_bits
from cann_bench.spec.scores.expressions import BATCH_IDX, HEAD_IDX, INT, KV_IDX, LONG, Expression, make_aux_scalar
from cann_bench.spec.tensors import CAPTURED


class CapturedGrad(NamedTuple):
    """The backward of one load: each pair scatter-adds its final score's gradient times `derivative` at `offset`."""

    tensor: str
    offset: Expression  # into the contiguous gradient
    derivative: Expression  # of the final score with respect to the loaded element
    indices: tuple[Expression, ...]  # of the element, one for each axis

    @property
    def expressions(self) -> tuple[Expression, ...]:
        """Return the offset, the derivative, and the limb width and element count of the tensor's accumulators."""
        limb_bits = make_aux_scalar(f"{self.tensor}_limb_bits", INT)
        return self.offset, self.derivative, limb_bits, make_aux_scalar(f"{self.tensor}_numel", LONG)


class ScoreFunctions(NamedTuple):
    """The expressions that the kernels of one call evaluate."""

    score: Expression
    score_mod_grad: Expression | None  # the derivative of `score` with respect to `SCORE`, or None if it is 1
    mask: Expression | None = None
    captured_grads: tuple[CapturedGrad, ...] = ()

    def find_nodes(self, *operations: str) -> list[Expression]:
        roots = [self.score, self.score_mod_grad, self.mask, *(x for g in self.captured_grads for x in g.expressions)]
        return [node for node in ir.iter_nodes(filter(None, roots)) if node.operation in operations]

    def chain_score_mod(self, score: Expression, derivative: ir.Operand) -> "ScoreFunctions":
        """Return the functions for the new `score`, whose `derivative` is with respect to `self.score`."""
        outer, inner = ir.to_expression(derivative), self.score_mod_grad
        score_mod_grad = inner if outer == ir.make_constant(1.0) else outer if inner is None else outer * inner
        captured_grads = tuple(grad._replace(derivative=outer * grad.derivative) for grad in self.captured_grads)
        return ScoreFunctions(score, score_mod_grad, self.mask, captured_grads)


class CapturedSpecialization(NamedTuple):
    """The properties of a captured tensor that are compile-time constants."""

    bits: int  # the type of its elements
    unit_strides: tuple[bool, ...]
    needs_int64: bool  # whether a size or an offset may exceed `INDEX_BITS`

    @staticmethod
    def from_tensor(tensor: Tensor) -> "CapturedSpecialization":
        extent = sum(size * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        needs_int64 = max(tensor.numel(), extent) >= 1 << ir.INDEX_BITS - 1
        return CapturedSpecialization(
            get_element_bits(tensor.dtype), tuple(x == 1 for x in tensor.stride()), needs_int64
        )


def iter_layout_scalars(name: str, tensor: Tensor) -> Iterator[tuple[str, int]]:
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
        yield from ((f"{name}_size{axis}", size), (f"{name}_stride{axis}", stride))


@lru_cache(maxsize=1024)
def build_score_functions(
    functions: ScoreFunctions,
    graph: Expression | None,
    captured: tuple[CapturedSpecialization, ...],
    grad_slots: tuple[int, ...],
    alibi: CapturedSpecialization | None = None,
) -> ScoreFunctions:
    """Return the built-in `functions` followed by `graph`, which `runtime.tracing.trace_graph` returned.

    The captured tensors in `grad_slots` get gradients, and so does `alibi_slopes` unless `alibi` is None.
    """
    if alibi is not None:
        alibi_indices = (BATCH_IDX, HEAD_IDX)[-len(alibi.unit_strides) :]
        functions = _add_captured_grad(functions, "alibi_slopes", alibi, -abs(ir.RELATIVE_POSITION), *alibi_indices)
    for output in _specialize_graph(graph, functions.score, captured).operands if graph else ():
        if output.operation == "score_mod":
            functions = functions.chain_score_mod(*output.operands)
        elif output.operation == "mask_mod":
            functions = functions._replace(mask=output.operands[0])
        elif (slot := output.argument) in grad_slots:
            functions = _add_captured_grad(functions, CAPTURED[slot], captured[slot], *output.operands)
    return functions


def _add_captured_grad(
    functions: ScoreFunctions, name: str, layout: CapturedSpecialization, derivative: Expression, *indices: Expression
) -> ScoreFunctions:
    grad = CapturedGrad(name, _compute_offsets(name, layout, indices)[1], derivative, indices)
    return functions._replace(captured_grads=(*functions.captured_grads, grad))


def _specialize_graph(graph: Expression, score: Expression, captured: Sequence[CapturedSpecialization]) -> Expression:
    """Return `graph` with `score` substituted for `SCORE`, and with address arithmetic for each "load" node."""
    new_nodes = {ir.SCORE: score}
    for node in graph.iter_nodes(new_nodes):
        operands = tuple(new_nodes[operand] for operand in node.operands)
        if node.operation == "load":
            name, layout = CAPTURED[node.argument], captured[node.argument]
            element = ir.load_element(name, _compute_offsets(name, layout, operands)[0], layout.bits)
            new_nodes[node] = ir.to_type(element, node.bits)  # older texts load every integer tensor as int64
        else:
            new_nodes[node] = replace(node, operands=operands)
    return new_nodes[graph]


def _compute_offsets(name: str, layout: CapturedSpecialization, indices: Sequence[Expression]) -> list[Expression]:
    """Return the strided and the contiguous offset of an element. An index that is out of range is replaced by 0."""
    bits = LONG if layout.needs_int64 else ir.INDEX_BITS

    def multiply_by(stride: Expression | None, x: Expression) -> Expression:
        return x if stride is None else Expression("multiply", (x, stride), bits=bits)

    def sum_terms(terms: list[Expression]) -> Expression:
        terms.sort(key=lambda term: "key" in term.depends_on)  # so that a partial sum is invariant in the key loop
        return reduce(lambda a, b: Expression("add", (a, b), bits=bits), terms or [ir.make_constant(0)])

    strided_terms, contiguous_terms, contiguous_stride = [], [], None
    for axis, index in reversed(list(enumerate(indices))):
        size = make_aux_scalar(f"{name}_size{axis}", bits)
        stride = None if layout.unit_strides[axis] else make_aux_scalar(f"{name}_stride{axis}", bits)
        if index not in (BATCH_IDX, HEAD_IDX, KV_IDX):  # these are never negative
            index = ir.where(index < 0, index + size, index)
        in_range = (index >= 0) & (index < size)
        index = ir.attach_assertion(ir.narrow_integer(ir.where(in_range, index, 0), bits), in_range, name)
        strided_terms.append(multiply_by(stride, index))
        contiguous_terms.append(multiply_by(contiguous_stride, index))
        contiguous_stride = multiply_by(contiguous_stride, size)
    return [sum_terms(strided_terms), sum_terms(contiguous_terms)]
