"""Interprets the text of a `Recording` with PyTorch ops: for tracing, for the reference and for ONNX export."""

import ast
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cann_bench.spec.scores import dtypes
from cann_bench.spec.scores.dtypes import ValueType, check_dtype, get_compute_dtype

NAMESPACES = {"Tensor": Tensor, "torch": torch, "functional": torch.nn.functional, "special": torch.special}
SCALAR_DTYPES = {"small": torch.int64, "long": torch.int64, "float": torch.float64}  # by the instruction that reads one
INPUT_DTYPES = torch.float32, *[torch.int64] * 4  # score, b, h, q_idx and kv_idx
INPUT_TYPES = tuple(ValueType(dtype, depends_on_score=index == 0) for index, dtype in enumerate(INPUT_DTYPES))
MAX_INSTRUCTIONS = 8192  # for both functions together; compile time grows faster than the instruction count

_CASTS = frozenset((*dtypes.CAST_METHODS, "type_as"))  # only older texts have `type_as`
# Each returns one of its operands, so its result needs no rounding.
_SELECTIONS = frozenset(
    ("where", "masked_fill", "minimum", "maximum", "clamp", "clip", "clamp_min", "clamp_max", "relu", "detach", "clone")
)


class RecordedInstruction(NamedTuple):
    function: str  # "load", "constant", "weak", "score_mod", "mask_mod", a key of `SCALAR_DTYPES`, or "namespace.op"
    op_name: str  # `function` without its namespace and an operator's underscores
    arguments: list[ast.expr]
    keywords: dict[str, ast.expr]
    operands: tuple[int, ...]  # the indices of the values that it reads
    dtypes: tuple[torch.dtype, ...]  # the dtypes among its arguments


def check_instruction_count(count: int) -> None:
    if count > MAX_INSTRUCTIONS:
        raise ValueError(
            f"score_mod and mask_mod may have at most {MAX_INSTRUCTIONS} operations together, counting each scalar and "
            "each tensor element that they read: precompute a table and index it instead"
        )


@lru_cache(maxsize=2 * MAX_INSTRUCTIONS)
def parse_instruction(text: str) -> RecordedInstruction:
    call: Any = ast.parse(text, mode="eval").body
    function, keywords = ast.unparse(call.func), {keyword.arg: keyword.value for keyword in call.keywords}
    nodes = [node for argument in (*call.args, *keywords.values()) for node in ast.walk(argument)]
    operands = tuple(int(node.id[1:]) for node in nodes if isinstance(node, ast.Name) and node.id.startswith("v"))
    dtype_arguments = tuple(check_dtype(getattr(torch, x.attr)) for x in nodes if isinstance(x, ast.Attribute))
    op_name = function.rpartition(".")[2].strip("_")
    return RecordedInstruction(function, op_name, call.args, keywords, operands, dtype_arguments)


def extend_types(types: list[ValueType], instructions: Iterable[str]) -> None:
    """Append the result type of each of `instructions` to `types`, which holds those of all earlier values."""
    for text in instructions:
        types.append(_infer_type(text, tuple(types[index] for index in parse_instruction(text).operands)))


@lru_cache(maxsize=2 * MAX_INSTRUCTIONS)
def _infer_type(text: str, operands: tuple[ValueType, ...]) -> ValueType:
    instruction = parse_instruction(text)
    match instruction.function:
        case "small" | "long" | "float" | "weak":
            return ValueType(SCALAR_DTYPES.get(instruction.function, torch.float64), is_weak=True)
        case "load":
            return ValueType(instruction.dtypes[0])
        case "constant":
            return ValueType(
                torch.bool if isinstance(ast.literal_eval(instruction.arguments[0]), bool) else torch.int64
            )
        case "score_mod":
            return ValueType(torch.float32, depends_on_score=True)
        case "mask_mod" if operands[0].dtype.is_floating_point:
            raise TypeError(f"mask_mod must return a bool, got {operands[0].dtype}: add a bias in score_mod instead")
        case "mask_mod":
            return ValueType(torch.bool)
    # The caller's dispatch modes must not see an op that runs only on a cache miss, and a new thread has none.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_probe_type, instruction, operands).result()


def _probe_type(instruction: RecordedInstruction, operands: tuple[ValueType, ...]) -> ValueType:
    """Return the result type of `instruction` by running it on 0-d ones, which are safe divisors."""
    common, is_cast = dtypes.promote_operands(operands), instruction.op_name in _CASTS
    samples = [torch.ones((), dtype=common if x.is_weak else x.dtype, device="cpu") for x in operands]
    dtype = check_dtype(_call_op(instruction, dict(zip(instruction.operands, samples, strict=True))).dtype)
    if dtype.is_floating_point and not common.is_floating_point and not instruction.dtypes and not is_cast:
        common = dtype = torch.float32  # the meaning of a text must not depend on `torch.get_default_dtype()`
    operand_dtype = common if dtype in (common, torch.bool) and not is_cast else None
    return ValueType(dtype, False, any(x.depends_on_score for x in operands), operand_dtype)


def replay_text(text: str, inputs: Sequence[Tensor], read_leaf: Callable[..., Tensor]) -> dict[str, Tensor]:
    """Return the results of "score_mod" and "mask_mod" in `text`, for `inputs`: the score and the four indices.

    `read_leaf(kind)` returns the next scalar for a key of `SCALAR_DTYPES`, and `read_leaf("load", slot, compute_dtype,
    *indices)` an element. Values are eager PyTorch's, but float32 arithmetic on the score takes the score's dtype.
    """
    values, results, types, score_dtype = list(inputs), {}, list(INPUT_TYPES), inputs[0].dtype
    instructions = text.split(";") if text else []
    check_instruction_count(len(instructions))
    extend_types(types, instructions)
    for instruction, result_type in zip(map(parse_instruction, instructions), types[len(inputs) :], strict=True):
        function, operands = instruction.function, {index: values[index] for index in instruction.operands}
        arguments = (_evaluate_argument(node, operands, score_dtype) for node in instruction.arguments)
        if function in ("score_mod", "mask_mod"):
            value = results[function] = next(arguments).to(get_compute_dtype(result_type.dtype, score_dtype))
        elif function == "constant":
            value = torch.full((), next(arguments), dtype=result_type.dtype, device=inputs[0].device)
        elif function == "weak":
            value = next(arguments)
        elif function == "load" or function in SCALAR_DTYPES:
            value = read_leaf(function, *arguments)
        else:
            value = _emulate_op(instruction, operands, types, result_type, score_dtype)
        values.append(value)
    return results


def _emulate_op(
    instruction: RecordedInstruction,
    operands: dict[int, Tensor],
    types: list[ValueType],
    result_type: ValueType,
    score_dtype: torch.dtype,
) -> Tensor:
    """Return the result of `instruction` in its compute dtype. `operands` and `types` are indexed by value."""

    def cast_value(x: Tensor, dtype: torch.dtype) -> Tensor:
        is_score_arithmetic = dtype == torch.float32 and result_type.depends_on_score
        return dtypes.cast_tensor(x, score_dtype if is_score_arithmetic else dtype, score_dtype)

    op_name, dtype, common = instruction.op_name, result_type.dtype, result_type.operand_dtype
    if op_name in _CASTS:
        index = instruction.operands[0]
        return operands[index] if types[index].dtype == dtype else cast_value(operands[index], dtype)

    for index, x in operands.items():
        if common is not None and types[index].dtype not in (common, torch.bool):
            operands[index] = cast_value(x, common)
    if common in dtypes.HALF_DTYPES and op_name == "truediv" and types[instruction.operands[0]].is_weak:
        # PyTorch divides a Python scalar by multiplying it by a reciprocal, and so rounds twice.
        dividend, divisor = (operands[index] for index in instruction.operands)
        return cast_value(cast_value(divisor.reciprocal(), dtype) * dividend, dtype)

    value = _call_op(instruction, operands, score_dtype)
    if op_name in ("floordiv", "floor_divide"):  # PyTorch has no derivative for it
        value = value.detach()
    if op_name == "nan_to_num" and dtype.is_floating_point and dtype != value.dtype:
        limits = torch.finfo(dtype)  # infinities became the limits of the compute dtype instead
        value = torch.where(value.abs() == torch.finfo(value.dtype).max, value.clamp(limits.min, limits.max), value)
    is_exact = op_name in _SELECTIONS or (op_name in ("abs", "neg") and dtype.is_floating_point)
    return value if dtype == common and is_exact else cast_value(value, dtype)


def _call_op(instruction: RecordedInstruction, operands: dict[int, Tensor], score_dtype: Any = None) -> Tensor:
    namespace, _, name = instruction.function.partition(".")
    arguments = [_evaluate_argument(node, operands, score_dtype) for node in instruction.arguments]
    keywords = {key: _evaluate_argument(node, operands, score_dtype) for key, node in instruction.keywords.items()}
    value = getattr(NAMESPACES[namespace], name)(*arguments, **keywords)
    if not isinstance(value, Tensor):
        raise NotImplementedError(f"score_mod and mask_mod cannot use {name}, which returns a {type(value).__name__}")
    return value


def _evaluate_argument(node: ast.expr, values: dict[int, Tensor], score_dtype: torch.dtype | None) -> Any:
    """Return the value of `node`. Unless `score_dtype` is None, a dtype is replaced by its compute dtype."""
    match node:
        case ast.Name(id=name):
            return float(name) if name in ("inf", "nan") else values[int(name[1:])]
        case ast.UnaryOp(operand=operand):
            return -_evaluate_argument(operand, values, score_dtype)
        case ast.Tuple(elts=items):
            return tuple(_evaluate_argument(item, values, score_dtype) for item in items)
        case ast.Attribute(attr=name):
            return getattr(torch, name) if score_dtype is None else get_compute_dtype(getattr(torch, name), score_dtype)
    return ast.literal_eval(node)


def evaluate_broadcast(
    text: str, integers: Sequence[int], floats: Sequence[float], captured: Sequence[Tensor], inputs: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Return the results of `replay_text` for `inputs` that broadcast together. An index out of range is clamped."""
    scalars = {torch.int64: iter(integers), torch.float64: iter(floats)}
    make_scalar = partial(torch.full, (), device=inputs[0].device)

    def read_leaf(kind: str, slot: int = 0, dtype: Any = None, *indices: Tensor) -> Tensor:
        if kind in SCALAR_DTYPES:
            return make_scalar(next(scalars[SCALAR_DTYPES[kind]]), dtype=SCALAR_DTYPES[kind])
        tensor, offset = captured[slot].to(dtype), make_scalar(0)
        for index, size in zip(indices, tensor.shape, strict=True):
            offset = offset * size + torch.where(index < 0, index + size, index).clamp(0, size - 1)
        return tensor.reshape(-1).index_select(0, offset.reshape(-1)).reshape(offset.shape)

    return replay_text(text, inputs, read_leaf)
