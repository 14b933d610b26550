"""Executes a `RingSchedule`. The backward pass repeats the forward pass's steps, and also sends dK and dV back."""

from itertools import pairwise
from typing import NamedTuple

import torch.distributed as dist

from cann_bench.runtime.sharded.axes import IndexRange, TensorAxes
from cann_bench.runtime.sharded.blocks import BlockBackward, BlockForward
from cann_bench.runtime.sharded.p2p import P2PBatch
from cann_bench.runtime.sharded.schedule import RingSchedule, RingStep, ScoreBlock
from cann_bench.spec.tensors import DIFFERENTIABLE, KEYS, QUERIES, SCORE_MOD_INPUTS, Tensors

_SENT_WITH_KEYS = frozenset(DIFFERENTIABLE) - frozenset(SCORE_MOD_INPUTS)  # unless the tensor has a query axis


class Ring(NamedTuple):
    """Describes the process group along the mesh dimension that shards both queries and keys by position."""

    group: dist.ProcessGroup
    global_ranks: list[int]  # in shard order
    schedule: RingSchedule
    axes: TensorAxes
    local_keys: IndexRange


class _Chunk(NamedTuple):
    """Contains the inputs for a range of queries or keys, and the float32 accumulators for that range's outputs."""

    indices: IndexRange
    inputs: Tensors
    accumulators: Tensors


class RingPass:
    """Runs one forward or backward pass of ring attention, from the local shards `inputs` into `outputs`."""

    def __init__(self, ring: Ring, kernel: BlockForward | BlockBackward, inputs: Tensors, outputs: Tensors) -> None:
        self._group, self._global_ranks, self._schedule, self._axes, local_keys = ring
        self._kernel = kernel
        self._mirror_rank = self._global_ranks[::-1].index(dist.get_rank())
        self._q_inputs, kv_inputs, self._common_inputs = self._group_by_axis(inputs)
        self._q_outputs, self._kv_outputs, self._common_outputs = self._group_by_axis(outputs)
        # Each rank accumulates these gradients over the blocks that it computes, and DTensor sums over the ranks.
        self._common_accumulators = self._axes.new_accumulators(self._common_outputs, KEYS, 0)

        retained, received = self._schedule.retained_queries, self._schedule.received_queries
        self._retained_q = self._make_q_chunk(retained, self._slice_local_q(self._q_inputs, retained))
        self._received_q = self._make_q_chunk(received, self._axes.new_empty(self._q_inputs, QUERIES, received.length))
        self._local_kv = self._make_kv_chunk(local_keys, kv_inputs)

    def run_steps(self) -> None:
        steps, sent_queries = self._schedule.steps, self._schedule.sent_queries
        remote_kv: dict[int, _Chunk] = {}  # by source rank
        remote_kv_grads: dict[int, Tensors] = {}  # from the previous step, by source rank
        for index, (step, next_step) in enumerate(pairwise((*steps, RingStep()))):
            p2p = P2PBatch(self._group, self._global_ranks)
            if index == 0:
                q_inputs = self._slice_local_q(self._q_inputs, sent_queries)
                p2p.add_send_recv(self._mirror_rank, q_inputs, self._received_q.inputs)
            if index == len(steps) - 1:
                q_outputs = _cast_like(self._received_q.accumulators, self._q_outputs)
                p2p.add_send_recv(self._mirror_rank, q_outputs, self._slice_local_q(self._q_outputs, sent_queries))
            local_kv_grads = self._exchange_kv_grads(p2p, remote_kv_grads, steps[index - 1] if index else RingStep())
            next_remote_kv = self._exchange_kv(p2p, next_step)
            with p2p.overlap_transfers():
                for block in step.blocks:
                    self._compute_block(block, remote_kv.get(block.kv_rank, self._local_kv))
            for keys, grads in local_kv_grads:
                self._kernel.accumulate_block(self._slice_local_kv(self._local_kv.accumulators, keys), grads)
            remote_kv_grads = {kv_rank: chunk.accumulators for kv_rank, chunk in remote_kv.items()}
            remote_kv = next_remote_kv

        accumulators = self._retained_q.accumulators | self._local_kv.accumulators | self._common_accumulators
        retained_outputs = self._slice_local_q(self._q_outputs, self._retained_q.indices)
        for name, output in (retained_outputs | self._kv_outputs | self._common_outputs).items():
            output.copy_(accumulators[name])

    def _compute_block(self, block: ScoreBlock, kv: _Chunk) -> None:
        q = self._retained_q if block.queries.clamp_to(self._retained_q.indices) == block.queries else self._received_q

        def slice_block(q_tensors: Tensors, kv_tensors: Tensors) -> Tensors:
            q_tensors = self._axes.narrow(q_tensors, QUERIES, block.queries.relative_to(q.indices))
            kv_tensors = self._axes.narrow(kv_tensors, KEYS, block.keys.relative_to(kv.indices))
            return self._axes.narrow(q_tensors, KEYS, block.keys) | kv_tensors  # a mask row has global key indices

        inputs = slice_block(q.inputs, kv.inputs) | self._common_inputs
        partial = self._kernel.compute_block(inputs, block.queries.start - block.keys.start)
        self._kernel.accumulate_block(slice_block(q.accumulators, kv.accumulators) | self._common_accumulators, partial)

    def _exchange_kv(self, p2p: P2PBatch, step: RingStep) -> dict[int, _Chunk]:
        """Add the KV transfers of `step` to `p2p`, and return the receiving chunks by source rank."""
        local_kv = self._local_kv.inputs
        for peer, keys in step.sends:
            p2p.add_send(peer, self._slice_local_kv(local_kv, keys))
        return {
            peer: self._make_kv_chunk(keys, p2p.add_recv(peer, self._axes.new_empty(local_kv, KEYS, keys.length)))
            for peer, keys in step.receives
        }

    def _exchange_kv_grads(
        self, p2p: P2PBatch, remote_kv_grads: dict[int, Tensors], step: RingStep
    ) -> list[tuple[IndexRange, Tensors]]:
        """Add the reverse of the KV transfers of `step` to `p2p`, and return each receive buffer with its key range."""
        for kv_rank, grads in remote_kv_grads.items():
            p2p.add_send(kv_rank, _cast_like(grads, self._kv_outputs))
        return [
            (keys, p2p.add_recv(peer, self._axes.new_empty(self._kv_outputs, KEYS, keys.length)))
            for peer, keys in step.sends
            if self._kv_outputs
        ]

    def _group_by_axis(self, tensors: Tensors) -> tuple[Tensors, Tensors, Tensors]:
        """Return the tensors that are sent with the queries, those sent with the keys, and those that are not sent."""
        q_tensors = {name: tensor for name, tensor in tensors.items() if QUERIES in self._axes[name]}
        others = {name: tensor for name, tensor in tensors.items() if name not in q_tensors}
        kv_tensors = {name: tensor for name, tensor in others.items() if name.removeprefix("grad_") in _SENT_WITH_KEYS}
        return q_tensors, kv_tensors, {name: tensor for name, tensor in others.items() if name not in kv_tensors}

    def _make_q_chunk(self, queries: IndexRange, inputs: Tensors) -> _Chunk:
        return _Chunk(queries, inputs, self._axes.new_accumulators(self._q_outputs, QUERIES, queries.length))

    def _make_kv_chunk(self, keys: IndexRange, inputs: Tensors) -> _Chunk:
        return _Chunk(keys, inputs, self._axes.new_accumulators(self._kv_outputs, KEYS, keys.length))

    def _slice_local_q(self, shards: Tensors, queries: IndexRange) -> Tensors:
        return self._axes.narrow(shards, QUERIES, queries.relative_to(self._schedule.retained_queries))

    def _slice_local_kv(self, shards: Tensors, keys: IndexRange) -> Tensors:
        return self._axes.narrow(shards, KEYS, keys.relative_to(self._local_kv.indices))


def _cast_like(tensors: Tensors, like: Tensors) -> Tensors:
    return {name: tensor.to(like[name].dtype) for name, tensor in tensors.items()}
