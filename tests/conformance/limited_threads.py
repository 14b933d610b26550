"""Checks that split-KV decode finishes when OpenMP supplies fewer threads than requested.

test_repeatability.py runs this script with OMP_THREAD_LIMIT set.
"""

import ctypes

import torch

import cann_bench

q, k, v = (torch.randn(1, length, 1, 64) for length in (1, 20_000, 20_000))
torch.set_num_threads(1)
expected = cann_bench.mha(q, k, v)
results = []


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def run_attention(_):
    torch.set_num_threads(7)
    results.append(cann_bench.mha(q, k, v))


run_attention(None)
ctypes.CDLL(torch._C.__file__).GOMP_parallel(run_attention, None, 2, 0)  # a nested region gets one thread
assert len(results) == 3 and all(torch.equal(result, expected) for result in results)
