"""Evaluates score expressions over a tile. Nodes that depend only on the row, or only on the key, are hoisted."""

import operator
from collections.abc import Callable, Iterable, Iterator
from functools import cache, reduce
from typing import Any, NamedTuple

import torch

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.records import StructureType, cast_to_record, get_record_address
from cann_bench.backends.cpu.compiler.staging import F32, I8, I32, I64, Pointer, Value, Variable
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.data.errors import ErrorCode
from cann_bench.backends.cpu.data.job import Job
from cann_bench.backends.cpu.data.operand import Operand
from cann_bench.backends.cpu.data.tiling import BLOCK_N
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.formats import CODECS
from cann_bench.backends.cpu.micro.operations import OPERATIONS, TYPES
from cann_bench.spec.scores import expressions as expr
from cann_bench.spec.scores.builder import ScoreFunctions
from cann_bench.spec.scores.expressions import BOOL, FLOAT, Expression, find_key_only_nodes, iter_nodes
from cann_bench.spec.tensors import CAPTURED

ValueCache = dict[Expression, Value]
_TABLE_SIZE = BLOCK_N + LANES


class ScoreVariant(NamedTuple):
    """Holds the compile-time constants of the `score_mod` and `mask_mod` micro-kernels."""

    functions: ScoreFunctions
    dtypes: tuple[torch.dtype, ...] = ()  # of the captured tensors


@cache
def make_job_type(variant: ScoreVariant) -> type[Job]:
    """Return a subclass of `Job` with a field for each scalar, tensor and gradient that `variant` uses."""
    functions, captured = variant.functions, CAPTURED[: len(variant.dtypes)]
    fields: dict[str, Any] = {x.argument: float if x.type == FLOAT else int for x in functions.find_nodes("aux_scalar")}
    tensors = [node.argument for node in functions.find_nodes("load_per_head")]
    tensors += [*captured, *(f"{prefix}_{name}" for name in (*tensors, *captured) for prefix in ("grad", "limbs"))]
    return StructureType("Job", (Job,), {"__annotations__": fields | dict.fromkeys(tensors, Operand)})


def find_requirements(expression: Expression) -> list[Expression]:
    return [node for node in expression.iter_nodes() if node.operation == "require"]


def get_conditions(required: Iterable[Expression]) -> list[Expression]:
    return [node.operands[1] for node in required]


class Evaluator:
    def __init__(self, variant: ScoreVariant, job: Job, worker: Worker) -> None:
        self.arguments, self._worker = cast_to_record(make_job_type(variant), get_record_address(job)), worker
        self._dtypes = dict(zip(CAPTURED, variant.dtypes, strict=False))
        self._operations: dict[str, Any] = OPERATIONS | {
            "aux_scalar": self._load_scalar,
            "load_per_head": self._load_head_scalar,
            "element": self._load_elements,
        }
        self._key_tables: dict[Expression, Pointer[Any]] = {}
        self._last_loads: dict[Expression, tuple[Variable, Variable]] = {}

    def evaluate_node(self, expression: Expression, cache: ValueCache) -> Value:
        return expr.lower_expression(expression, self._operations, cache)

    def evaluate_row_nodes(self, row: int, expressions: Iterable[Expression]) -> ValueCache:
        """Return the values of the key-independent nodes of `expressions`, for the vector of rows at `row`."""
        scratch, self._row = self._worker.scratch, row
        self._queries = (scratch.token_idx + row).load() + self._worker.sequence.q_offset
        cache = self._bind_batch_idx()
        cache |= {expr.HEAD_IDX: (scratch.head_idx + row).load().to(I32), expr.Q_IDX: self._queries.to(I32)}
        self._last_loads.clear()
        self._nodes = list(iter_nodes(expressions))
        for node in self._nodes:
            is_computable = node.operation not in ("low", "high") and all(x in cache for x in node.operands)
            if "key" not in node.depends_on and is_computable:
                self.evaluate_node(node, cache)
            elif node.operation == "element" and "key" in node.depends_on and "row" in node.depends_on:
                no_offsets = st.splat(-1).to(TYPES[node.operands[0].type])
                self._last_loads[node] = Variable(no_offsets), Variable(st.splat(0).to(TYPES[node.type]))
        return cache

    def tabulate_keys(self, begin: int, end: int, expressions: Iterable[Expression]) -> None:
        """Store in tables the nodes of `expressions` that depend only on the key, for keys `[begin, end)`."""
        positions, nodes = self._worker.scratch.positions, find_key_only_nodes(*expressions)
        self._key_tables = {x: st.allocate_stack(I32 if x.type == BOOL else TYPES[x.type], _TABLE_SIZE) for x in nodes}
        for key in st.for_range(begin, end, LANES) if self._key_tables else ():
            kv_idx = st.where(st.arange(I64) + key < end, (positions + key).load(), positions[begin])
            cache = self._bind_batch_idx() | {expr.KV_IDX: kv_idx.to(I32)}
            for node, table in self._key_tables.items():
                (table + key).store(self.evaluate_node(node, cache).to(table.element, signed=True))
        self._quotients = _select_quotients([node for node in self._key_tables if not node.is_float])
        if self._quotients:
            self._find_quotient_spans(begin, end)

    def _find_quotient_spans(self, begin: int, end: int) -> None:
        self._span_ends, stop = st.allocate_stack(I64, BLOCK_N), Variable(end)
        for distance in st.for_range(0, end - begin):
            key = end - 1 - distance
            self._span_ends[key], previous = stop.value, st.maximum(key - 1, begin)
            changes = (self._key_tables[node][key] != self._key_tables[node][previous] for node in self._quotients)
            stop.value = st.where(reduce(operator.or_, changes), key, stop.value)

    def get_key_table(self, node: Expression) -> Pointer[Any]:
        """Return the table of `node` from `tabulate_keys`. A bool is stored as 0 or -1."""
        return self._key_tables[node]

    def iter_keys(self, begin: int, end: int, row_cache: ValueCache) -> Iterator[tuple[Value, ValueCache]]:
        """Yield each key in `[begin, end)`, and `row_cache` extended by that key's tabulated values."""
        positions = self._worker.scratch.positions
        origin = positions[0]  # distances from a nearby key are exact in float32
        queries = (self._queries - origin).to(F32)
        for start, stop, span_cache in self._iter_spans(begin, end, row_cache):
            for key in st.for_range(start, stop):
                relative_position = st.constant(positions[key] - origin).to(F32) - queries
                cache = self._load_key_nodes(key, self._key_tables) | span_cache
                yield key, cache | {expr.RELATIVE_POSITION: relative_position}

    def _iter_spans(self, begin: int, end: int, row_cache: ValueCache) -> Iterator[tuple[int, int, ValueCache]]:
        """Yield ranges of keys with equal quotients, such as `kv_idx // 128`, and the nodes that those determine."""
        if not self._quotients:
            yield begin, end, row_cache
            return
        start = Variable(begin)
        for _ in st.while_loop(lambda: start.value < end):
            cache = row_cache | self._load_key_nodes(start.value, self._quotients)
            for node in self._nodes:
                if node not in cache and node.operands and all(x in cache for x in node.operands):
                    self.evaluate_node(node, cache)
            stop = st.minimum(self._span_ends[start.value], end)
            yield start.value, stop, cache
            start.value = stop

    def _load_key_nodes(self, key: Value, nodes: Iterable[Expression]) -> ValueCache:
        values = {node: st.splat(self._key_tables[node][key]) for node in nodes}
        return {node: x < 0 if node.type == BOOL else x for node, x in values.items()}

    def is_in_window(self, row: int, key: Value) -> Value:
        scratch, kv_idx = self._worker.scratch, self._worker.tile.block_start + key
        return ((scratch.key_begins + row).load() <= kv_idx) & ((scratch.key_ends + row).load() > kv_idx)

    def check_requirements(self, required: list[Expression], cache: ValueCache, is_used: Callable[[], Value]) -> None:
        """Report violations of `required` in the lanes of `is_used()`, which is evaluated only if there are any."""
        violations = [~self.evaluate_node(condition, cache) for condition in get_conditions(required)]
        if violations:
            with st.if_then(st.any_lane(reduce(operator.or_, violations))):
                for requirement, lanes in zip(required, violations, strict=True):
                    self.report_violation(requirement, lanes & is_used())

    def report_violation(self, requirement: Expression, lanes: Value) -> None:
        """Record an error if any of `lanes` is set. The call continues within bounds, and then raises."""
        error = self.arguments.error
        with st.if_then(st.any_lane(lanes)):
            if requirement.argument in CAPTURED:
                error.index, error.code = CAPTURED.index(requirement.argument), ErrorCode.CAPTURED_INDEX.value
            else:
                error.code = ErrorCode.DIVISOR.value

    def _bind_batch_idx(self) -> ValueCache:
        return {expr.BATCH_IDX: st.splat(self._worker.sequence.batch_idx).to(I32)}

    def _load_scalar(self, node: Expression) -> Value:
        return st.splat(getattr(self.arguments, node.argument).to(TYPES[node.type]))

    def _load_head_scalar(self, node: Expression) -> Value:
        tensor, heads = getattr(self.arguments, node.argument), self._worker.scratch.head_idx + self._row
        elements = Variable(st.splat(0.0))
        for i in st.for_range(0, LANES):
            address = tensor.get_address(self._worker.sequence.batch_idx, 0, heads[i])
            elements.value = elements.value.insert_lane(i, tensor.load_float(address))
        return elements.value

    def _load_elements(self, node: Expression, offsets: Value) -> Value:
        """Return the elements at `offsets`, reusing the last load if equal, as is common in a table of blocks."""
        if node not in self._last_loads:
            return self._gather_and_decode(node, offsets)
        last_offsets, result = self._last_loads[node]
        with st.if_then(st.any_lane(offsets != last_offsets.value)):
            last_offsets.value, result.value = offsets, self._gather_and_decode(node, offsets)
        return result.value

    def _gather_and_decode(self, node: Expression, offsets: Value) -> Value:
        dtype, address = self._dtypes[node.argument], getattr(self.arguments, node.argument).address
        if node.type == FLOAT:
            return CODECS[dtype].decode(_gather_elements(CODECS[dtype].get_ptr(address), offsets))
        stored = _gather_elements(Pointer.from_address(I8 if node.type == BOOL else TYPES[node.type], address), offsets)
        return stored != 0 if node.type == BOOL else stored


def _gather_elements(elements: Pointer[Any], offsets: Value) -> Value:
    """Return `elements[offsets]`. Consecutive offsets in either direction, as in a relative bias, take one load."""
    result, lanes = Variable(st.splat(0).to(elements.element)), st.arange(offsets.element)
    is_ascending, is_descending = (~st.any_lane(offsets != offsets.extract_lane(0) + step) for step in (lanes, -lanes))
    with st.if_then(is_ascending):
        result.value = (elements + offsets.extract_lane(0).to(I64)).load()
    with st.if_then(is_descending):
        vector = (elements + offsets.extract_lane(LANES - 1).to(I64)).load()
        result.value = st.shuffle(vector, vector, range(LANES)[::-1])
    with st.if_then(~(is_ascending | is_descending)):
        for lane in range(LANES):
            result.value = result.value.insert_lane(lane, elements[offsets.extract_lane(lane).to(I64)])
    return result.value


def _select_quotients(nodes: list[Expression]) -> list[Expression]:
    """Return those of `nodes` that depend on the key only through a quotient."""
    undivided = {expr.KV_IDX}
    for x in iter_nodes(nodes):
        if x.operation not in ("floor_divide", "shift_right") and not undivided.isdisjoint(x.operands):
            undivided.add(x)
    return [node for node in nodes if node not in undivided]
