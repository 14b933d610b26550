"""Slices a call's tensors along a named axis, such as `QUERIES`, whichever dimension that is in each tensor."""

import math
from typing import NamedTuple

import torch

from cann_bench.spec.problem import Problem
from cann_bench.spec.tensors import AXES, BATCH, COLUMNS, HEADS, KEYS, KV_HEADS, QUERIES, ROW_TENSORS, Tensors, get_axes

UNSHARDED = "-"  # replaces an axis letter where nothing is sharded
AXIS_NAMES = {BATCH: "sequences", QUERIES: "queries", KEYS: "keys", HEADS: "query heads", KV_HEADS: "KV heads"}


class IndexRange(NamedTuple):
    start: int
    stop: int

    @property
    def length(self) -> int:
        return max(self.stop - self.start, 0)

    def clamp_to(self, bounds: "IndexRange") -> "IndexRange":
        """Return the intersection with `bounds`. Even an empty result lies inside `bounds`."""
        start = min(max(self.start, bounds.start), bounds.stop)
        return IndexRange(start, max(min(self.stop, bounds.stop), start))

    def relative_to(self, origin: "IndexRange") -> "IndexRange":
        return IndexRange(self.start - origin.start, self.stop - origin.start)

    def get_chunk(self, index: int, num_chunks: int) -> "IndexRange":
        """Return chunk `index` as `torch.chunk` and DTensor define it: the last chunks may be short or empty."""
        size = math.ceil(self.length / num_chunks)
        return IndexRange(self.start + index * size, self.start + (index + 1) * size).clamp_to(self)


class TensorAxes:
    """Maps the name of an input, result or gradient to a string with one axis letter per dimension.

    The `head_dim` axis, and any axis along which an optional input is broadcast, is `UNSHARDED`.
    """

    def __init__(self, problem: Problem, tensors: Tensors) -> None:
        self.global_sizes = {BATCH: problem.batch_size, QUERIES: problem.seqlen_q, KEYS: problem.seqlen_k}
        self.global_sizes |= {HEADS: problem.num_q_heads, KV_HEADS: problem.num_kv_heads}
        self._axes = {name: get_axes(name, problem.settings.heads_first).replace(COLUMNS, UNSHARDED) for name in AXES}
        for name in tensors.keys() - ROW_TENSORS:
            shape = tensors[name].shape
            dims = zip(AXES[name][len(AXES[name]) - len(shape) :], shape, strict=True)  # leading axes may be absent
            self._axes[name] = "".join(axis if size == self.global_sizes[axis] else UNSHARDED for axis, size in dims)

    def __getitem__(self, name: str) -> str:
        return self._axes[name.removeprefix("grad_")]

    def narrow(self, tensors: Tensors, axis: str, indices: IndexRange) -> Tensors:
        """Return views of `indices` along `axis`. A tensor without that axis is returned unchanged."""
        return {
            name: tensor.narrow(self[name].index(axis), indices.start, indices.length) if axis in self[name] else tensor
            for name, tensor in tensors.items()
        }

    def new_empty(self, like: Tensors, axis: str, length: int, dtype: torch.dtype | None = None) -> Tensors:
        """Return contiguous tensors like `like`, in `dtype` if it is given, except that `axis` has size `length`."""
        dims = {name: zip(self[name], tensor.shape, strict=True) for name, tensor in like.items()}
        shapes = {name: [length if letter == axis else size for letter, size in dims[name]] for name in like}
        return {name: tensor.new_empty(shapes[name], dtype=dtype) for name, tensor in like.items()}

    def new_accumulators(self, like: Tensors, axis: str, length: int) -> Tensors:
        """Return float32 tensors with the shapes of `new_empty`, filled with -inf for the LSE and otherwise 0."""
        accumulators = self.new_empty(like, axis, length, torch.float32)
        return {name: tensor.fill_(-math.inf if name == "lse" else 0.0) for name, tensor in accumulators.items()}
