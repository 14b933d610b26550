"""Shard one long sequence over several processes, for prefill, its gradients, and dense or paged decoding.

    torchrun --standalone --nproc-per-node=2 examples/context_parallel.py [--device cuda] [--tokens 4096]

Every rank creates the full inputs here, only so that each result can be compared with that of one process.
"""

import argparse
import math
import os

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import cann_bench
from cann_bench.integrations.distributed import merge_across_ranks

Q_HEADS, KV_HEADS, HEAD_DIM, PAGE_SIZE = 8, 2, 64, 16


def check_result(name: str, actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    if dist.get_rank() == 0:
        print(f"{name} on {dist.get_world_size()} ranks matches one process")


def decode_from_pages(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Return the attention output for `q`, with a contiguous range of `k` and `v` in each rank's paged cache."""
    lengths = torch.tensor([k.shape[1]])
    num_pages = math.ceil(k.shape[1] / (dist.get_world_size() * PAGE_SIZE))
    capacity = num_pages * PAGE_SIZE
    start = dist.get_rank() * capacity
    k_cache, v_cache = torch.empty(2, num_pages, PAGE_SIZE, KV_HEADS, HEAD_DIM).unbind()
    block_table, local_range = torch.arange(num_pages)[None], slice(start, start + capacity)
    cann_bench.append_kv(k_cache, v_cache, k[:, local_range], v[:, local_range], torch.tensor([0]), block_table)

    partial_out, lse = cann_bench.paged_attention(
        q,
        k_cache,
        v_cache,
        (lengths - start).clamp(0, capacity),
        block_table,
        q_offset=lengths - q.shape[1] - start,
        causal=True,
        out_dtype=torch.float32,
        return_lse=True,
    )
    return merge_across_ranks(partial_out, lse)[0].to(q.dtype)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda", "npu"])
    parser.add_argument("--tokens", type=int, default=4096)
    arguments = parser.parse_args()

    device = None if arguments.device == "cpu" else torch.device(arguments.device, int(os.environ["LOCAL_RANK"]))
    if device is not None:
        torch.accelerator.set_device_index(device)
        torch.set_default_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(arguments.device), device_id=device)
    mesh = init_device_mesh(arguments.device, (dist.get_world_size(),))

    torch.manual_seed(0)
    q, k, v = (torch.randn(1, arguments.tokens, n, HEAD_DIM, requires_grad=True) for n in (Q_HEADS, KV_HEADS, KV_HEADS))
    expected = cann_bench.attention(q, k, v, causal=True)
    expected.square().sum().backward()

    sharded_q, sharded_k, sharded_v = (distribute_tensor(x, mesh, [Shard(1)]) for x in (q, k, v))
    out = cann_bench.attention(sharded_q, sharded_k, sharded_v, causal=True)
    check_result("Prefill", out.full_tensor(), expected)
    out.to_local().square().sum().backward()
    check_result("The keys' gradient", sharded_k.grad.full_tensor(), k.grad)

    with torch.no_grad():
        last_q = distribute_tensor(q[:, -1:], mesh, [Replicate()])
        out = cann_bench.attention(last_q, sharded_k, sharded_v, causal=True)
        check_result("Decoding", out.to_local(), expected[:, -1:])
        check_result("Paged decoding", decode_from_pages(q[:, -1:], k, v), expected[:, -1:])
    dist.barrier()  # gloo aborts a process that exits while its threads are still releasing a collective's tensors
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
