"""Time a causal prefill on two one-thread processes against one, and count the bytes that a decode step sends.

    python benchmarks/context_parallel.py

It starts both processes itself, over gloo on loopback, and needs Linux and two idle cores.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import cann_bench
from cann_bench.bench.machine import get_processor_name

WORLD_SIZE = 2


def time_collective(call: Callable[[], object]) -> float:
    """Return the seconds from when all ranks start `call` until the last rank finishes."""
    dist.barrier()
    start = time.perf_counter()
    call()
    dist.barrier()
    return time.perf_counter() - start


def time_prefill(mesh: DeviceMesh, arguments: argparse.Namespace) -> list[float]:
    """Return the median seconds of one process, of sharding by sequence, and of sharding by head."""
    heads = (arguments.heads, *[arguments.kv_heads or arguments.heads] * 2)
    full_inputs = [
        torch.randn(1, arguments.tokens, n, arguments.head_size).to(getattr(torch, arguments.dtype)) for n in heads
    ]
    attend = partial(cann_bench.attention, causal=True)
    single_process = partial(attend, *full_inputs) if dist.get_rank() == 0 else lambda: None
    sequence_sharded = partial(attend, *(distribute_tensor(x, mesh, [Shard(1)]) for x in full_inputs))
    head_sharded = partial(attend, *(x.chunk(WORLD_SIZE, 2)[-dist.get_rank()].contiguous() for x in full_inputs))

    out = sequence_sharded().full_tensor()
    if dist.get_rank() == 0:
        torch.testing.assert_close(out, single_process(), rtol=2e-2, atol=1e-3)
    head_sharded()
    calls = single_process, sequence_sharded, head_sharded
    rounds = [[time_collective(call) for call in calls] for _ in range(arguments.rounds)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def get_bytes_written() -> int:
    """Return the bytes that this process has written, as Linux counts them, which includes gloo's headers."""
    return int(dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())["wchar"])


def measure_decode_bytes(mesh: DeviceMesh, context: int, num_steps: int = 20) -> int:
    """Return the bytes that a rank sends per decode step, with DeepSeek's 128 heads over a latent cache."""
    q = DTensor.from_local(torch.randn(1, 1, 128, 576, dtype=torch.bfloat16), mesh)
    cache = DTensor.from_local(torch.randn(1, context // WORLD_SIZE, 1, 576, dtype=torch.bfloat16), mesh, [Shard(1)])
    decode_step = partial(cann_bench.attention, q, cache, cache[..., :512])
    decode_step()
    byte_counts = []
    for _ in range(num_steps):
        before = get_bytes_written()
        decode_step()
        byte_counts.append(get_bytes_written() - before)
    return statistics.median_low(byte_counts)


def run_rank(rank: int, store_path: Path, arguments: argparse.Namespace) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{store_path}", world_size=WORLD_SIZE, rank=rank)
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))
    single_process, sequence_sharded, head_sharded = time_prefill(mesh, arguments)
    bytes_sent = [measure_decode_bytes(mesh, context) for context in arguments.contexts]
    dist.destroy_process_group()
    if rank != 0:
        return

    processor = get_processor_name(torch.device("cpu"))
    print(f"{processor}; torch {torch.__version__}; gloo on loopback; one thread per process")
    print(
        f"Causal prefill: {arguments.tokens:,} tokens, {arguments.heads} heads of {arguments.head_size} over "
        f"{arguments.kv_heads or arguments.heads} KV heads, {arguments.dtype}; median of {arguments.rounds}"
    )
    for name, seconds, note in (
        ("one process", single_process, ""),
        ("two, by position", sequence_sharded, ""),
        ("two, by heads", head_sharded, "no communication: the upper bound on these cores"),
    ):
        print(f"  {name:17}{seconds * 1e3:9.1f} ms  {single_process / seconds:.2f}x  {note}")
    print("Bytes that a rank sends in an MLA decode step")
    for context, byte_count in zip(arguments.contexts, bytes_sent, strict=True):
        print(f"  {context:7,} tokens  {byte_count:9,}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--kv-heads", type=int, help="default: --heads, which maximizes communication")
    parser.add_argument("--head-size", type=int, default=128)
    parser.add_argument("--dtype", default="bfloat16", choices=["float16", "bfloat16", "float32"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--contexts", type=int, nargs="+", default=[1024, 8192, 65536], help="decode KV lengths")
    arguments = parser.parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.start_processes(
            run_rank, (Path(directory) / "store", arguments), WORLD_SIZE, start_method="fork"
        )


if __name__ == "__main__":
    main()
