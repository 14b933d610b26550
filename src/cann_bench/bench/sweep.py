"""This module implements `cann-bench sweep`, which times tile shapes near the tile table's defaults on a GPU."""

import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from cann_bench.accuracy import compute_gradient_error, get_gradient_tolerance
from cann_bench.backends.triton import backend, plan
from cann_bench.backends.triton.call import DeviceCall, make_call
from cann_bench.backends.triton.kernel import Kernel, compile_kernel, find_resource_error
from cann_bench.backends.triton.layout import PointerAlignment
from cann_bench.backends.triton.portable import family
from cann_bench.backends.triton.portable.backward import attention_backward_dkv, attention_backward_dq
from cann_bench.backends.triton.portable.tiles import TileConfig, get_default_tile
from cann_bench.backends.triton.targets import Target, get_target
from cann_bench.bench.timing import time_interleaved
from cann_bench.spec.outputs import TRAINING_OUTPUTS, OutputSpec, get_backward_specs, get_forward_specs
from cann_bench.spec.problem import Settings
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.validation import build_problem
from cann_bench.spec.window import CAUSAL

_SECONDS_PER_TILE = 0.1
_MAX_REGISTERS_PER_WARP = 200 * 32  # for the output accumulator and the scores


class SweepCase(NamedTuple):
    """A sweep case is a causal bfloat16 call that represents the tile table's entry for `kind` and `head_dim`."""

    kind: str
    batch: int
    q_len: int
    kv_len: int
    q_heads: int
    kv_heads: int
    head_dim: int
    rope_dim: int = 0
    precise: bool = False


SWEEP_CASES = [
    SweepCase("prefill_small", 4, 256, 256, 128, 1, 512, 64, precise=True),
    SweepCase("prefill_small", 60, 1, 2048, 128, 1, 512, 64, precise=True),
    SweepCase("latent", 64, 2, 4096, 128, 1, 512, 64),
    SweepCase("decode", 128, 1, 4096, 16, 1, 512, 64),
    SweepCase("backward", 2, 256, 256, 16, 1, 512, 64),
]
for _head_dim in 128, 64, 256:
    SWEEP_CASES += [
        SweepCase("decode", 64, 1, 2048, 32, 8, _head_dim, precise=True),
        SweepCase("prefill_small", 4, 512, 512, 16, 16, _head_dim, precise=True),
        SweepCase("prefill_large", 4, 4096, 4096, 16, 16, _head_dim),
        SweepCase("precise", 4, 1024, 1024, 32, 32, _head_dim, precise=True),
        SweepCase("backward", 2, 2048, 2048, 16, 16, _head_dim),
    ]


def get_candidate_tiles(case: SweepCase, target: Target) -> list[TileConfig]:
    """Return the default tile for `case` on `target`, then those that differ from it in one or two fields."""
    tile = get_default_tile(target.name, case.kind, case.head_dim + case.rope_dim, is_float32=False)
    block_m_options = [tile.block_m] if case.kind == "decode" else [tile.block_m // 2, tile.block_m, tile.block_m * 2]
    neighbors = [
        TileConfig(block_m, block_n, num_warps, num_stages)
        for block_m in block_m_options
        for block_n in (tile.block_n // 2, tile.block_n, tile.block_n * 2)
        for num_warps in (4, 8)
        for num_stages in range(max(tile.num_stages - 1, 1), tile.num_stages + 2)
        if min(block_m, block_n) >= 16 and block_m * (case.head_dim + block_n) <= _MAX_REGISTERS_PER_WARP * num_warps
    ]
    return [tile] + [other for other in neighbors if 0 < sum(a != b for a, b in zip(tile, other, strict=True)) <= 2]


def _allocate_outputs(specs: dict[str, OutputSpec], like: Tensor) -> Tensors:
    return {name: like.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for name, x in specs.items()}


def _make_empty_call(case: SweepCase, target: Target, device: torch.device) -> DeviceCall:
    q_shape, kv_shape = (case.batch, case.q_len, case.q_heads), (case.batch, case.kv_len, case.kv_heads)
    shapes = {"q": (*q_shape, case.head_dim), "k": (*kv_shape, case.head_dim)}
    if case.rope_dim:
        shapes |= {"q_rope": (*q_shape, case.rope_dim), "k_rope": (*kv_shape, case.rope_dim)}
    tensors = {name: torch.empty(shape, dtype=torch.bfloat16, device=device) for name, shape in shapes.items()}
    tensors["v"] = tensors["k"] if case.kind == "latent" else torch.empty_like(tensors["k"])
    problem = build_problem(tensors, Settings(window=CAUSAL, precise=case.precise))
    output_names = TRAINING_OUTPUTS if case.kind == "backward" else ()
    tensors |= _allocate_outputs(get_forward_specs(problem, output_names), tensors["q"])
    if case.kind == "backward":
        tensors |= _allocate_outputs(get_backward_specs(problem, tensors, with_mask=False), tensors["q"])
        tensors["grad_out"] = torch.empty_like(tensors["out"])
    return make_call(problem, tensors, PointerAlignment(v_is_k=case.kind == "latent"), target)


def make_kernels(case: SweepCase, target: Target, tile: TileConfig) -> list[Kernel]:
    """Return the kernels of `case` that use `tile`."""
    call = _make_empty_call(case, target, torch.device("meta"))
    if case.kind != "backward":
        return [family.make_forward_kernel(call, tile)]
    functions = attention_backward_dq, attention_backward_dkv
    return [family.make_backward_kernel(call, function, tile) for function in functions]


def try_compile(case: SweepCase, target: Target, tile: TileConfig) -> bool:
    """Compile the kernels of `tile` into Triton's disk cache, without a device, and return whether that succeeded."""
    try:
        for kernel in make_kernels(case, target, tile):
            compile_kernel(kernel)
    except RuntimeError:  # a compiler pass failed, and has printed its diagnostic
        return False
    return True


def time_tiles(case: SweepCase, candidates: list[TileConfig], device: torch.device) -> dict[TileConfig, float]:
    """Return the time in seconds of each of `candidates`. Raise if its outputs differ from those of the first."""
    call = _make_empty_call(case, get_target(device), device)
    tensors = call.tensors
    for tensor in tensors.values():
        tensor.normal_()
    forward_tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith("grad_")}
    backend.plan_forward(call.problem, forward_tensors)(forward_tensors)
    output_names = ("grad_q", "grad_k", "grad_v") if case.kind == "backward" else ("out",)
    seconds: dict[TileConfig, float] = {}
    expected: list[Tensor] = []
    for tile in candidates:
        if case.kind == "backward":
            launch = backend.bind_launches(family.plan_backward(call, tile), device)
        else:
            launch = backend.bind_forward(plan.add_combine(call, family.plan_forward(call, tile)), device)
        for name in output_names:
            tensors[name].fill_(torch.nan)
        launch(tensors)
        expected = expected or [tensors[name].double() for name in output_names]
        for name, expected_output in zip(output_names, expected, strict=True):
            if not compute_gradient_error(tensors[name], expected_output) <= get_gradient_tolerance(torch.bfloat16):
                raise RuntimeError(f"{name} differs between {candidates[0]} and {tile} in {case}")
        (seconds[tile],) = time_interleaved([partial(launch, tensors)], device, _SECONDS_PER_TILE)
    return seconds


def run_sweep(device: torch.device, time_limit: float) -> None:
    """Print the fastest tiles for each sweep case. No case starts after `time_limit` seconds."""
    deadline = time.monotonic() + time_limit
    device = torch.empty(0, device=device).device  # resolves the device index, which the driver needs
    target = get_target(device)
    print(f"{torch.cuda.get_device_name(device)}, table {target.name}; tiles are ({', '.join(TileConfig._fields)})")
    num_workers = min(len(os.sched_getaffinity(0)), 16)
    with ProcessPoolExecutor(num_workers, mp_context=multiprocessing.get_context("spawn")) as pool:
        for case in SWEEP_CASES:
            if time.monotonic() > deadline:
                print(f"{case}: skipped after the time limit")
                continue
            default_tile, *others = get_candidate_tiles(case, target)
            compiled_tiles = compress(others, pool.map(partial(try_compile, case, target), others))
            kernels = {tile: make_kernels(case, target, tile) for tile in compiled_tiles}
            valid_tiles = [tile for tile in kernels if not any(find_resource_error(x, device) for x in kernels[tile])]
            times = time_tiles(case, [default_tile, *valid_tiles], device)
            print(case)
            for rank, tile in enumerate(sorted(times, key=times.__getitem__)):
                if rank < 4 or tile == default_tile:
                    suffix = "  (table)" if tile == default_tile else ""
                    print(f"  {tuple(tile)!s:18}{times[tile] * 1e6:10.1f} µs{suffix}", flush=True)
