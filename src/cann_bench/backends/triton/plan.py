"""Chooses a call's kernel family, and adds split-KV to its forward kernel."""

from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple, Protocol, cast

from cann_bench.backends.triton.call import DeviceCall, get_workspace_row_size
from cann_bench.backends.triton.configs import CombineConfig
from cann_bench.backends.triton.head_dim import MIN_DOT_SIZE
from cann_bench.backends.triton.kernel import Kernel
from cann_bench.backends.triton.launch import KernelLaunch, make_launch
from cann_bench.backends.triton.sizes import CombineSizes
from cann_bench.backends.triton.steps.combine import combine_splits
from cann_bench.spec.tensors import OUTPUT_AXES, Strides

FAMILIES = ["cann_bench.backends.triton.hopper.family", "cann_bench.backends.triton.portable.family"]
"""The modules that implement `KernelFamily`, in order of preference. The last supports every call."""

_COMBINE_TENSORS = frozenset({"out_partial", "v", "v_scales", "sinks", "seed", "cu_seqlens_q", *OUTPUT_AXES})


class KernelFamily(Protocol):
    def can_implement(self, call: DeviceCall) -> bool:
        """Return whether the family supports `call`, which is a backward pass if it has `grad_out`."""

    def plan_forward(self, call: DeviceCall) -> KernelLaunch:
        """Return the launch of a kernel that takes `TiledSizes` and a `ForwardConfig`, and ends with `run_epilogue`."""

    def plan_backward(self, call: DeviceCall) -> list[KernelLaunch]: ...


class ForwardPlan(NamedTuple):
    launches: list[KernelLaunch]
    workspace_shape: tuple[int, ...] | None  # of `out_partial`, if there are KV splits


def iter_families(call: DeviceCall) -> Iterator[KernelFamily]:
    """Yield the families that support `call`, in order of preference."""
    families = (cast(KernelFamily, import_module(name)) for name in FAMILIES)
    return (family for family in families if family.can_implement(call))


def plan_backward(call: DeviceCall, family: KernelFamily) -> list[KernelLaunch]:
    if call.problem.num_kv_heads == 0 or (call.problem.batch_size == 0 and not call.problem.is_varlen):
        return []
    return family.plan_backward(call)


def plan_forward(call: DeviceCall, family: KernelFamily) -> ForwardPlan:
    if 0 in call.problem.lse_shape:
        return ForwardPlan([], None)
    return add_combine(call, family.plan_forward(call))


def add_combine(call: DeviceCall, launch: KernelLaunch) -> ForwardPlan:
    """Return the forward `launch` with its workspace, and with the combine kernel if it has KV splits."""
    problem, num_splits, row_size = call.problem, launch.sizes.num_splits, get_workspace_row_size(call.problem)
    if num_splits == 1:
        return ForwardPlan([launch._replace(strides=launch.strides | {"out_partial": Strides(0, 0, 0, 0)})], None)
    shape = (
        1 if problem.is_varlen else problem.batch_size,
        problem.seqlen_q,
        problem.num_q_heads * num_splits,
        row_size,
    )
    token_stride = shape[2] * row_size
    batch_stride = 0 if problem.is_varlen else problem.seqlen_q * token_stride
    strides = launch.strides | {"out_partial": Strides(batch_stride, token_stride, row_size, 1)}
    num_rows = shape[0] * problem.seqlen_q * problem.num_q_heads
    sizes = CombineSizes(
        **vars(call.make_sizes()), num_splits=num_splits, num_q_heads=problem.num_q_heads, num_work_tiles=num_rows
    )
    combine = make_launch(_make_combine_kernel(launch.kernel), strides, sizes)
    return ForwardPlan([launch._replace(strides=strides), combine], shape)


def _make_combine_kernel(forward: Kernel) -> Kernel:
    names = "head_dim_v", "q_heads_per_kv_head", "defer_softmax_scale", "num_row_sums", "max_offset"
    config = CombineConfig(
        **{name: getattr(forward.config, name) for name in names},
        is_persistent=forward.target.prefers_persistent_grid,
        use_int64_offsets=True,
        block_splits=MIN_DOT_SIZE,
    )
    specializations = tuple(item for item in forward.specializations if item[0] in _COMBINE_TENSORS)
    return Kernel(combine_splits, specializations, CombineSizes, config, 4, 1, forward.target)
