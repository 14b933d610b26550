"""Launches compiled kernels, with as little Python as possible at each call."""

from typing import Any, NamedTuple

import torch
import triton

from cann_bench.backends import Launch
from cann_bench.backends.triton.kernel import VIEW_INDICES, Kernel, load_kernel, to_named_tuple
from cann_bench.backends.triton.views import TensorView, Views
from cann_bench.spec.tensors import Strides, Tensors

_CAPTURED_INDEX = VIEW_INDICES["captured"]


class KernelLaunch(NamedTuple):
    kernel: Kernel
    strides: dict[str, Strides]
    sizes: Any  # an instance of `kernel.sizes_type`
    grid_size: int


def make_launch(kernel: Kernel, strides: dict[str, Strides], sizes: Any) -> KernelLaunch:
    """Return a launch with a program for each work tile, or for each SM if `kernel` is persistent."""
    max_grid_size = kernel.target.num_sms if kernel.config.is_persistent else sizes.num_work_tiles
    return KernelLaunch(kernel, strides, sizes, min(sizes.num_work_tiles, max_grid_size))


def bind_launch(launch: KernelLaunch, device: torch.device) -> Launch:
    """Return a function that runs `launch` on a call's tensors, on the current stream of `device`."""
    kernel, grid_size = launch.kernel, launch.grid_size
    if kernel.target.compiler is None:
        return lambda tensors: _interpret_launch(launch, tensors)

    run, driver, device_index = load_kernel(kernel, device), triton.runtime.driver.active, device.index
    get_device, get_stream = driver.get_current_device, driver.get_current_stream
    sizes, config = to_named_tuple(launch.sizes), to_named_tuple(kernel.config)
    empty_views, captured = [None] * len(VIEW_INDICES), kernel.score_mod_ir.captured
    view_fields = [
        (VIEW_INDICES[name], name, (*launch.strides[name], specialization.encoding))
        for name, specialization in kernel.strided_tensors
    ]

    def launch_kernel(tensors: Tensors) -> None:
        if get_device() != device_index:
            with torch.get_device_module(device).device(device_index):
                return launch_kernel(tensors)
        views: list[Any] = empty_views.copy()
        for index, name, other_fields in view_fields:
            views[index] = (tensors[name].data_ptr(), *other_fields)
        if captured:
            views[_CAPTURED_INDEX] = tuple(tensors[name].data_ptr() for name in captured)
        return run(grid_size, get_stream(device_index), tuple(views), sizes, config)

    return launch_kernel


def _interpret_launch(launch: KernelLaunch, tensors: Tensors) -> None:
    # Imported here, so that a device never depends on the private names that this module uses.
    from cann_bench.backends.triton.interpreter import interpret_kernel

    kernel, views = launch.kernel, dict.fromkeys(VIEW_INDICES)
    storage = {name: tensors[name].detach().view(spec.encoding.storage_dtype) for name, spec in kernel.specializations}
    views["captured"] = tuple(storage[name] for name in kernel.score_mod_ir.captured) or None
    for name, specialization in kernel.strided_tensors:
        pairs = zip(launch.strides[name], specialization.const_strides, strict=True)
        strides = (stride if const_stride is None else const_stride for stride, const_stride in pairs)
        views[name] = TensorView._make((storage[name], *strides, specialization.encoding))
    arguments = Views(**views), to_named_tuple(launch.sizes), to_named_tuple(kernel.config)
    interpret_kernel(kernel.function, launch.grid_size, *arguments)
