"""Mutation tests: breaking any one synchronization operation of a kernel must make the checker report an error.

A mutation edits all events of one operation in the recorded traces, so nothing is compiled or interpreted again.
A mutant may be correct. These rules, which read only the unmutated trace, exempt one that is not detected:

- A scheduling barrier guards no buffer. It only sets the order in which consumers issue their matmuls.
- A redundant wait observes no guarded access that an earlier wait of its partition had not observed.
- An arrival that no wait needs is observed by redundant waits alone, or by none.
- A superseded arrival is followed by another, which the waiter also observes before it accesses the buffer.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from backends.triton.synchronization.checker import Checker
from backends.triton.synchronization.events import Cell, Event, Kind, Trace
from backends.triton.synchronization.interpreter import EVENT_KINDS, Arguments, trace_program
from backends.triton.synchronization.parser import Operation, parse_kernel, walk_operations

_ARRIVALS = (Kind.ARRIVE, Kind.COPY_ARRIVE)
_WRITES = (Kind.COPY, Kind.STORE)
_ACCESSES = (*_WRITES, Kind.LOAD, Kind.WGMMA)


@dataclass
class MutationReport:
    detected: Counter[str] = field(default_factory=Counter)  # by mutation
    exempt: Counter[str] = field(default_factory=Counter)  # by the reason why the kernel stays correct
    undetected: list[str] = field(default_factory=list)


def check_mutations(ttgir: str, launches: Sequence[tuple[Arguments, int]]) -> MutationReport:
    """Apply each mutation to each operation of `ttgir`. It is detected if one of `launches` then has an error.

    A launch is the `arguments` and `grid_size` of `check_kernel`. Together they must execute every operation.
    """
    kernel, report = parse_kernel(ttgir), MutationReport()
    baselines = [
        _Baseline(trace_program(kernel, arguments, program_id, grid_size))
        for arguments, grid_size in launches
        for program_id in range(grid_size)
    ]
    for operation in walk_operations(kernel):
        executions = [baseline for baseline in baselines if operation in baseline.events]
        for mutate in _MUTATIONS.get(EVENT_KINDS.get(operation.name), ()):
            if any(baseline.detects_mutation(mutate, operation) for baseline in executions):
                report.detected[mutate.__name__] += 1
                continue
            reasons = {
                baseline.find_exemption(event) for baseline in executions for event in baseline.events[operation]
            }
            if reasons and None not in reasons:
                report.exempt[min(reasons)] += 1
            else:
                report.undetected.append(f"{mutate.__name__}: {operation}{'' if reasons else ' is never executed'}")
    return report


class _Baseline:
    """A trace without errors, and what its operations are for."""

    def __init__(self, trace: Trace) -> None:
        self.trace, checker = trace, Checker(trace)
        if error := next(checker.find_errors(), None):
            raise ValueError(f"the kernel has an error before any mutation: {error}")
        self.observations = checker.observations
        self.guarded_cells = _find_guarded_cells(trace)
        self.events: dict[Operation, list[Event]] = defaultdict(list)
        self.access_bits: dict[Cell, int] = defaultdict(int)
        for events in trace:
            for event in events:
                self.events[event.operation].append(event)
                for cell in event.cells if event.kind in _ACCESSES else ():
                    self.access_bits[cell] |= event.bit

    def detects_mutation(self, mutate: "_Mutation", operation: Operation) -> bool:
        first = self.events[operation][0]
        trace = [mutate(events, operation, self.guarded_cells) if first in events else events for events in self.trace]
        return any(Checker(trace).find_errors())

    def find_exemption(self, event: Event) -> str | None:
        """Return why the order of accesses does not depend on `event` alone, or None if it does."""
        if event.kind not in (Kind.WAIT, *_ARRIVALS):
            return None
        if not self.guarded_cells[event.cells[0]]:
            return "scheduling barrier"
        if event.kind is Kind.WAIT:
            return "redundant wait" if self._is_redundant(event) else None
        waits = [wait for wait, (_, phase) in self.observations.items() if event in phase.arrivals]
        waits = [wait for wait in waits if not self._is_redundant(wait)]
        if not waits:
            return "arrival that no wait needs"
        return "superseded arrival" if all(self._is_superseded(event, wait) for wait in waits) else None

    def _is_redundant(self, wait: Event) -> bool:
        """Return whether an earlier wait has observed every guarded access that the phase of `wait` publishes."""
        clock, phase = self.observations[wait]
        return not any(self.access_bits[cell] & phase.clock & ~clock for cell in self.guarded_cells[wait.cells[0]])

    def _is_superseded(self, arrival: Event, wait: Event) -> bool:
        """Return whether the partition of `wait` also observes the successor of `arrival` before it needs either."""
        earlier, later = self._split_partition(arrival)
        guarded, completed_cells = self.guarded_cells[arrival.cells[0]], _find_completed_cells(earlier)
        published = next(filter(None, map(guarded.intersection, reversed(completed_cells.values()))), guarded)
        successor_bit = next((event.bit for event in later if event.kind is arrival.kind), 0)
        for event in self._split_partition(wait)[1]:
            if event.kind in _ACCESSES and not published.isdisjoint(event.cells):
                return False
            if event.kind is Kind.WAIT and self.observations[event][1].clock & successor_bit:
                return True
        return False

    def _split_partition(self, event: Event) -> tuple[list[Event], list[Event]]:
        """Return the events before and after `event` in its partition."""
        events = next(events for events in self.trace if event in events)
        index = events.index(event)
        return events[:index], events[index + 1 :]


_GuardedCells = dict[Cell, set[Cell]]
_Mutation = Callable[[list[Event], Operation, _GuardedCells], list[Event]]


def _find_guarded_cells(trace: Trace) -> _GuardedCells:
    """Return the cells that each barrier guards: those written directly after a wait or before an arrival on it."""
    guarded_cells = defaultdict(set)
    for events in trace:
        for ordered_events, kinds in ((events, (Kind.WAIT,)), (events[::-1], _ARRIVALS)):
            barrier = None
            for event in ordered_events:
                if event.kind in kinds:
                    barrier = event.cells[0]
                elif event.kind in _WRITES and barrier:
                    guarded_cells[barrier].update(event.cells)
    return guarded_cells


def _find_completed_cells(events: list[Event]) -> dict[Event, Sequence[Cell]]:
    """Return the cells whose access each event lets a later arrival publish, in the order of `events`."""
    completed_cells, pending_wgmmas = {}, deque()
    for event in events:
        if event.kind is Kind.WGMMA:
            pending_wgmmas.append(event)
        elif event.kind is Kind.WGMMA_WAIT:
            retired = [pending_wgmmas.popleft() for _ in range(len(pending_wgmmas) - event.value)]
            completed_cells[event] = [cell for wgmma in retired for cell in wgmma.cells]
        elif event.kind in _ACCESSES:
            completed_cells[event] = event.cells
    return completed_cells


def remove_operation(events: list[Event], operation: Operation, _: _GuardedCells) -> list[Event]:
    return [event for event in events if event.operation is not operation or event.kind is Kind.ACCUMULATOR_USE]


def weaken_wgmma_wait(events: list[Event], operation: Operation, _: _GuardedCells) -> list[Event]:
    return [
        replace(event, value=event.value + 1)
        if event.operation is operation and event.kind is Kind.WGMMA_WAIT
        else event
        for event in events
    ]


def hoist_arrival(events: list[Event], operation: Operation, guarded_cells: _GuardedCells) -> list[Event]:
    """Move each arrival before the last guarded access or, if that is a wgmma, before the wait that retires it."""
    return _sink_events(events[::-1], operation, guarded_cells, _find_completed_cells(events))[::-1]


def sink_wait(events: list[Event], operation: Operation, guarded_cells: _GuardedCells) -> list[Event]:
    """Move each wait after the next guarded access."""
    accessed_cells = {event: event.cells for event in events if event.kind in _ACCESSES}
    return _sink_events(events, operation, guarded_cells, accessed_cells)


def _sink_events(
    events: list[Event], operation: Operation, guarded_cells: _GuardedCells, cells: dict[Event, Sequence[Cell]]
) -> list[Event]:
    """Move each event of `operation` after the next event whose `cells` its barrier guards, if there is one."""
    events = events.copy()
    for index in reversed([index for index, event in enumerate(events) if event.operation is operation]):
        guarded = guarded_cells[events[index].cells[0]]
        later = (i for i in range(index, len(events)) if not guarded.isdisjoint(cells.get(events[i], ())))
        events.insert(next(later, index), events.pop(index))
    return events


_MUTATIONS: dict[Kind, tuple[_Mutation, ...]] = {
    Kind.WAIT: (remove_operation, sink_wait),
    Kind.ARRIVE: (remove_operation, hoist_arrival),
    Kind.COPY_ARRIVE: (remove_operation, hoist_arrival),
    Kind.FENCE: (remove_operation,),
    Kind.WGMMA_WAIT: (remove_operation, weaken_wgmma_wait),
}
