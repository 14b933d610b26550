"""PyTorch's basic and advanced indexing, for proxies."""

from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cann_bench.spec.scores.proxies import CapturedProxy, Proxy, ScalarProxy
from cann_bench.spec.scores.unrolling import build_array, make_proxy, to_scalar, unroll_tensor

_FULL_SLICE = slice(None)


def apply_index(source: Any, index: Any) -> Any:
    """Return `source[index]`. As in PyTorch, slices apply first, then scalar indices, then tensor and list indices."""
    items = _expand_ellipsis(list(index) if isinstance(index, tuple) else [index], source)
    scalar_indices: dict[int, Any] = {}
    advanced_indices, slices = {}, []
    for axis, item in enumerate(items):
        is_slice = item is None or isinstance(item, slice)
        slices.append(item if is_slice else _FULL_SLICE)
        if isinstance(item, (list, tuple)) or getattr(item, "ndim", 0) > 0:
            advanced_indices[axis - len(scalar_indices)] = item
        elif not is_slice:
            scalar_indices[axis] = item
    if not all(x is _FULL_SLICE or _is_full_slice(x) for x in slices):
        source = _slice_axes(source, slices)
    source = _select_axes(source, scalar_indices)
    return _gather_elements(source, advanced_indices) if advanced_indices else source


def _is_full_slice(item: slice | None) -> bool:
    return item is not None and item.start is None and item.stop is None and item.step is None


def _expand_ellipsis(items: list[Any], source: Proxy) -> list[Any]:
    """Return `items` with one item for each axis of `source`, besides any None."""
    missing_count = source.ndim - len([x for x in items if x is not ... and x is not None])
    if missing_count < 0:
        raise IndexError(f"too many indices for a tensor of shape {list(source.shape)} in score_mod or mask_mod")
    start = next((position for position, x in enumerate(items) if x is ...), len(items))
    return [*items[:start], *[_FULL_SLICE] * missing_count, *items[start + 1 :]]


def _slice_axes(source: Proxy, slices: list[slice | None]) -> Proxy:
    """Return `source[slices]`. A captured tensor is replaced by a view, so the slice may be of any size."""
    if not isinstance(source, CapturedProxy):
        return make_proxy(source.recording, unroll_tensor(source.recording, source)[tuple(slices)])
    view_slices: list[slice | None] = []
    remaining, indices = list(source.indices), []
    for item in slices:
        while item is not None and (index := remaining.pop(0)) is not None:
            view_slices.append(_FULL_SLICE)
            indices.append(index)
        view_slices.append(item)
        indices.append(None)
    return CapturedProxy(source.recording, source.tensor[tuple(view_slices)], indices + remaining)


def _select_axes(source: Any, indices: dict[int, Any]) -> Any:
    """Return `source` without the axes in `indices`, each of which maps to one integer or 0-d tensor."""
    recording = source.recording
    if isinstance(source, CapturedProxy):
        merged = list(source.indices)
        is_element = len(indices) == source.ndim
        for axis, index in indices.items():
            # A later `index += 1` must not change what a deferred load reads.
            merged[source.unindexed_axes[axis]] = (
                copy(index) if isinstance(index, ScalarProxy) and not is_element else index
            )
        return (
            recording.add_load(source.tensor, merged) if is_element else CapturedProxy(recording, source.tensor, merged)
        )
    for axis, index in reversed(indices.items()):
        elements = np.moveaxis(source.elements, axis, 0)
        if isinstance(index, (Tensor, Proxy)):
            source = _select_dynamically([make_proxy(recording, elements[i, ...]) for i in range(len(elements))], index)
        else:
            source = make_proxy(recording, elements[int(index), ...])
    return source


def _select_dynamically(candidates: list[Any], index: Tensor | Proxy) -> Any:
    """Return `candidates[index]` as a chain of `where`."""
    result, recording = candidates[0].clone(), candidates[0].recording
    # The load wraps a negative index and checks its range, as for any captured tensor.
    position = recording.add_load(torch.arange(len(candidates), device=recording.device), [index])
    for candidate_index, candidate in enumerate(candidates[1:], 1):
        result = torch.where(position == recording.add_constant(candidate_index), candidate, result)
    return result


def _gather_elements(source: Proxy, indices: dict[int, Any]) -> Any:
    """Return `source` indexed by `indices`, which map axes to lists or small tensors that broadcast together."""
    recording, axes = source.recording, list(indices)
    grids = np.broadcast_arrays(*[_unroll_index(recording, index) for index in indices.values()])
    selections = [
        unroll_tensor(
            recording, _select_axes(source, {axis: grid[position] for axis, grid in zip(axes, grids, strict=True)})
        )
        for position in np.ndindex(*grids[0].shape)
    ]
    elements = build_array(
        (copy(x) for selection in selections for x in selection.flat), grids[0].shape + selections[0].shape
    )
    # The broadcast axes replace the indexed ones if those are adjacent, and otherwise come first.
    start, rank = axes[0] if axes[-1] - axes[0] < len(axes) else 0, grids[0].ndim
    return make_proxy(recording, np.moveaxis(elements, range(rank), range(start, start + rank)))


def _unroll_index(recording: Any, index: Any) -> np.ndarray:
    if not isinstance(index, (list, tuple)):
        return unroll_tensor(recording, index)
    if any(isinstance(x, (bool, list, tuple)) for x in index):
        raise IndexError(f"a list index in score_mod or mask_mod must hold integers, got {index}")
    return build_array((to_scalar(recording, x) if isinstance(x, Proxy) else x for x in index), [len(index)])
