"""Evaluates an `IRFunction` on a tile. Its instructions are constants, so only their arithmetic is compiled."""

from typing import NamedTuple

import triton
import triton.language as tl

from cann_bench.backends.triton.configs import AttentionConfig
from cann_bench.backends.triton.sizes import AttentionSizes
from cann_bench.backends.triton.steps.arithmetic import cast_to_type, evaluate_operation, make_constant
from cann_bench.backends.triton.steps.axes import expand_keys, expand_rows
from cann_bench.backends.triton.steps.rows import RowBlock, get_query_ptrs
from cann_bench.backends.triton.steps.scheduler import SeqlenInfo
from cann_bench.backends.triton.steps.spec_functions import get_key_begin
from cann_bench.backends.triton.views import TensorView, Views


class ScoreCoords(NamedTuple):
    """The rows and keys of a tile of scores."""

    seqlen: SeqlenInfo
    rows: RowBlock
    key: tl.tensor  # [block_n], positions within the sequence


@triton.jit
def _compute_relative_position(coords: ScoreCoords, config: AttentionConfig) -> tl.tensor:
    """Return each key's position minus each query's, in float32.

    A query's position has 64 bits, and may lie far outside its sequence. So both are measured from the nearest position
    inside, which leaves 32-bit arithmetic for each score.
    """
    position = coords.seqlen.q_offset + coords.rows.token
    nearest = get_key_begin(position, 0, coords.seqlen.seqlen_k)
    key_distance = expand_keys(coords.key, config.row_axis) - expand_rows(nearest.to(tl.int32), config.row_axis)
    return key_distance.to(tl.float32) + expand_rows((nearest - position).to(tl.float32), config.row_axis)


@triton.jit
def _load_head_parameter(view: TensorView, coords: ScoreCoords, config: AttentionConfig) -> tl.tensor:
    """Return each row's element of `view`. An invalid row gets 1, since a function may divide by it."""
    mask = coords.rows.is_valid & ~(coords.seqlen.is_invalid | coords.seqlen.is_padding)
    value = tl.load(get_query_ptrs(view, coords.seqlen, coords.rows), mask=mask, other=1.0)
    return expand_rows(value.to(tl.float32), config.row_axis)


@triton.jit
def _evaluate_leaf(
    function: tl.constexpr,
    index: tl.constexpr,
    coords: ScoreCoords,
    views: Views,
    sizes: AttentionSizes,
    config: AttentionConfig,
) -> tl.tensor:
    instruction: tl.constexpr = function.instructions[index]
    if instruction.operation == "constant":
        value = make_constant(instruction.argument, instruction.bits)
    elif instruction.operation == "aux_scalar":
        value = cast_to_type(sizes.aux_scalars[instruction.argument], instruction.bits)
    elif instruction.operation == "sequence":
        value = coords.seqlen.batch_idx
    elif instruction.operation == "head":
        value = expand_rows(coords.rows.head, config.row_axis)
    elif instruction.operation == "query":
        value = expand_rows(coords.seqlen.q_offset.to(tl.int32) + coords.rows.token, config.row_axis)
    elif instruction.operation == "key":
        value = expand_keys(coords.key, config.row_axis)
    elif instruction.operation == "relative_position":
        value = _compute_relative_position(coords, config)
    else:
        value = _load_head_parameter(views[instruction.argument], coords, config)
    return value


@triton.jit
def _evaluate_node(function: tl.constexpr, index: tl.constexpr, operands: tl.tuple, captured: tl.tuple) -> tl.tensor:
    instruction: tl.constexpr = function.instructions[index]
    if instruction.operation == "element":  # its offset is in bounds even for invalid rows and keys
        value = cast_to_type(tl.load(captured[instruction.argument] + operands[0]), instruction.bits)
    elif instruction.operation == "low":
        value = cast_to_type(tl.min(_widen_bool(operands[0]), 1, keep_dims=True), instruction.bits)
    elif instruction.operation == "high":
        value = cast_to_type(tl.max(_widen_bool(operands[0]), 1, keep_dims=True), instruction.bits)
    else:
        value = evaluate_operation(instruction, operands)
    return value


@triton.jit
def _widen_bool(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32) if x.dtype == tl.int1 else x


@triton.jit
def evaluate_function(
    function: tl.constexpr,
    scores: tl.tensor,
    coords: ScoreCoords,
    views: Views,
    sizes: AttentionSizes,
    config: AttentionConfig,
) -> tl.tuple:
    """Return the results of `function` at `coords`. Each has only the axes that it varies along.

    Triton 3.6 can pass `function` only from a variable that is declared `tl.constexpr`.
    """
    values: tl.tuple = (scores,)
    for index in tl.static_range(1, len(function.instructions)):
        if len(function.instructions[index].operands) == 0:
            values += (_evaluate_leaf(function, index, coords, views, sizes, config),)
        else:
            operands: tl.tuple = ()
            for i in tl.static_range(len(function.instructions[index].operands)):
                operands += (values[function.instructions[index].operands[i]],)
            values += (_evaluate_node(function, index, operands, views.captured),)
    results: tl.tuple = ()
    for i in tl.static_range(len(function.results)):
        results += (values[function.results[i]],)
    return results
