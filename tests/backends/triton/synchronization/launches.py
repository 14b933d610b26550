"""Compiles a call for each structure of Hopper kernel, and derives the launches that the checker interprets.

It needs a process without TRITON_INTERPRET.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

from backends.triton.calls import BF16, make_empty, make_int32, record_launches
from backends.triton.synchronization.interpreter import Arguments

import cann_bench
from cann_bench.backends.triton.kernel import VIEW_INDICES, compile_kernel, to_named_tuple
from cann_bench.backends.triton.launch import KernelLaunch
from cann_bench.backends.triton.targets import KNOWN_TARGETS

CACHE_SEQLENS = [320, 64, 0, 128, 192, 1]
TOPK_COUNTS = [64, 128, 192, 320]


def run_dense(head_dim, requires_grad=False, **options):
    """Run a causal call, so that its work tiles have from 1 to at least 6 blocks."""
    q, k, v = (make_empty(BF16, 1, 768, 1, head_dim).requires_grad_(requires_grad) for _ in range(3))
    out = cann_bench.attention(q, k, v, causal=True, **options)
    if requires_grad:
        out.backward(make_empty(BF16, *out.shape))


def run_paged(head_dim, head_dim_v, v_is_k=False, has_indices=False, **options):
    batch_size = len(CACHE_SEQLENS)
    q, k = make_empty(BF16, batch_size, 1, 128, head_dim), make_empty(BF16, 64, 64, 1, head_dim)
    v = k[..., :head_dim_v] if v_is_k else make_empty(BF16, 64, 64, 1, head_dim_v)
    indices = make_int32(batch_size, 1, max(TOPK_COUNTS)) if has_indices else None
    cann_bench.paged_attention(q, k, v, make_int32(batch_size), make_int32(batch_size, 16), indices=indices, **options)


CALLS = {
    "training": partial(run_dense, 128, requires_grad=True),
    "chunked-precise": partial(run_dense, 256, precise=True),
    "top-k": partial(run_paged, 128, 128, has_indices=True),
    "mla-latent": partial(run_paged, 576, 512, v_is_k=True),
    "mla-precise": partial(run_paged, 576, 512, precise=True),
    "mla-top-k": partial(run_paged, 576, 512, v_is_k=True, has_indices=True),
}


class CompiledKernel(NamedTuple):
    ttgir: str
    ptx: str
    launches: list[tuple[Arguments, int]]


def compile_call(call_name: str) -> dict[str, CompiledKernel]:
    """Return the Hopper kernels of `CALLS[call_name]` by name."""
    target = KNOWN_TARGETS["sm_90"]._replace(num_sms=1)  # so that no KV split shortens a work tile
    kernels = {}
    for launch in record_launches(CALLS[call_name], target):
        if launch.kernel.function.is_gluon():
            binary = compile_kernel(launch.kernel)
            kernels[binary.name] = CompiledKernel(binary.asm["ttgir"], binary.asm["ptx"], _vary_launch(launch))
    return kernels


def _vary_launch(launch: KernelLaunch) -> list[tuple[Arguments, int]]:
    """Return launches in which one program has all work tiles, and in which each program has the fewest."""
    sizes = launch.sizes
    variants = [replace(sizes, topk=topk) for topk in TOPK_COUNTS] if sizes.topk else [sizes]
    arguments = [_flatten_arguments(launch._replace(sizes=variant)) for variant in variants]
    return [*((values, 1) for values in arguments), (arguments[0], sizes.num_work_tiles // sizes.tiles_per_round)]


def _flatten_arguments(launch: KernelLaunch) -> Arguments:
    arguments = []
    for name, specialization in sorted(launch.kernel.strided_tensors, key=lambda item: VIEW_INDICES[item[0]]):
        strides = zip(launch.strides[name], specialization.const_strides, strict=True)
        arguments.append(CACHE_SEQLENS if name == "cache_seqlens" else 0)
        arguments += [stride for stride, const_stride in strides if const_stride is None]
    for size in to_named_tuple(launch.sizes):
        if size is not None:
            arguments += size if isinstance(size, tuple) else [size]
    return arguments
