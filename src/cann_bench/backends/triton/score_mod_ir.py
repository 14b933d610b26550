"""A call's `score_mod` and `mask_mod` as lists of instructions, which `steps.score_mod` unrolls at compile time."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

from cann_bench.backends.triton.views import Views
from cann_bench.spec.scores import bounds
from cann_bench.spec.scores.builder import ScoreFunctions
from cann_bench.spec.scores.expressions import DOUBLE, FLOAT, SCORE, Expression


@dataclass(frozen=True)
class Instruction:
    operation: str
    operands: tuple[int, ...] = ()  # the indices of earlier instructions
    argument: Any = None  # a constant's value, or an index into `aux_scalars`, `Views` or `Views.captured`
    bits: int = FLOAT  # the type of its result


@dataclass(frozen=True, eq=False)
class IRFunction:
    """Straight-line code. It is not a tuple, which Triton would flatten into separate constants."""

    instructions: tuple[Instruction, ...]  # the first is the score itself
    results: tuple[int, ...]

    @cached_property
    def digest(self) -> str:
        """A hash of its text, which tells 0.0 from -0.0 and in which NaN equals itself."""
        return hashlib.sha256(repr((self.instructions, self.results)).encode()).hexdigest()[:32]

    def __repr__(self) -> str:
        return self.digest  # short, since Triton puts it in the names of specialized functions

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IRFunction) and self.digest == other.digest


@dataclass(frozen=True)
class ScoreModIR:
    """The functions that one kernel evaluates, each None if it is absent, and the run-time arguments that they read."""

    score: IRFunction | None = None  # returns the new score, then its derivative if that is needed and is not 1
    mask: IRFunction | None = None
    mask_bounds: IRFunction | None = None  # returns whether a row's keys are all unmasked, and whether any may be
    captured_grads: IRFunction | None = None  # returns the `expressions` of each `CapturedGrad`
    aux_scalars: tuple[tuple[str, int], ...] = ()  # the names and types of `AttentionSizes.aux_scalars`
    captured: tuple[str, ...] = ()  # the names of `Views.captured`: each term's gradient and limbs, then the inputs
    is_user_defined: bool = False  # rather than a built-in bias

    @property
    def uses_float64(self) -> bool:
        functions = filter(None, (self.score, self.mask, self.captured_grads))
        return any(instruction.bits == DOUBLE for function in functions for instruction in function.instructions)


@lru_cache(maxsize=1024)
def build_score_mod_ir(
    functions: ScoreFunctions, is_user_defined: bool, with_score_grad: bool, with_captured_grads: bool
) -> ScoreModIR:
    """Return the IR of `functions`. Every kernel of a call gets the same `aux_scalars`."""
    score, score_grad, mask, terms = functions
    terms = terms if with_captured_grads else ()
    aux_scalars = {node.argument: node.type for node in functions.find_nodes("aux_scalar")}
    accumulators = [f"{kind}_{term.tensor}" for term in terms for kind in ("grad", "limbs")]
    captured = (*accumulators, *dict.fromkeys(node.argument for node in functions.find_nodes("element")))
    arguments = {"aux_scalar": tuple(aux_scalars), "load_per_head": Views._fields, "element": captured}
    score_results = [score, score_grad] if with_score_grad and score_grad is not None else [score]
    grad_results = [expression for term in terms for expression in term.expressions]
    assemble = partial(_assemble_function, arguments)
    return ScoreModIR(
        score=None if score_results == [SCORE] else assemble(score_results),
        mask=None if mask is None else assemble([mask]),
        mask_bounds=None
        if mask is None
        else assemble(bounds.bound_by_key_reductions(mask), bounds.find_reduced_nodes(mask)),
        captured_grads=assemble(grad_results) if terms else None,
        aux_scalars=tuple(aux_scalars.items()),
        captured=captured,
        is_user_defined=is_user_defined,
    )


def _assemble_function(
    arguments: Mapping[str, tuple[str, ...]], results: Sequence[Expression], reduced: Sequence[Expression] = ()
) -> IRFunction:
    """Return the code of `results`, which may use the minimum and maximum over keys of each node in `reduced`.

    `arguments` has the names that each operation can read.
    """
    instructions, indices = [Instruction("score")], {SCORE: 0}
    reductions = {extreme: node for node in reduced for extreme in bounds.make_min_max_nodes(node)}

    def emit_instructions(root: Expression) -> int:
        for node in root.iter_nodes(indices):
            if node.operation == "require":  # a kernel cannot raise an error
                indices[node] = indices[node.operands[0]]
            elif node not in indices:
                operation, operands = (
                    (node.operation, (reductions[node],)) if node in reductions else _select_operation(node)
                )
                argument = node.argument if operation == "constant" else None
                if operation in arguments:
                    argument = arguments[operation].index(node.argument)
                instruction = Instruction(operation, tuple(map(emit_instructions, operands)), argument, node.type)
                indices[node] = len(instructions)
                instructions.append(instruction)
        return indices[root]

    result_indices = tuple(map(emit_instructions, results))
    return IRFunction(tuple(instructions), result_indices)


def _select_operation(node: Expression) -> tuple[str, tuple[Expression, ...]]:
    """Return the operation and the operands that compute `node`.

    A score is inexact already, so arithmetic on it takes faster instructions that round differently. All else rounds
    as in PyTorch, since a function may compare a result or take its floor.
    """
    if node.operation == "divide" and "score" in node.depends_on:
        return "divide_approx", node.operands
    if node.operation == "subtract" and node.type == FLOAT:
        minuend, product = node.operands
        if "score" in minuend.depends_on and product.operation == "multiply":  # as in ALiBi
            return "subtract_product", (minuend, *product.operands)
    return node.operation, node.operands
