"""Derives from a call's placements the index ranges that each rank computes, and rejects unsupported placements.

The placement checks use only global shapes and placements, so they raise on every rank or on none.
"""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from cann_bench.runtime.sharded.axes import AXIS_NAMES, UNSHARDED, IndexRange, TensorAxes
from cann_bench.spec.problem import Problem
from cann_bench.spec.tensors import BATCH, HEADS, KEYS, KV_HEADS, QKV_INPUTS, QUERIES, Tensors

_SUPPORTED_AXES: tuple[set[str], ...] = ({BATCH}, {HEADS}, {HEADS, KV_HEADS}, {QUERIES}, {KEYS}, {QUERIES, KEYS}, set())
"""These are the sets of axes that q and k together may have sharded along one mesh dimension."""


class MeshPartition:
    """Assigns a call's sequences, heads, queries and keys to the ranks of its device mesh."""

    def __init__(self, problem: Problem, tensors: Tensors) -> None:
        self.problem = problem
        self.axes = TensorAxes(problem, tensors)
        self._dtensors = _convert_to_dtensors(tensors)
        self.mesh = self._dtensors["q"].device_mesh
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise ValueError(f"this rank is not in q's mesh {self.mesh}: only the mesh's ranks may make the call")
        self._coordinate = tuple(coordinate)
        self._sharded_axes = {name: self._get_sharded_axes(name) for name in tensors}

        q_and_k_axes = zip(self._sharded_axes["q"], self._sharded_axes["k"], strict=True)
        self._parallel_axes = [set(pair) - {UNSHARDED} for pair in q_and_k_axes]  # one set per mesh dimension
        for mesh_dim, axes in enumerate(self._parallel_axes):
            if axes not in _SUPPORTED_AXES:
                raise ValueError(
                    f"q has placements {self._dtensors['q'].placements} and k has {self._dtensors['k'].placements}, "
                    f"which are not supported along mesh dimension {mesh_dim}: shard both by batch, by heads or by "
                    "position, or replicate k, or replicate q and shard k by position"
                )

        ring_dims = self._find_mesh_dims({QUERIES, KEYS})
        if len(ring_dims) > 1:
            raise ValueError(
                f"q and k are both sharded by position along mesh dimensions {ring_dims}, but ring attention supports "
                "only one: flatten those mesh dimensions into one"
            )
        self.ring_dim = ring_dims[0] if ring_dims else None
        self.merge_dims = self._find_mesh_dims({KEYS})  # ranks along these have the same queries and different keys
        for name in tensors:
            self._check_shards_cover_work(name)

    def get_work_range(self, axis: str, coordinate: Sequence[int] | None = None) -> IndexRange:
        """Return the global indices along `axis` that are assigned to `coordinate`, by default this rank's."""
        coordinate = coordinate or self._coordinate
        if axis == KV_HEADS:
            return self.get_kv_heads(self.get_work_range(HEADS, coordinate))
        return self._get_chunk(axis, self._parallel_axes, coordinate)

    def get_kv_heads(self, q_heads: IndexRange) -> IndexRange:
        """Return the range of KV heads that `q_heads` attend to."""
        if not q_heads.length:
            return IndexRange(0, 0)
        group_size = self.problem.q_heads_per_kv_head
        return IndexRange(q_heads.start // group_size, math.ceil(q_heads.stop / group_size))

    def get_group_work_ranges(self, mesh_dim: int, axis: str) -> tuple[IndexRange, ...]:
        """Return the work range of each rank in this rank's process group along `mesh_dim`, in coordinate order."""
        before, after = self._coordinate[:mesh_dim], self._coordinate[mesh_dim + 1 :]
        return tuple(self.get_work_range(axis, (*before, index, *after)) for index in range(self.mesh.size(mesh_dim)))

    def get_group_ranks(self, mesh_dim: int) -> list[int]:
        """Return the global ranks of this rank's process group along `mesh_dim`, in coordinate order."""
        other_indices = self._coordinate[:mesh_dim] + self._coordinate[mesh_dim + 1 :]
        return self.mesh.mesh.movedim(mesh_dim, -1)[other_indices].tolist()

    def to_local(self, name: str) -> Tensor:
        """Return a view of the slice of input `name` that this rank's work requires."""
        # Ranks that use a replicated input for different work each get a partial gradient. Sinks are applied after the
        # merge, so ranks that differ only in their keys get the same gradient for them.
        grad_placements = [
            Partial() if placement.is_replicate() and axes and not (name == "sinks" and axes == {KEYS}) else placement
            for placement, axes in zip(self._dtensors[name].placements, self._parallel_axes, strict=True)
        ]
        tensor = self._dtensors[name].to_local(grad_placements=grad_placements)
        for dim, axis in enumerate(self.axes[name]):
            if axis != UNSHARDED:
                shard, required = self._get_shard_and_required_ranges(name, axis, self._coordinate)
                if tensor.shape[dim] != shard.length:
                    raise ValueError(
                        f"this rank's shard of {name} has {tensor.shape[dim]} {AXIS_NAMES[axis]}, but must have "
                        f"{shard.length} of {self.axes.global_sizes[axis]}: DTensor shards follow torch.chunk"
                    )
                if required != shard:
                    tensor = tensor.narrow(dim, required.clamp_to(shard).start - shard.start, required.length)
        return tensor

    def from_local(self, name: str, local: Tensor, global_shape: Sequence[int]) -> DTensor:
        """Wrap this rank's shard of result `name` in a DTensor that is sharded along the same axes as q."""
        placements: list[Placement] = [
            Replicate() if axis == UNSHARDED else Shard(self.axes[name].index(axis)) for axis in self._sharded_axes["q"]
        ]
        stride = torch.empty(global_shape, device="meta").stride()
        return DTensor.from_local(local, self.mesh, placements, shape=torch.Size(global_shape), stride=stride)

    def _get_sharded_axes(self, name: str) -> str:
        """Return one letter per mesh dimension: the axis of input `name` that is sharded along it, or `UNSHARDED`."""
        placements, sharded_axes = self._dtensors[name].placements, ""
        for placement in placements:
            axis = self.axes[name][placement.dim] if type(placement) is Shard else UNSHARDED
            if axis == UNSHARDED and not placement.is_replicate():
                raise ValueError(
                    f"{name} has placements {placements}, but each must be Replicate() or a plain Shard of its "
                    "batch, heads or positions (not of head_dim, nor of an axis that is broadcast)"
                )
            sharded_axes += axis
        return sharded_axes

    def _find_mesh_dims(self, axes: set[str]) -> list[int]:
        """Return the mesh dimensions of more than one rank along which q and k have exactly `axes` sharded."""
        return [dim for dim in range(self.mesh.ndim) if self._parallel_axes[dim] == axes and self.mesh.size(dim) > 1]

    def _get_chunk(self, axis: str, sharded_axes: Sequence[str | set[str]], coordinate: Sequence[int]) -> IndexRange:
        """Return the indices at `coordinate` after chunking `axis` along each mesh dimension that shards it."""
        indices = IndexRange(0, self.axes.global_sizes[axis])
        for mesh_dim, axes in enumerate(sharded_axes):
            if axis in axes:
                indices = indices.get_chunk(coordinate[mesh_dim], self.mesh.size(mesh_dim))
        return indices

    def _get_shard_and_required_ranges(self, name: str, axis: str, coordinate: Sequence[int]) -> tuple[IndexRange, ...]:
        """Return the indices of input `name` along `axis` that the rank at `coordinate` stores, and those it reads."""
        shard = self._get_chunk(axis, self._sharded_axes[name], coordinate)
        if axis == KEYS and QUERIES in self.axes[name] and self.ring_dim is not None:
            return shard, IndexRange(0, self.problem.seqlen_k)  # a mask row stays with its query, so it needs every key
        return shard, self.get_work_range(axis, coordinate)

    def _check_shards_cover_work(self, name: str) -> None:
        """Raise `ValueError` if any rank's work requires indices of input `name` that are outside its shard."""
        for axis in dict.fromkeys(self._sharded_axes[name].replace(UNSHARDED, "")):
            work_axis = HEADS if axis == KV_HEADS else axis
            mesh_dims = zip(self.mesh.shape, self._parallel_axes, self._sharded_axes[name], strict=True)
            # The ranges are constant along the other mesh dimensions, so coordinate 0 represents each of those.
            sizes = [size if work_axis in axes or sharded_axis == axis else 1 for size, axes, sharded_axis in mesh_dims]
            for coordinate in product(*map(range, sizes)):
                shard, required = self._get_shard_and_required_ranges(name, axis, coordinate)
                if required.clamp_to(shard).length < required.length:
                    raise ValueError(
                        f"{name} has placements {self._dtensors[name].placements}, which give the rank at mesh "
                        f"coordinate {list(coordinate)} its {AXIS_NAMES[axis]} [{shard.start}, {shard.stop}), but it "
                        f"needs [{required.start}, {required.stop}): shard {name} to match q and k, or replicate it"
                    )


def _convert_to_dtensors(tensors: Tensors) -> dict[str, DTensor]:
    """Return `tensors` as DTensors on one mesh. An optional input that is a plain tensor is treated as replicated."""
    dtensors = {name: tensor for name, tensor in tensors.items() if isinstance(tensor, DTensor)}
    first_name = next(iter(dtensors))
    mesh = dtensors[first_name].device_mesh
    for name, tensor in tensors.items():
        if name not in dtensors:
            if name in QKV_INPUTS:
                raise TypeError(f"{first_name} is a DTensor, so {name} must be one too, got a plain tensor")
            dtensors[name] = DTensor.from_local(tensor, mesh)
        elif dtensors[name].device_mesh != mesh:
            raise ValueError(f"{name} is on {dtensors[name].device_mesh}, but must be on {first_name}'s mesh, {mesh}")
    return dtensors
