"""Runs a kernel's scalar code and control flow, and records each partition's events.

Tensors and floats are opaque, and have the value None. No scalar is read from shared memory, so a partition's events
are the same under every schedule.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from backends.triton.synchronization.events import Cell, Event, Kind, Trace
from backends.triton.synchronization.parser import Operation, Region
from backends.triton.synchronization.scalars import make_evaluator

Arguments = Sequence[int | float | Sequence[int]]
"""A kernel's parameters in order. A pointer from which the kernel loads scalars is given as the elements behind it."""

THREADS_PER_WARP = 32
EVENT_KINDS = {
    "ttng.init_barrier": Kind.INIT,
    "ttng.wait_barrier": Kind.WAIT,
    "ttng.arrive_barrier": Kind.ARRIVE,
    "ttng.async_copy_mbarrier_arrive": Kind.COPY_ARRIVE,
    "ttg.async_copy_global_to_local": Kind.COPY,
    "ttg.local_load": Kind.LOAD,
    "ttg.local_store": Kind.STORE,
    "ttng.fence_async_shared": Kind.FENCE,
    "ttng.warp_group_dot": Kind.WGMMA,
    "ttng.warp_group_dot_wait": Kind.WGMMA_WAIT,
}
_TERMINATORS = {"scf.yield", "scf.condition", "ttg.warp_yield"}


class UnsupportedKernelError(Exception):
    """The kernel synchronizes in a way that the interpreter does not model."""


class _Pointer(NamedTuple):
    elements: Sequence[int]
    offset: int


class _Descriptor(NamedTuple):
    allocation: Operation
    box: tuple[range, ...]  # the indices in each dimension of the allocation
    dimensions: tuple[int, ...]  # the allocation's dimension for each of the descriptor's


class _Accumulator(NamedTuple):
    """The result of a wgmma. The compiler may schedule a use anywhere after the definition, so `use` is there."""

    use: Event


def trace_program(kernel: Region, arguments: Arguments, program_id: int, grid_size: int) -> Trace:
    """Return the events of program `program_id` in a launch of `kernel`."""
    program = _Program(program_id, grid_size)
    values = [_Pointer(argument, 0) if isinstance(argument, Sequence) else argument for argument in arguments]
    _Partition(program, kernel.num_warps).run_region(kernel, values)
    program.assign_cells()
    return [[event for event in events if event not in program.unused_accumulators] for events in program.trace]


class _Program:
    def __init__(self, program_id: int, grid_size: int) -> None:
        self.grid_values = {"tt.get_program_id": program_id, "tt.get_num_programs": grid_size}
        self.trace: Trace = []
        self.descriptors: dict[Event, list[_Descriptor]] = {}
        self.unused_accumulators: set[Event] = set()

    def assign_cells(self) -> None:
        """Cut each allocation at the boundaries of all its descriptors, and give each event the cells it covers."""
        boundaries = defaultdict(set)
        for allocation, box, _ in itertools.chain(*self.descriptors.values()):
            for dimension, indices in enumerate(box):
                boundaries[allocation, dimension] |= {indices.start, indices.stop}
        for event, descriptors in self.descriptors.items():
            for allocation, box, _ in descriptors:
                starts = [sorted(x for x in boundaries[allocation, i] if x in indices) for i, indices in enumerate(box)]
                event.cells += tuple(Cell(allocation, offsets) for offsets in itertools.product(*starts))


class _Partition:
    def __init__(self, program: _Program, num_warps: int) -> None:
        self.program, self.num_warps = program, num_warps
        self.values: dict[str, Any] = {}
        self.events: list[Event] = []
        program.trace.append(self.events)

    def run_region(self, region: Region, arguments: Sequence[Any]) -> list[Any]:
        """Run `region` with `arguments`, and return the operands of its terminator."""
        self.values.update(zip(region.arguments, arguments, strict=True))
        for operation in region.operations:
            operands = [self.values[name] for name in operation.operands]
            if operation.name in _TERMINATORS:
                return operands
            results = self._run_operation(operation, operands) or [None] * len(operation.results)
            self.values.update(zip(operation.results, results, strict=True))
        return []

    def record_event(self, kind: Kind, operation: Operation, operands: Sequence[Any] = (), value: int = 0) -> Event:
        event = Event(kind, operation, 1 << 2 * len(self.program.descriptors), value=value)
        self.program.descriptors[event] = [operand for operand in operands if isinstance(operand, _Descriptor)]
        self.events.append(event)
        return event

    def _run_operation(self, operation: Operation, operands: list[Any]) -> list[Any] | None:
        name = operation.name
        if evaluate := make_evaluator(operation):
            return None if None in operands else [evaluate(*operands)]
        if name in EVENT_KINDS:
            return self._run_event_operation(EVENT_KINDS[name], operation, operands)
        match name, operands:
            case "scf.for", [int(start), int(stop), int(step), *carried]:
                for index in range(start, stop, step):
                    carried = self.run_region(operation.regions[0], [index, *carried])
                return carried
            case "scf.if", [int(condition)]:
                return (
                    self.run_region(operation.regions[1 - condition], []) if operation.regions[1 - condition :] else []
                )
            case "scf.while", _:
                return self._run_while(operation, operands)
            case "scf.for" | "scf.if", _:
                return self._run_opaque_regions(operation, operands)
            case "ttg.warp_specialize", _:
                return self._run_partitions(operation, operands)
            case "arith.select", [int(condition), if_true, if_false]:
                return [if_true if condition else if_false]
            case "tt.get_program_id" | "tt.get_num_programs", _:
                return [self.program.grid_values[name]]
            case "tt.addptr", [_Pointer(elements, offset), int(increment)]:
                return [_Pointer(elements, offset + increment)]
            case "tt.load", [_, 0, other]:
                return [other]
            case "tt.load", [_Pointer(elements, offset)] | [_Pointer(elements, offset), 1, *_]:
                return [elements[offset]]
            case "ttg.local_alloc", []:
                box = tuple(range(size) for size in _parse_result_shape(operation))
                return [_Descriptor(operation, box, tuple(range(len(box))))]
            case "ttg.memdesc_index" | "ttg.memdesc_subslice" | "ttg.memdesc_trans", _:
                return [_make_view(operation, *operands)]
            case "ttg.local_dealloc", _:
                return None
        if name.startswith(("ttng.", "ttg.async_", "cf.")) or "!ttg.memdesc" in operation.text:
            raise UnsupportedKernelError(f"{operation} is not modeled")
        self._use_accumulators(operands)
        return None

    def _run_event_operation(self, kind: Kind, operation: Operation, operands: list[Any]) -> list[Any] | None:
        value = 0
        match kind:
            case Kind.WGMMA:
                self._use_accumulators(operands[:2])  # successive wgmmas may share the third operand without a wait
                wgmma = self.record_event(kind, operation, operands)
                if "isAsync = true" not in operation.text:
                    self.record_event(Kind.WGMMA_WAIT, operation)
                return [self._define_accumulator(operation, wgmma.bit)]
            case Kind.WGMMA_WAIT:
                self.record_event(kind, operation, value=operation.find_integer(r"pendings = (\d+)"))
                return [
                    self._define_accumulator(operation, x.use.value) if isinstance(x, _Accumulator) else x
                    for x in operands
                ]
            case Kind.INIT | Kind.ARRIVE | Kind.WAIT:
                scalars = [operand for operand in operands if not isinstance(operand, _Descriptor)]
                if None in scalars:
                    raise UnsupportedKernelError(f"an operand of {operation} depends on an opaque value")
                value = scalars.pop(0) if kind is Kind.WAIT else operation.find_integer(r", (\d+)")
                if scalars == [0]:  # the predicate
                    return None
            case Kind.COPY_ARRIVE:
                if "noIncrement" not in operation.text:
                    raise UnsupportedKernelError(f"{operation} is modeled only with noIncrement")
                value = self.num_warps * THREADS_PER_WARP
        self._use_accumulators(operands)
        self.record_event(kind, operation, operands, value)
        return None

    def _define_accumulator(self, operation: Operation, wgmma_bit: int) -> _Accumulator:
        use = self.record_event(Kind.ACCUMULATOR_USE, operation, value=wgmma_bit)
        self.program.unused_accumulators.add(use)
        return _Accumulator(use)

    def _use_accumulators(self, values: Sequence[Any]) -> None:
        for value in values:
            if isinstance(value, _Accumulator):
                self.program.unused_accumulators.discard(value.use)

    def _run_while(self, operation: Operation, carried: list[Any]) -> list[Any] | None:
        while True:
            condition, *carried = self.run_region(operation.regions[0], carried)
            if condition is None:
                return self._run_opaque_regions(operation, carried)
            if not condition:
                return carried
            carried = self.run_region(operation.regions[1], carried)

    def _run_opaque_regions(self, operation: Operation, operands: list[Any]) -> None:
        """Run each region of `operation` once, to find the accumulators that it uses. It must have no event."""
        event_count = len(self.events)
        self._use_accumulators(operands)
        for region in operation.regions:
            self._use_accumulators(self.run_region(region, [None] * len(region.arguments)))
        if len(self.events) > event_count:
            first = self.events[event_count].operation
            raise UnsupportedKernelError(f"{operation} depends on an opaque value, and contains {first}")

    def _run_partitions(self, operation: Operation, operands: list[Any]) -> list[Any]:
        """Run the regions of `ttg.warp_specialize`. Its fork and its join are recorded as two barriers."""
        default, *regions = operation.regions
        fork, join = ([_Descriptor(operation, (range(index, index + 1),), ())] for index in range(2))
        self.record_event(Kind.INIT, operation, fork, 1)
        self.record_event(Kind.INIT, operation, join, len(regions))
        self.record_event(Kind.ARRIVE, operation, fork, 1)
        for region in regions:
            partition = _Partition(self.program, region.num_warps)
            partition.record_event(Kind.WAIT, operation, fork)
            partition.run_region(region, operands)
            partition.record_event(Kind.ARRIVE, operation, join, 1)
        results = self.run_region(default, [])
        self.record_event(Kind.WAIT, operation, join)
        return results


def _parse_result_shape(operation: Operation) -> list[int]:
    return [int(size) for size in re.search(r"-> !ttg.memdesc<((?:\d+x)+)", operation.text)[1].split("x")[:-1]]


def _make_view(operation: Operation, source: _Descriptor, index: int | None = None) -> _Descriptor:
    """Return the descriptor that `operation` derives from `source`."""
    allocation, box, dimensions = source.allocation, list(source.box), source.dimensions
    if operation.name == "ttg.memdesc_trans":
        order = re.search(r"array<i32: ([\d, ]+)>", operation.text)[1].split(",")
        return source._replace(dimensions=tuple(dimensions[int(position)] for position in order))
    if operation.name == "ttg.memdesc_index":
        if index not in range(len(box[dimensions[0]])):
            raise UnsupportedKernelError(f"the index of {operation} is opaque or out of bounds: {index}")
        box[dimensions[0]] = box[dimensions[0]][index : index + 1]
        return _Descriptor(allocation, tuple(box), dimensions[1:])
    offsets = map(int, re.search(r"\[([\d, ]+)\]", operation.text)[1].split(","))
    for dimension, offset, size in zip(dimensions, offsets, _parse_result_shape(operation), strict=True):
        box[dimension] = box[dimension][offset : offset + size]
    return _Descriptor(allocation, tuple(box), dimensions)
