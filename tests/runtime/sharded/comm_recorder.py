"""Records the tensors that a rank passes to torch.distributed."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Transfer(NamedTuple):
    operator: str
    num_bytes: int


class CommRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.transfers = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(hasattr(tensor_type, "device_mesh") for tensor_type in types):
            return NotImplemented  # DTensor dispatches first, so that its collectives are recorded too
        if "c10d" in operator.namespace:
            num_bytes = sum(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
            self.transfers.append(Transfer(operator.__name__.split(".")[0], num_bytes))
        return operator(*args, **(kwargs or {}))
