"""Tests the micro-kernel language, and the records through which routines call micro-kernels."""

import ctypes
from collections.abc import Callable

import numpy as np
import pytest
import torch

import cann_bench
from cann_bench.backends.cpu.compiler import disk_cache, linker
from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.functions import get_entry_point, microkernel, routine, specialized
from cann_bench.backends.cpu.compiler.records import Record, View
from cann_bench.backends.cpu.compiler.staging import F32, Floats, Pointer, Variable
from cann_bench.backends.cpu.compiler.target import LANES


@pytest.fixture(autouse=True)
def disable_disk_cache(monkeypatch):
    """Disable the disk cache, which detects changes only in the package's own sources."""
    monkeypatch.setattr(disk_cache, "get_directories", list)


@pytest.fixture
def failure_flag():
    yield linker.failure_flag
    linker.failure_flag.value = 0


@microkernel
def count_collatz_steps(start: int) -> int:
    x, steps = Variable(start), Variable(0)
    for _ in st.while_loop(lambda: x.value != 1):
        for odd in st.switch(x.value % 2, (0, 1)):
            x.value = 3 * x.value + 1 if odd else x.value // 2
        steps.value += 1
    return steps.value


@microkernel
def sum_odd_numbers(first: int, end: int) -> int:
    total = Variable(0)
    for i in st.for_range(first, end, unroll=2):
        with st.if_then(i & 1 == 1):
            total.value += i
    return total.value


@microkernel
def add_one(address: int, width: int) -> int:
    for column, size, tail in st.iter_chunks(width, (4, 1)):
        for start in range(0, size * LANES, LANES):
            ptr = Pointer.from_address(F32, address) + column + start
            ptr.store(ptr.load(tail) + st.splat(1.0), tail)
    return 0


@microkernel
def switch_on_one_or_two(x: int) -> int:
    for _ in st.switch(x, (1, 2)):
        pass
    return 0


@routine
def count_range_steps(step: int) -> int:
    return len(range(0, 6, step))


def test_control_flow():
    assert get_entry_point(count_collatz_steps)(27) == 111
    assert [get_entry_point(sum_odd_numbers)(*ends) for ends in ((0, 10), (-3, 2), (5, 5), (9, 2))] == [25, -3, 0, 0]


def test_chunks_access_each_element_exactly_once():
    for width in range(10 * LANES):
        row = np.zeros(11 * LANES, np.float32)
        get_entry_point(add_one)(row.ctypes.data, width)
        assert row.tolist() == [1.0] * width + [0.0] * (len(row) - width)


def test_python_cannot_branch_on_a_staged_value():
    @microkernel
    def branch_in_python(x: int) -> int:
        return 1 if x > 0 else 0

    with pytest.raises(TypeError, match="known only at run time"):
        get_entry_point(branch_in_python)


def test_an_unlisted_case_is_an_error(failure_flag, monkeypatch):
    get_entry_point(switch_on_one_or_two)(2)
    assert not failure_flag
    get_entry_point(switch_on_one_or_two)(3)
    monkeypatch.undo()
    with pytest.raises(RuntimeError, match="case that it does not handle"):
        cann_bench.mha(*torch.zeros(3, 1, 1, 1, 1))


def test_an_exception_in_a_routine_sets_the_failure_flag(failure_flag):
    assert get_entry_point(count_range_steps)(2) == 3 and not failure_flag
    get_entry_point(count_range_steps)(0)
    assert failure_flag


class Pair(View):
    data: Floats
    step: int

    @microkernel
    def get_second_ptr(self) -> Floats:
        return self.data + self.step


class Holder(Record):
    pair: Pair
    flag: bool
    scale: Callable[[float], float]


@specialized
def multiply_by(factor: float, /, x: float) -> float:
    return x * factor


@routine
def scale_second(holder: Holder) -> int:
    strided = Pair(holder.pair.data, 2 * holder.pair.step)
    strided.get_second_ptr()[0] = holder.scale(holder.pair.get_second_ptr()[0])
    holder.flag = True
    return strided.step


def test_records_views_and_function_pointers():
    row = np.arange(5, dtype=np.float32)
    holder = Holder(pair=Pair(row.ctypes.data, 2), scale=multiply_by(10.0))
    assert get_entry_point(scale_second)(ctypes.addressof(holder)) == 4
    assert row.tolist() == [0, 1, 2, 3, 20] and holder.flag


def test_a_record_rejects_a_wrong_signature_and_an_unknown_field():
    with pytest.raises(TypeError, match="scale must be"):
        Holder(scale=sum_odd_numbers)
    with pytest.raises(AttributeError, match="flg"):
        Holder(flg=True)
