"""Checks that a warp-specialized kernel is free of races and deadlocks under every schedule.

A clock is the set of events that happen before a point of the trace. An asynchronous event joins a clock only where
its completion is observed: a wgmma at the wait that retires it, a copy through the barrier of the next COPY_ARRIVE.

One schedule stands for all. A wait synchronizes with the earliest phase that its clock allows, and it is an error if
another schedule could give a wait or an arrival a different phase. So the clocks do not depend on the schedule.

A partition counts as one thread. The order among its warps is left to the barriers that Triton inserts later.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from backends.triton.synchronization.events import Cell, Event, Kind, Trace
from backends.triton.synchronization.interpreter import Arguments, trace_program
from backends.triton.synchronization.parser import parse_kernel


def check_kernel(ttgir: str, arguments: Arguments, grid_size: int) -> list[str]:
    """Return the distinct synchronization errors of a launch of `ttgir` with `arguments` and `grid_size` programs."""
    kernel = parse_kernel(ttgir)
    traces = (trace_program(kernel, arguments, program_id, grid_size) for program_id in range(grid_size))
    return list(dict.fromkeys(error for trace in traces for error in Checker(trace).find_errors()))


@dataclass
class Phase:
    arrivals: list[Event] = field(default_factory=list)
    waits: list[Event] = field(default_factory=list)
    arrival_bits: int = 0
    clock: int = 0  # the union of the arrivals' clocks


@dataclass
class _Barrier:
    expected_count: int
    completed_phases: list[Phase]  # the first is the initialization, which has parity 1
    current_phase: Phase = field(default_factory=Phase)


@dataclass
class _Partition:
    remaining_events: deque[Event]
    clock: int = 0
    pending_wgmmas: deque[Event] = field(default_factory=deque)
    pending_copy_bits: int = 0
    unreleased_store_bits: int = 0


class Checker:
    def __init__(self, trace: Trace) -> None:
        self._partitions = [_Partition(deque(events)) for events in trace]
        self._barriers: dict[Cell, _Barrier] = {}
        self._last_writes: dict[Cell, Event] = {}
        self._reads: dict[Cell, list[Event]] = defaultdict(list)  # since the last write
        self._store_bits = 0
        self.observations: dict[Event, tuple[int, Phase]] = {}  # each wait's clock before it, and its phase

    def find_errors(self) -> Iterator[str]:
        """Run the trace, and yield a message for each error."""
        has_progressed = True
        while has_progressed:
            has_progressed = False
            for partition in self._partitions:
                events = partition.remaining_events
                while events and not self._is_blocked(partition, events[0]):
                    yield from self._run_event(partition, events.popleft())
                    has_progressed = True
        blocked = [partition.remaining_events[0] for partition in self._partitions if partition.remaining_events]
        if blocked:
            yield "deadlock: " + ", ".join(str(event.operation) for event in blocked)
            return
        in_flight = [event for partition in self._partitions for event in partition.pending_wgmmas]
        in_flight += [event for event in self._last_writes.values() if not event.bit & self._partitions[0].clock]
        yield from (f"in flight at exit: {event.operation}" for event in in_flight)

    def _is_blocked(self, partition: _Partition, event: Event) -> bool:
        if event.kind is not Kind.WAIT:
            return False
        barrier = self._barriers.get(event.cells[0])
        return not barrier or _find_phase_index(barrier, partition.clock, event.value) == len(barrier.completed_phases)

    def _run_event(self, partition: _Partition, event: Event) -> Iterator[str]:
        match event.kind:
            case Kind.INIT:
                partition.clock |= event.bit
                self._barriers[event.cells[0]] = _Barrier(event.value, [Phase(arrival_bits=event.bit)])
            case Kind.WAIT:
                yield from self._wait(partition, event)
            case Kind.ARRIVE:
                partition.clock |= event.bit
                partition.unreleased_store_bits = 0
                yield from self._arrive(event, partition.clock)
            case Kind.COPY_ARRIVE:  # it has no release semantics for ordinary stores
                clock = partition.clock & ~partition.unreleased_store_bits | partition.pending_copy_bits | event.bit
                partition.pending_copy_bits = 0
                yield from self._arrive(event, clock)
            case Kind.COPY:
                yield from self._write(event, partition.clock)
                partition.pending_copy_bits |= event.bit
            case Kind.STORE:
                yield from self._write(event, partition.clock)
                partition.clock |= event.bit
                partition.unreleased_store_bits |= event.bit
                self._store_bits |= event.bit
            case Kind.LOAD:
                yield from self._read(event, partition.clock)
                partition.clock |= event.bit
            case Kind.FENCE:
                partition.clock |= (partition.clock & self._store_bits) << 1
            case Kind.WGMMA:
                yield from self._read(event, partition.clock)
                partition.pending_wgmmas.append(event)
            case Kind.WGMMA_WAIT:
                while len(partition.pending_wgmmas) > event.value:
                    partition.clock |= partition.pending_wgmmas.popleft().bit
            case Kind.ACCUMULATOR_USE:
                if not event.value & partition.clock:
                    yield f"accumulator in flight: a result of {event.operation} is used before its wgmma is retired"

    def _wait(self, partition: _Partition, wait: Event) -> Iterator[str]:
        barrier = self._barriers[wait.cells[0]]
        index = _find_phase_index(barrier, partition.clock, wait.value)
        phase = barrier.completed_phases[index]
        if index + 1 < len(barrier.completed_phases):
            yield _describe_phase_race(wait)
        phase.waits.append(wait)
        self.observations[wait] = partition.clock, phase
        partition.clock |= phase.clock | wait.bit

    def _arrive(self, arrival: Event, clock: int) -> Iterator[str]:
        barrier = self._barriers.get(arrival.cells[0])
        if not barrier:
            yield f"uninitialized barrier: {arrival.operation}"
            return
        previous, phase = barrier.completed_phases[-1], barrier.current_phase
        if previous.arrival_bits & ~clock:
            yield f"arrival race: {arrival.operation} is not ordered after the completion of the previous phase"
        phase.arrivals.append(arrival)
        phase.arrival_bits |= arrival.bit
        phase.clock |= clock
        count = sum(event.value for event in phase.arrivals)
        if count > barrier.expected_count:
            yield f"arrival overflow: {arrival.operation} makes {count} arrivals of {barrier.expected_count}"
        if count >= barrier.expected_count:
            yield from (_describe_phase_race(wait) for wait in previous.waits if not wait.bit & phase.clock)
            barrier.completed_phases.append(phase)
            barrier.current_phase = Phase()

    def _read(self, read: Event, clock: int) -> Iterator[str]:
        for cell in read.cells:
            write = self._last_writes.get(cell)
            if not write:
                yield f"uninitialized read: {read.operation} is not ordered after any write of {cell}"
            elif not write.bit & clock:
                yield f"read-after-write race: {read.operation} is not ordered after {write.operation}"
            elif read.kind is Kind.WGMMA and write.kind is Kind.STORE and not write.bit << 1 & clock:
                yield f"missing proxy fence: between {write.operation} and {read.operation}"
            self._reads[cell].append(read)

    def _write(self, write: Event, clock: int) -> Iterator[str]:
        for cell in write.cells:
            for read in self._reads.pop(cell, ()):
                if not read.bit & clock:
                    yield f"write-after-read race: {write.operation} is not ordered after {read.operation}"
            previous = self._last_writes.get(cell)
            if previous and not previous.bit & clock:
                yield f"write-after-write race: {write.operation} is not ordered after {previous.operation}"
            self._last_writes[cell] = write


def _find_phase_index(barrier: _Barrier, clock: int, parity: int) -> int:
    """Return the earliest phase of `barrier` on which a wait for `parity` can pass, given its `clock`."""
    index = len(barrier.completed_phases) - 1
    while index > 0 and barrier.completed_phases[index].arrival_bits & ~clock:
        index -= 1
    return index if (index - 1) % 2 == parity else index + 1


def _describe_phase_race(wait: Event) -> str:
    return f"phase race: {wait.operation} can pass on a stale phase, or its barrier can advance two phases past it"
