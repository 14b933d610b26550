"""Passes a `MaskPattern` to a model's attention layers as a tensor that behaves like a dense mask."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from cann_bench.runtime import internals
from cann_bench.runtime.onnx import is_exporting_to_onnx
from cann_bench.spec.window import FULL_WINDOW, Window, iter_window_masks


def _get_accessors(accessor: str, *properties: str) -> set[Any]:
    """Return the `__get__` or `__set__` of each of `properties`, which is what `__torch_function__` receives."""
    return {getattr(getattr(Tensor, name), accessor) for name in properties}


_METADATA_FUNCTIONS = {
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.stride, Tensor.is_floating_point),
    *_get_accessors("__get__", "shape", "ndim", "dtype", "device", "layout", "requires_grad"),
    *_get_accessors("__get__", "is_nested", "is_meta", "is_cuda"),
}
# `torch.compile` calls these on its inputs, which include the mask if layers are compiled separately.
_COMPILER_QUERIES = {
    *(Tensor.untyped_storage, Tensor.storage_offset, Tensor.is_conj, Tensor.is_neg, *internals.VIEW_QUERIES),
    *_get_accessors("__get__", "grad", "is_leaf", "is_sparse", "is_quantized", "is_mkldnn"),
}
# Writes through the results of these do not increment a tensor's version counter.
_STORAGE_ACCESSORS = {
    *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.untyped_storage),
    *_get_accessors("__get__", "data"),
    *_get_accessors("__set__", "data"),
}
_REQUIRES_GRAD_SETTERS = _get_accessors("__set__", "requires_grad")

_onnx_mask_storages: WeakSet[torch.UntypedStorage] = WeakSet()  # a mask's slices share its storage


class MaskPattern(NamedTuple):
    """Describes which keys each query attends to, as options of `attention`."""

    mask: Tensor | None = None
    window: Window = FULL_WINDOW
    q_offset: int | Tensor = 0
    document_ids: Tensor | None = None  # `[B,S]`: each query attends only to the keys of its own document
    chunk_size: int | None = None  # set if `mask` holds nothing but causal chunks of this size, and padding

    def build_mask(self) -> Tensor | None:
        """Return `mask`, or the dense form of `document_ids`. A pattern never has both."""
        if self.document_ids is None:
            return self.mask
        return self.document_ids[:, None, :, None] == self.document_ids[:, None, None]

    def build_additive_mask(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """Return eager attention's `[B,1,S,T]` mask. The only temporary of that size is a bool tensor."""
        offset = self.q_offset[:, None, None, None] if isinstance(self.q_offset, Tensor) else self.q_offset
        q_idx = torch.arange(shape[2], device=device)[:, None] + offset
        kv_idx = torch.arange(shape[3], device=device)
        dense, mask_value = torch.zeros(shape, dtype=dtype, device=device), torch.finfo(dtype).min
        for is_outside in iter_window_masks(self.window, q_idx, kv_idx):
            dense.masked_fill_(is_outside, mask_value)
            del is_outside  # free it before the other side's is allocated
        if (bool_mask := self.build_mask()) is not None:
            dense.masked_fill_(~bool_mask, mask_value)
        return dense

    def slice_pattern(self, slices: Sequence[slice]) -> "MaskPattern":
        """Return the pattern of `mask[slices]`, where each of the four `slices` has a start and a stop."""
        batch_slice, _, q_slice, kv_slice = slices
        bool_mask, document_ids = self.mask, self.document_ids
        if bool_mask is not None:
            axes = (axis if size > 1 else slice(None) for axis, size in zip(slices, bool_mask.shape, strict=True))
            bool_mask = bool_mask[tuple(axes)]
        if document_ids is not None and q_slice == kv_slice == slice(0, document_ids.shape[1]):
            return self._replace(document_ids=document_ids[batch_slice])
        if document_ids is not None:
            query_ids, key_ids = document_ids[batch_slice, q_slice], document_ids[batch_slice, kv_slice]
            bool_mask = query_ids[:, None, :, None] == key_ids[:, None, None]
        offset = self.q_offset[batch_slice] if isinstance(self.q_offset, Tensor) else self.q_offset
        return MaskPattern(bool_mask, self.window, offset + (q_slice.start - kv_slice.start))


class LazyMask(Tensor):
    """Behaves as eager attention's additive `[B,1,S,T]` mask, for models that slice, read or modify their masks.

    Its elements are materialized on the first read. The kernels use `pattern` unless the elements were modified: a
    read must not change their inputs, since activation checkpointing needs the same call twice.
    """

    pattern: MaskPattern
    dense: Tensor | None
    clean_version: int | None  # the version counter of `dense` when built, or None if writes cannot be detected
    sliced_from: "tuple[LazyMask, tuple[slice, ...]] | None"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.contiguous:  # `generate` calls it on the masks of a static cache
            return args[0]
        if func in _METADATA_FUNCTIONS or (torch.compiler.is_compiling() and func in _COMPILER_QUERIES):
            with internals.ignoring_subclasses():
                return func(*args, **kwargs)
        if torch.compiler.is_compiling() or func in _STORAGE_ACCESSORS:
            return _call_with_dense(_materialize_untracked, func, args, kwargs)
        is_unmodified = args and isinstance(args[0], cls) and not _is_modified(args[0])
        if is_unmodified and (result := _try_lazy_call(func, args, kwargs)) is not None:
            return result
        masks = [leaf for leaf in internals.tree_leaves((args, kwargs)) if isinstance(leaf, cls)]
        if all(mask.sliced_from and get_base_mask(mask).dense is None for mask in masks):
            return _call_on_slices(func, args, kwargs)
        return _call_with_dense(_materialize_mask, func, args, kwargs)


def create_lazy_mask(
    pattern: MaskPattern, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
) -> Tensor:
    placeholder = torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)
    # `torch.export` traces with a subclass of its own, and `torch.jit.trace` would make the shape a constant.
    if type(placeholder) is not Tensor or torch.jit.is_tracing():
        dense = pattern.build_additive_mask(shape, dtype, placeholder.device)
        if is_exporting_to_onnx():
            _onnx_mask_storages.add(dense.untyped_storage())
        return dense
    return _wrap_placeholder(placeholder, pattern, None)


def _wrap_placeholder(placeholder: Tensor, pattern: MaskPattern, sliced_from: Any) -> LazyMask:
    mask = placeholder.as_subclass(LazyMask)
    mask.pattern, mask.dense, mask.clean_version, mask.sliced_from = pattern, None, None, sliced_from
    return mask


def get_pattern(mask: Tensor) -> MaskPattern:
    if not isinstance(mask, LazyMask):
        if is_exporting_to_onnx() and mask.untyped_storage() in _onnx_mask_storages:
            # Fully masked rows must give zeros, as they do under the pattern.
            mask = mask.masked_fill(mask == torch.finfo(mask.dtype).min, -torch.inf)
        return MaskPattern(mask)
    return mask.pattern if has_pattern(mask) else MaskPattern(_materialize_mask(mask))


def has_pattern(mask: Tensor | None) -> bool:
    """Return whether `mask` is a `LazyMask` that its pattern still describes."""
    return isinstance(mask, LazyMask) and mask.ndim == 4 and not _is_modified(mask)


def get_base_mask(mask: Any) -> LazyMask:
    """Return the `LazyMask` that `mask` is a slice of, or `mask` itself."""
    return mask if mask.sliced_from is None else get_base_mask(mask.sliced_from[0])


def _is_modified(mask: LazyMask) -> bool:
    """Return whether `mask` may differ from its pattern. Under a compiler, any materialized mask may."""
    base = get_base_mask(mask)
    if base.dense is None:
        return False
    is_untracked = torch.compiler.is_compiling() or base.dense.requires_grad
    return is_untracked or internals.get_version_counter(base.dense) != base.clean_version


def _materialize_mask(mask: LazyMask) -> Tensor:
    """Return the dense tensor of `mask`, which is built once and shared with its slices."""
    if mask.sliced_from is not None:
        source, slices = mask.sliced_from
        return _materialize_mask(source)[slices].view(mask.shape)
    if mask.dense is None and torch.compiler.is_compiling():
        mask.dense = _compute_elements(mask)
    elif mask.dense is None:
        with torch.inference_mode(False):  # an inference tensor has no version
            mask.dense = _compute_elements(mask)
        mask.clean_version = internals.get_version_counter(mask.dense)
    return mask.dense


def _materialize_untracked(mask: LazyMask) -> Tensor:
    """Materialize `mask` for a caller whose writes cannot be detected, and mark it as modified."""
    dense = _materialize_mask(mask)
    get_base_mask(mask).clean_version = None
    return dense


def _compute_elements(mask: LazyMask) -> Tensor:
    """Return a new dense tensor for `mask`. `sliced_from` still has the axes that integer indices removed."""
    if mask.sliced_from is None:
        return mask.pattern.build_additive_mask(mask.shape, mask.dtype, mask.device)
    shape = [axis.stop - axis.start for axis in mask.sliced_from[1]]
    return mask.pattern.build_additive_mask(shape, mask.dtype, mask.device).view(mask.shape)


def _call_with_dense(materialize: Callable[[LazyMask], Tensor], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = internals.tree_map_only(LazyMask, materialize, (args, kwargs))
    return func(*args, **kwargs)


def _call_on_slices(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `func` on temporaries for the sliced masks, and again on their base if it wrote to or aliased one."""
    temporaries: list[tuple[Tensor, int]] = []

    def compute_temporary(mask: LazyMask) -> Tensor:
        with torch.inference_mode(False):
            elements = _compute_elements(mask)
        temporaries.append((elements, internals.get_version_counter(elements)))
        return elements

    result = _call_with_dense(compute_temporary, func, args, kwargs)
    outputs = [leaf for leaf in internals.tree_leaves(result) if type(leaf) is Tensor and not leaf.is_sparse]
    for elements, version in temporaries:
        is_aliased = any(elements.untyped_storage() is output.untyped_storage() for output in outputs)
        if is_aliased or internals.get_version_counter(elements) != version:
            return _call_with_dense(_materialize_mask, func, args, kwargs)
    return result


def _try_lazy_call(func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """Return the result of `func` if it needs no elements, or else None."""
    if func is Tensor.__getitem__:
        return _slice_mask(*args)
    if func is Tensor.to:  # Accelerate's hooks call it on every argument of a layer
        return _move_mask(*args, **kwargs)
    if func is Tensor.detach or (func in _REQUIRES_GRAD_SETTERS and not args[1]):  # so does reentrant checkpointing
        return args[0]
    return None


def _move_mask(mask: LazyMask, *args: Any, **kwargs: Any) -> Tensor | None:
    probe = torch.empty(0, dtype=mask.dtype, device=mask.device)
    moved = probe.to(*args, **kwargs)
    if moved is probe:
        return mask
    if moved.dtype != mask.dtype or mask.ndim != 4:
        return None
    pattern = internals.tree_map_only(Tensor, lambda tensor: tensor.to(moved.device), mask.pattern)
    return create_lazy_mask(pattern, mask.shape, mask.dtype, moved.device)


def _slice_mask(mask: LazyMask, index: Any) -> LazyMask | None:
    """Return `mask[index]` if `index` has only integers and non-empty slices of step 1, or else None."""
    items = list(index) if isinstance(index, tuple) else [index]
    if mask.ndim != 4 or not all(type(item) in (int, slice) or item is ... for item in items):
        return None
    with internals.ignoring_subclasses():
        placeholder = mask[index]  # this also validates `index`
    ellipsis_index = items.index(...) if ... in items else len(items)
    axis_items = [item for item in items if item is not ...]
    axis_items[ellipsis_index:ellipsis_index] = [slice(None)] * (4 - len(axis_items))
    selections = (range(size)[item] for size, item in zip(mask.shape, axis_items, strict=True))
    ranges = [range(axis, axis + 1) if isinstance(axis, int) else axis for axis in selections]
    if not all(axis and axis.step == 1 for axis in ranges):
        return None
    slices = tuple(slice(axis.start, axis.stop) for axis in ranges)
    return _wrap_placeholder(placeholder, mask.pattern.slice_pattern(slices), (mask, slices))
