"""Checks of tensors' storages, which their shapes and strides do not describe."""

from collections.abc import Callable, Iterable

from torch import Tensor

from cann_bench.spec.tensors import Tensors


def make_bounds_check(tensors: Tensors) -> Callable[[Tensors], None]:
    """Return a check that tensors laid out like `tensors` fit their storages, which FSDP, for one, frees or shrinks."""
    extents = [
        (name, t.itemsize, 1 + sum((n - 1) * stride for n, stride in zip(t.shape, t.stride(), strict=True)))
        for name, t in tensors.items()
        if t.numel()
    ]

    def check_bounds(tensors: Tensors) -> None:
        for name, itemsize, extent in extents:
            tensor = tensors[name]
            if tensor.untyped_storage().nbytes() < (extent + tensor.storage_offset()) * itemsize:
                raise ValueError(f"{name} has elements, but its storage has been freed or shrunk")

    return check_bounds


def find_overlapping(written: Iterable[Tensor], tensors: Tensors, names: Iterable[str]) -> list[str]:
    """Return the `names` whose storage overlaps one of `written`, by address: two storages can wrap one NumPy array."""
    written_ranges = [(storage.data_ptr(), storage.nbytes()) for storage in map(Tensor.untyped_storage, written)]
    overlapping = []
    for name in names:
        storage = tensors[name].untyped_storage()
        start = storage.data_ptr()
        for written_start, written_size in written_ranges:
            if -storage.nbytes() < start - written_start < written_size and written_size and storage.nbytes():
                overlapping.append(name)
    return overlapping
