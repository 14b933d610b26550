"""Batches point-to-point transfers, and overlaps them with computation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor

from cann_bench.spec.tensors import Tensors


class P2PBatch:
    """Collects the operations of one `batch_isend_irecv`. A `peer` is an index into `global_ranks`.

    Transfers have no tags, so two ranks must add the transfers between them in the same order.
    """

    def __init__(self, group: dist.ProcessGroup, global_ranks: Sequence[int]) -> None:
        self._group, self._global_ranks = group, global_ranks
        self._ops: list[dist.P2POp] = []
        self._pending_copies: list[tuple[Tensor, Tensor]] = []  # (destination, source)

    def add_send(self, peer: int, tensors: Tensors) -> None:
        for _, tensor in sorted(tensors.items()):
            if tensor.numel():
                self._ops.append(dist.P2POp(dist.isend, tensor.contiguous(), self._global_ranks[peer], self._group))

    def add_recv(self, peer: int, destinations: Tensors) -> Tensors:
        """Return `destinations`, which contain the received data once `overlap_transfers` has exited."""
        for name, buffer in sorted(destinations.items()):
            if not buffer.is_contiguous():
                buffer = buffer.new_empty(buffer.shape)
                self._pending_copies.append((destinations[name], buffer))
            if buffer.numel():
                self._ops.append(dist.P2POp(dist.irecv, buffer, self._global_ranks[peer], self._group))
        return destinations

    def add_send_recv(self, peer: int, tensors: Tensors, destinations: Tensors) -> None:
        """Send `tensors` to `peer` and receive `destinations` from it. If `peer` is this rank, copy locally."""
        if self._global_ranks[peer] == dist.get_rank():
            self._pending_copies += [(destinations[name], tensors[name]) for name in destinations]
        else:
            self.add_send(peer, tensors)
            self.add_recv(peer, destinations)

    @contextmanager
    def overlap_transfers(self) -> Iterator[None]:
        """Start the transfers on entry, and wait for them on exit."""
        requests = dist.batch_isend_irecv(self._ops) if self._ops else []
        yield
        for request in requests:
            request.wait()
        for destination, source in self._pending_copies:
            destination.copy_(source)
