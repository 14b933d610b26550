"""Evaluates a user's function as PyTorch's eager `flex_attention` does, without recording or replaying it."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


class IndexWithoutItem(TorchFunctionMode):
    """Indexing calls `item()` on a 0-d index, which `vmap` forbids. PyTorch's own mode cannot differentiate rows."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function is not Tensor.__getitem__:
            return function(*arguments, **(keywords or {}))
        tensor, index = arguments
        items, remaining_items, axis = index if isinstance(index, tuple) else (index,), [], 0
        for position, item in enumerate(items):
            if isinstance(item, Tensor) and item.ndim == 0:
                tensor = torch.ops.aten.index(tensor, [*[None] * axis, item])
                continue
            remaining_items.append(item)
            if item is ...:
                axis = tensor.ndim - sum(x is not None for x in items[position + 1 :])
            elif item is not None:
                axis += 1
        return tensor[tuple(remaining_items)] if remaining_items else tensor


def evaluate_on_grid(function, indices, scores=None):
    """Return `function` for each combination of the four 1-d `indices`. A `score_mod` also takes 4-d `scores`."""
    leading = () if scores is None else (scores,)
    for axis in reversed(range(4)):
        function = torch.vmap(function, (*[0] * len(leading), *[0 if i == axis else None for i in range(4)]))
    with IndexWithoutItem():
        return function(*leading, *indices)
