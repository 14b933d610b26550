"""The events of a program's trace: its accesses to shared memory, and the operations that order them."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from backends.triton.synchronization.parser import Operation


class Kind(Enum):
    INIT = auto()  # `value` is the number of arrivals that complete a phase
    WAIT = auto()  # `value` is the parity
    ARRIVE = auto()  # `value` is the number of arrivals
    COPY_ARRIVE = auto()  # the same, once the copies since the previous COPY_ARRIVE are complete
    COPY = auto()
    LOAD = auto()
    STORE = auto()
    FENCE = auto()
    WGMMA = auto()
    WGMMA_WAIT = auto()  # `value` is the number of groups that may stay in flight
    ACCUMULATOR_USE = auto()  # `value` is the bit of the WGMMA that writes the accumulator


class Cell(NamedTuple):
    """A part of an allocation that each access covers either entirely or not at all."""

    allocation: Operation
    offsets: tuple[int, ...]

    def __str__(self) -> str:
        return f"{self.allocation.results[0]}{list(self.offsets)}"


@dataclass(eq=False, slots=True)
class Event:
    kind: Kind
    operation: Operation
    bit: int  # a set of events is the union of their bits; `bit << 1` is reserved for a STORE's proxy fence
    cells: tuple[Cell, ...] = ()  # the memory that is accessed, or the one barrier
    value: int = 0


Trace = list[list[Event]]
"""The events of each partition, in program order. The first includes the code around `ttg.warp_specialize`."""
