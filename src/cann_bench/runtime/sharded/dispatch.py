"""Converts a call with DTensors into calls on this rank's local tensors."""

import math
from itertools import pairwise

import torch
import torch.distributed as dist

from cann_bench.runtime import dispatch
from cann_bench.runtime.merging import merge_partials
from cann_bench.runtime.sharded.axes import IndexRange
from cann_bench.runtime.sharded.blocks import make_block_arguments
from cann_bench.runtime.sharded.partition import MeshPartition
from cann_bench.runtime.sharded.ring import Ring
from cann_bench.runtime.sharded.schedule import BandMask, build_ring_schedule
from cann_bench.runtime.sharded.split_kv import KVSplit, attend_split_kv
from cann_bench.spec.problem import Problem, Settings
from cann_bench.spec.tensors import HEADS, KEYS, KV_HEADS, QUERIES, Tensors
from cann_bench.spec.validation import build_problem


@torch.compiler.disable
def attend_dtensors(problem: Problem, tensors: Tensors) -> dispatch.Results:
    """Return the output of a validated call, and its LSE if `return_lse` is set, as DTensors sharded like q."""
    _check_supported(problem, tensors)
    partition = MeshPartition(problem, tensors)
    q_offset = None if "q_offsets" in tensors else _get_q_offset(problem)
    settings = problem.settings._replace(q_offset=q_offset, out_dtype=problem.out_dtype)
    local = {name: partition.to_local(name) for name in tensors if name != "v" or tensors["v"] is not tensors["k"]}
    results = [_attend_heads(partition, local, settings, heads) for heads in _split_heads(partition)]
    outs, lses = zip(*results, strict=True)

    def concat_heads(name: str, chunks: tuple[torch.Tensor, ...], global_shape: tuple[int, ...]) -> torch.Tensor:
        shard = chunks[0] if len(chunks) == 1 else torch.cat(chunks, partition.axes[name].index(HEADS))
        return partition.from_local(name, shard.contiguous(), global_shape)

    out = concat_heads("out", outs, problem.out_shape)
    return out, concat_heads("lse", lses, problem.lse_shape) if settings.return_lse else None


def _check_supported(problem: Problem, tensors: Tensors) -> None:
    if "cache_seqlens" in tensors:
        raise TypeError(
            "paged_attention takes plain tensors, got a DTensor: call it on each rank's local cache, and if that is "
            "sharded by position, merge the results with cann_bench.integrations.distributed.merge_across_ranks"
        )
    if problem.is_varlen:
        raise TypeError("varlen_attention takes plain tensors, got a DTensor: call it on each rank's local sequences")
    if "out" in tensors:
        raise ValueError("out must be None in a call with DTensors, got a tensor")
    if problem.settings.dropout_p > 0:
        # The RNG counter uses local batch, head and position indices, so all shards would get the same dropout mask.
        raise ValueError(f"dropout_p must be 0 in a call with DTensors, got {problem.settings.dropout_p}")


def _get_q_offset(problem: Problem) -> int:
    return problem.seqlen_k - problem.seqlen_q if problem.settings.q_offset is None else problem.settings.q_offset


def _split_heads(partition: MeshPartition) -> list[IndexRange]:
    """Split this rank's query heads into ranges that each have a constant number of query heads per KV head.

    A shard may start or end inside a GQA group, so there are up to three ranges.
    """
    heads, group_size = partition.get_work_range(HEADS), partition.problem.q_heads_per_kv_head
    if partition.get_kv_heads(heads).length <= 1:
        return [heads]
    aligned = math.ceil(heads.start / group_size) * group_size, heads.stop // group_size * group_size
    return [IndexRange(start, stop) for start, stop in pairwise(sorted({*heads, *aligned}))]


def _attend_heads(
    partition: MeshPartition, tensors: Tensors, settings: Settings, heads: IndexRange
) -> dispatch.Results:
    """Return this rank's output and LSE for the query heads `heads`, from its local `tensors`."""
    for axis, indices in (HEADS, heads), (KV_HEADS, partition.get_kv_heads(heads)):
        tensors = partition.axes.narrow(tensors, axis, indices.relative_to(partition.get_work_range(axis)))
    block_offset = partition.get_work_range(QUERIES).start - partition.get_work_range(KEYS).start
    if partition.ring_dim is None and not partition.merge_dims:
        tensors, settings = make_block_arguments(tensors, settings, block_offset)
        return dispatch.dispatch_forward(build_problem, tensors, (settings,), dispatch.run_via_dispatcher)

    ring = None if partition.ring_dim is None else _build_ring(partition, partition.ring_dim, settings)
    merge_groups = [partition.mesh.get_group(mesh_dim) for mesh_dim in partition.merge_dims]
    split = KVSplit(ring, merge_groups, block_offset, mask_is_row_bias=KEYS not in partition.axes["mask"])
    sinks = tensors.pop("sinks", None)
    if sinks is None:
        return attend_split_kv(split, tensors, settings)
    out, lse = attend_split_kv(split, tensors, settings._replace(out_dtype=torch.float32))
    # Sinks are a partial result whose output is zero. Merging it last counts it once, and not once per block.
    sink_out, sink_lse = out.new_zeros(()).expand_as(out), sinks.float()[:, None].expand_as(lse)
    out, lse = merge_partials([out, sink_out], [lse, sink_lse], settings.heads_first)
    return out.to(partition.problem.out_dtype), lse


def _build_ring(partition: MeshPartition, mesh_dim: int, settings: Settings) -> Ring:
    ranks = partition.get_group_ranks(mesh_dim)
    q_shards, kv_shards = (partition.get_group_work_ranges(mesh_dim, axis) for axis in (QUERIES, KEYS))
    mask, is_offset_exact = BandMask(_get_q_offset(partition.problem), settings.window), settings.q_offset is not None
    schedule = build_ring_schedule(ranks.index(dist.get_rank()), q_shards, kv_shards, mask, is_offset_exact)
    return Ring(partition.mesh.get_group(mesh_dim), ranks, schedule, partition.axes, partition.get_work_range(KEYS))
