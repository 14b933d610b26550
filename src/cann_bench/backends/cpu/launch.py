"""Launches a job: fills in its tensors' addresses and a workspace, calls the kernel, and raises its errors."""

import ctypes
import mmap
import sys
import threading
from array import array
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from cann_bench.backends import Launch
from cann_bench.backends.cpu.compiler import linker
from cann_bench.backends.cpu.compiler.functions import get_entry_point
from cann_bench.backends.cpu.compiler.records import Record, is_subclass
from cann_bench.backends.cpu.compiler.target import PAGE_BYTES
from cann_bench.backends.cpu.data.errors import make_exception
from cann_bench.backends.cpu.data.job import BaseJob, Schedule
from cann_bench.backends.cpu.data.operand import Operand
from cann_bench.backends.cpu.data.tiling import round_up
from cann_bench.backends.cpu.formats import CODECS
from cann_bench.backends.cpu.micro.packing import load_element
from cann_bench.backends.cpu.schedule.threads import STATUS_INVALID
from cann_bench.spec.formats import get_quantized_dtypes, get_unpacked_width
from cann_bench.spec.tensors import AXES, Tensors, get_strides

_MAX_RETAINED_BYTES = 32 << 20  # per thread; only the backward pass over a long sequence needs more
_HUGE_PAGE = 2 << 20
_libc: Any = ctypes.CDLL(None) if sys.platform == "linux" else None
_SCHEDULE_WORDS = {name: (BaseJob.offsets["schedule"] + offset) // 8 for name, offset in Schedule.offsets.items()}
_THREADS, _WORKSPACE, _WORKSPACE_BYTES = (_SCHEDULE_WORDS[x] for x in ("num_threads", "workspace", "workspace_bytes"))


@cache
def _get_operand_offsets(record_type: Any) -> dict[str, int]:
    """Return the byte offset of each `Operand` in `record_type` and its nested records, by tensor name."""
    offsets = {}
    for name, offset in record_type.offsets.items():
        if (field := record_type.fields[name]) is Operand:
            offsets[name] = offset
        elif is_subclass(field, Record):
            offsets |= {inner: offset + inner_offset for inner, inner_offset in _get_operand_offsets(field).items()}
    if "cu_seqlens_q" in offsets:
        offsets["cu_seqlens"] = offsets["cu_seqlens_q"]  # `append_kv` describes its new tokens as queries
    return offsets


def describe_operands(job: BaseJob, tensors: Tensors, heads_first: bool = False) -> None:
    """Fill in every field except `address` of the operands of `job`."""
    offsets = _get_operand_offsets(type(job))
    for name, tensor in tensors.items():
        operand, size = Operand.from_buffer(job, offsets[name]), tensor.itemsize
        byte_strides = (stride * size for stride in get_strides(name, tensor, heads_first))
        operand.batch_stride, operand.token_stride, operand.head_stride, operand.column_stride = byte_strides
        operand.width, operand.itemsize = get_unpacked_width(tensor) if tensor.ndim else 1, size
        operand.row_bytes = size * (tensor.shape[-1] if tensor.ndim else 1)
        if tensor.dtype in get_quantized_dtypes():
            operand.is_quantized, operand.decode_scale = True, CODECS[tensor.dtype].decode_scale
        elif 0 < len(AXES[name]) <= 2 and tensor.is_floating_point():
            operand.load_float = load_element(CODECS[tensor.dtype])
    if "block_table" in tensors:
        job.batch.num_pages, job.batch.page_size = tensors["k_cache" if "k_cache" in tensors else "k"].shape[:2]


class _Workspace(threading.local):
    """Holds each calling thread's workspace between calls, because fresh memory costs a page fault every 4 KiB."""

    def __init__(self) -> None:
        self.resize(PAGE_BYTES)

    def resize(self, size: int) -> None:
        self.memory = torch.empty(size + PAGE_BYTES, dtype=torch.uint8, device="cpu")
        self.address, self.size = round_up(self.memory.data_ptr(), PAGE_BYTES), size


workspace = _Workspace()


def _spans_huge_pages(tensor: Tensor) -> bool:
    return _libc is not None and 2 * _HUGE_PAGE <= tensor.nbytes == tensor.untyped_storage().nbytes()


def _request_huge_pages(tensor: Tensor) -> None:
    """Advise huge pages for `tensor`. A fresh result's page faults can take as long as computing it."""
    begin = round_up(tensor.data_ptr(), _HUGE_PAGE)
    size = (tensor.data_ptr() + tensor.nbytes - begin) // _HUGE_PAGE * _HUGE_PAGE
    _libc.madvise(ctypes.c_void_p(begin), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)


def make_launch(kernel: Callable[[Any], int], job: BaseJob, tensors: Tensors, results: Sequence[str] = ()) -> Launch:
    """Return a launch of `kernel(job)`, which returns 0, `STATUS_INVALID`, or the workspace bytes that it requires."""
    template, entry_point, offsets = array("q", bytes(job)), get_entry_point(kernel), _get_operand_offsets(type(job))
    address_words = [(name, offsets[name] // 8) for name in tensors]
    large_results = [name for name in results if name in tensors and _spans_huge_pages(tensors[name])]

    def launch_kernel(tensors: Tensors) -> None:
        words = template[:]  # a private copy, since other threads may be running this plan
        for name, word in address_words:
            words[word] = tensors[name].data_ptr()
        words[_THREADS] = num_threads = torch.get_num_threads()
        words[_WORKSPACE], words[_WORKSPACE_BYTES] = workspace.address, workspace.size
        for name in large_results:
            _request_huge_pages(tensors[name])
        status = entry_point(words.buffer_info()[0])
        if linker.failure_flag:
            raise RuntimeError("a compiled kernel reached a case that it does not handle: this is a bug in cann_bench")
        if status == STATUS_INVALID:
            raise make_exception(BaseJob.from_buffer(words).error, tensors)
        if status:
            workspace.resize(status + min(status // 4, _MAX_RETAINED_BYTES))
            launch_kernel(tensors)
        elif workspace.size > _MAX_RETAINED_BYTES * num_threads:
            workspace.resize(PAGE_BYTES)

    return launch_kernel
