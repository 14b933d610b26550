"""Defines the functions that the tests of behavior, errors and failures run on every rank."""

import os
import time
import weakref
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from runtime.sharded.cases import ShardedCase
from runtime.sharded.comm_recorder import CommRecorder
from runtime.sharded.rank_pool import get_mesh
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils.checkpoint import checkpoint

import cann_bench
from cann_bench import accuracy, reference
from cann_bench.integrations.distributed import merge_across_ranks
from cann_bench.runtime.sharded.blocks import BlockForward

PREFILL = ShardedCase("s", "s", (1, 96, 96, 4, 2), {"causal": True})


def count_bytes_sent(case):
    tensors = case.make_dtensors()
    with CommRecorder() as recorder:
        case.run_attention(tensors)
    return sum(transfer.num_bytes for transfer in recorder.transfers if transfer.operator != "recv_")


def count_saved_elements():
    """Return the element count of the storages that autograd saves, and that of the local inputs and outputs."""
    tensors = {name: tensor.requires_grad_() for name, tensor in PREFILL.make_dtensors().items()}
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        out, lse = PREFILL.run_attention(tensors)
    local_numel = sum(tensor.to_local().numel() for tensor in (*tensors.values(), out, lse, lse))
    return sum(tensor.untyped_storage().nbytes() // 4 for tensor in saved), local_numel


class _TrackedRequest:
    def __init__(self, request, pending):
        self.request, self.pending = request, pending
        pending.add(self)

    def wait(self):
        self.pending.remove(self)
        self.request.wait()


def trace_prefill():
    """Return the maximum number of remote keys in memory at once, and the kernel count during each P2P batch."""
    tensors = PREFILL.make_dtensors()
    remote_keys, max_remote_keys, pending, kernel_counts = [], [0], set(), []
    start_batch, compute_block = dist.batch_isend_irecv, BlockForward.compute_block

    def traced_start_batch(operations):
        received = [op.tensor for op in operations if op.op is dist.irecv and op.tensor.shape[2:] == (2, 16)]
        remote_keys.extend((weakref.ref(keys.untyped_storage()), keys.shape[1]) for keys in received)
        max_remote_keys[0] = max(
            max_remote_keys[0], sum(length for storage, length in remote_keys if storage() is not None)
        )
        kernel_counts.append(0)
        return [_TrackedRequest(request, pending) for request in start_batch(operations)]

    def traced_compute_block(*arguments):
        if pending:
            kernel_counts[-1] += 1
        return compute_block(*arguments)

    with (
        mock.patch.object(dist, "batch_isend_irecv", traced_start_batch),
        mock.patch.object(BlockForward, "compute_block", traced_compute_block),
    ):
        PREFILL.run_attention(tensors)
    return max_remote_keys[0], kernel_counts


def decode_from_sharded_pages(is_varlen, first_sink):
    """Run the paged example of docs/distributed.md, check it against the reference, and return its output."""
    torch.manual_seed(0)
    rank, capacity, page_size = dist.get_rank(), 16, 4
    lengths = torch.tensor([capacity * dist.get_world_size(), capacity + 1, 3])
    q, sinks, slopes = torch.randn(3, 2, 4, 16), torch.randn(4), torch.rand(4)
    sinks[0] = first_sink
    k, v = torch.randn(2, 3, int(lengths[0]), 2, 16)
    options = {"causal": True, "window_size": (20, 0), "alibi_slopes": slopes}
    if is_varlen:
        q, options["cu_seqlens_q"] = q.flatten(0, 1), torch.arange(0, 7, 2)
    expected, expected_lse = reference.paged_attention(q, k, v, lengths, sinks=sinks, **options)

    start = rank * capacity
    caches = [cache[:, start : start + capacity].reshape(-1, page_size, 2, 16) for cache in (k, v)]
    partial = cann_bench.paged_attention(
        q,
        *caches,
        (lengths - start).clamp(0, capacity),
        torch.arange(len(caches[0])).view(3, -1),
        q_offset=lengths - 2 - start,
        sinks=sinks if rank == 0 else None,
        out_dtype=torch.float32,
        return_lse=True,
        **options,
    )
    out, lse = merge_across_ranks(*partial)
    assert accuracy.measure_accuracy(out, expected).passed
    torch.testing.assert_close(lse, expected_lse.float())
    return out.tolist()


def find_nan_rows(q):
    """Return the `[query, head]` indices of the NaN output rows when key 50 of the first KV head is NaN."""
    case = replace(PREFILL, q=q)
    unsharded = case.make_inputs()
    unsharded["k"][:, 50, 0, 3] = torch.nan
    out, _ = case.run_attention({name: case.distribute_input(name, tensor) for name, tensor in unsharded.items()})
    return out.full_tensor()[0].isnan().any(-1).nonzero().tolist()


def matches_eager(mode):
    """Return whether a prefill's output and gradients under `mode` are bitwise equal to those of a plain call."""

    def run_eager(q, k, v):
        return cann_bench.attention(q * 2, k, v, causal=True)

    def compute_output_and_grads(function):
        tensors = [tensor.requires_grad_() for tensor in PREFILL.make_dtensors().values()]
        out = function(*tensors)
        out.to_local().square().sum().backward()
        return [tensor.to_local() for tensor in (out, *(tensor.grad for tensor in tensors))]

    functions = {
        "checkpointed": lambda *tensors: checkpoint(run_eager, *tensors, use_reentrant=False),
        "compiled": lambda *tensors: torch.compile(run_eager, backend="aot_eager")(*tensors),
    }
    return all(map(torch.equal, compute_output_and_grads(run_eager), compute_output_and_grads(functions[mode])))


def matches_with_async_keys():
    """After an asynchronous redistribution, a DTensor's shard is an `AsyncCollectiveTensor`, which has no storage."""
    tensors = PREFILL.make_dtensors()
    partial_keys = DTensor.from_local(PREFILL.make_inputs()["k"] * (dist.get_rank() == 0), get_mesh(), [Partial()])
    async_keys = partial_keys.redistribute(placements=[Shard(1)], async_op=True)
    return torch.equal(
        PREFILL.run_attention(tensors | {"k": async_keys})[0].to_local(), PREFILL.run_attention(tensors)[0].to_local()
    )


def matches_on_reversed_mesh():
    world_size = dist.get_world_size()
    mesh, unsharded = DeviceMesh("cpu", list(range(world_size))[::-1]), PREFILL.make_inputs()
    index = world_size - 1 - dist.get_rank()
    tensors = {
        name: DTensor.from_local(t.chunk(world_size, 1)[index], mesh, [Shard(1)]) for name, t in unsharded.items()
    }
    expected, _ = reference.attention(**unsharded, causal=True)
    return accuracy.measure_accuracy(
        PREFILL.run_attention(tensors)[0].to_local(), expected.chunk(world_size, 1)[index]
    ).passed


def _make_call_with_input(name, transform):
    tensors = PREFILL.make_dtensors()
    tensors[name] = transform(PREFILL.make_inputs()[name])
    return lambda: PREFILL.run_attention(tensors)


def _make_distributor(placement):
    return lambda unsharded: distribute_tensor(unsharded, get_mesh(), [placement], src_data_rank=None)


def _make_call(function):
    tensors = ShardedCase("n", "n", (1, 6, 6, 6, 6)).make_dtensors()
    return lambda: function(*tensors.values())


INVALID_CALLS = {
    "partial": lambda: _make_call_with_input("k", lambda k: DTensor.from_local(k, get_mesh(), [Partial()])),
    "plain keys": lambda: _make_call_with_input("k", lambda k: k),
    "head_dim": lambda: _make_call_with_input("v", _make_distributor(Shard(3))),
    "values by heads": lambda: _make_call_with_input("v", _make_distributor(Shard(2))),
    "another mesh": lambda: _make_call_with_input(
        "k", lambda k: DTensor.from_local(k, get_mesh(1, dist.get_world_size()))
    ),
    "out": lambda: _make_call(lambda q, k, v: cann_bench.attention(q, k, v, out=torch.empty_like(v))),
    "paged": lambda: _make_call(lambda q, k, v: cann_bench.paged_attention(q, k, v, torch.tensor([6]))),
    "varlen": lambda: _make_call(
        lambda q, k, v: cann_bench.varlen_attention(q[0], k[0], v[0], torch.tensor([0, 6]), torch.tensor([0, 6]))
    ),
}


def get_error_message(case):
    """Return the error of a `ShardedCase` or of a key of `INVALID_CALLS`, and assert that nothing was sent."""
    if isinstance(case, ShardedCase):
        tensors = case.make_dtensors()
    invalid_call = (lambda: case.run_attention(tensors)) if isinstance(case, ShardedCase) else INVALID_CALLS[case]()
    with CommRecorder() as recorder:
        try:
            invalid_call()
        except (TypeError, ValueError) as error:
            assert recorder.transfers == []
            return str(error)
    return None


def fail_last_rank(failure_mode, timeout):
    """Make the last rank exit or stall in a prefill. The others return the seconds until it and a decode raise."""
    count_bytes_sent(PREFILL)  # so that no rank is still compiling when the clock starts
    groups = [dist.new_group(timeout=timedelta(seconds=timeout)) for _ in range(2)]
    inputs_per_call = [
        {
            name: distribute_tensor(tensor, DeviceMesh.from_group(group, "cpu"), [q if name == "q" else Shard(1)])
            for name, tensor in PREFILL.make_inputs().items()
        }
        for group, q in zip(groups, (Shard(1), Replicate()), strict=True)
    ]
    if dist.get_rank() == dist.get_world_size() - 1:
        inject_failure = (lambda *_: os._exit(1)) if failure_mode == "exits" else _StallError
        with mock.patch.object(BlockForward, "compute_block", side_effect=inject_failure), suppress(_StallError):
            PREFILL.run_attention(inputs_per_call[0])
        return None

    seconds = []
    for tensors in inputs_per_call:
        start_time = time.monotonic()
        try:
            PREFILL.run_attention(tensors)
        except RuntimeError:
            seconds.append(time.monotonic() - start_time)
    return seconds


class _StallError(Exception):
    """Aborts a rank's call but leaves its connections open."""
