"""Runs one process per rank, in a gloo group on the loopback interface, and reuses the processes between tests."""

import functools
import multiprocessing
import os
import socket
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

LOOPBACK_INTERFACE = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))

# Imports take far longer than a rank's tests, so all ranks are forked from a server that preloads them.
FORKSERVER = multiprocessing.get_context("forkserver")
FORKSERVER.set_forkserver_preload(
    ["cann_bench.runtime.sharded", "cann_bench.backends.cpu.backend", "cann_bench.reference"]
)


class RankPool:
    def __init__(self, world_size, directory, timeout=300):
        """The default timeout allows for a rank that is compiling kernels."""
        self.world_size = world_size
        self._processes = [ProcessPoolExecutor(1, FORKSERVER) for _ in range(world_size)]
        self.is_broken = False
        arguments = world_size, directory / "store", timeout
        for future in [process.submit(_init_rank, rank, *arguments) for rank, process in enumerate(self._processes)]:
            future.result()

    def submit(self, function, *arguments):
        return [process.submit(function, *arguments) for process in self._processes]

    def run_on_ranks(self, function, *arguments):
        """Return each rank's result. After an error the ranks may be out of sync, so the pool is marked as broken."""
        self.is_broken = True
        results = [future.result() for future in self.submit(_call_or_destroy_group, function, *arguments)]
        self.is_broken = False
        return results

    def close(self):
        with ThreadPoolExecutor(self.world_size) as threads:
            threads.map(ProcessPoolExecutor.shutdown, self._processes)


def _init_rank(rank, world_size, store, timeout):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=timeout), world_size, rank)


def _call_or_destroy_group(function, *arguments):
    """Call `function`. If it raises, destroy the process group, which unblocks the ranks that wait for this one."""
    try:
        return function(*arguments)
    except BaseException:
        get_mesh.cache_clear()
        dist.destroy_process_group()
        raise


@functools.cache
def get_mesh(*shape):
    return init_device_mesh("cpu", shape or (dist.get_world_size(),))
