"""Tests that results are bitwise reproducible across runs, thread counts, batches and global modes."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from conformance.cases import (
    F32,
    PATH_CASES,
    Case,
    assert_same_bits,
    compute_gradients,
    make_cu_seqlens,
    parametrize_by_id,
)
from torch.utils.data import DataLoader

import cann_bench

# float32 throughout, because rounding to 16 bits would conceal a change in summation order.
LARGE_CASES = {
    "long_decode": Case(1, 5000, dtype=F32, batch_size=1, num_heads=4),
    "latent_decode": Case(1, 1500, dtype=F32, batch_size=1, num_heads=40, rope_dim=16, is_latent=True),
    "prefill": Case(300, 700, ["causal", "sinks", "dropout"], F32, num_kv_heads=2),
    "varlen": Case((1, 200, 9, 0), (2000, 300, 600, 4), ["window_left"], F32),
    "paged": Case((1, 200, 9, 0), (2000, 300, 600, 4), ["causal"], F32, page_size=16),
    "top_k": Case(2, (2000, 50), dtype=F32, page_size=16, top_k=700),
}
# These heads accumulate dK and dV in a ring buffer that all threads share.
LONG_KV_CASES = {
    "long_kv": Case((600, 30, 530), (40_000, 50, 9000), ["window_left"], F32, num_heads=3, num_kv_heads=3, head_dim=8)
}


def assert_gradients_thread_invariant(call, set_threads, thread_counts=(1, 3, 64)):
    call, leaves = call.make_leaves()
    grad_outputs = [torch.randn_like(result) for result in call.run()]
    expected = compute_gradients(call.run(), grad_outputs, leaves)
    for thread_count in thread_counts:
        set_threads(thread_count)
        assert_same_bits(compute_gradients(call.run(), grad_outputs, leaves), expected)


@parametrize_by_id("case", PATH_CASES)
def test_results_are_deterministic_and_inputs_are_unmodified(backend, case):
    call = case._replace(dtype=F32).make_call(backend)
    inputs, expected = call.map_tensors(torch.clone), call.run()
    Case(40, 300).make_call(backend, softmax_scale=1e38).run()  # writes NaN to the scratch buffers
    assert_same_bits(call.run(), expected)
    assert_same_bits(dict(call), dict(inputs))


def test_global_modes_do_not_affect_results(backend):
    call = PATH_CASES["decode"]._replace(dtype=F32).make_call(backend)
    expected = call.run()
    with torch.inference_mode():
        assert_same_bits(call.map_tensors(torch.clone).run(), expected)
    with torch.device("meta"):
        assert_same_bits(call.replace(q_offset=1).run(), expected)  # a different q_offset forces a new plan
    torch.set_default_dtype(torch.float16)
    try:
        assert_same_bits(call.replace(q_offset=2).run(), expected)
    finally:
        torch.set_default_dtype(F32)


@pytest.mark.backend("cpu")
@parametrize_by_id("case", LARGE_CASES)
def test_results_are_independent_of_thread_count(backend, case, set_threads):
    call = case.make_call(backend)
    expected = call.check_outputs()
    for thread_count in 1, 2, 3, 7, 64:
        set_threads(thread_count)
        assert_same_bits(call.run(), expected)


@pytest.mark.backend("cpu")
@parametrize_by_id("case", {name: case for name, case in LARGE_CASES.items() if case.page_size is None} | LONG_KV_CASES)
def test_gradients_are_independent_of_thread_count(backend, case, set_threads):
    assert_gradients_thread_invariant(case.make_call(backend), set_threads)


@pytest.mark.backend("cpu")
@pytest.mark.parametrize("shape", [(), (300,), (200, 300), (6, 200, 300), (3, 1, 200, 300)], ids=str)
def test_broadcast_bias_gradient_is_independent_of_thread_count(backend, shape, set_threads):
    """There are three query heads for each KV head, so the rows of some tokens span two tasks."""
    call = Case(200, 300, ["causal"], F32, batch_size=3, num_heads=6, num_kv_heads=2).make_call(
        backend, mask=torch.randn(shape)
    )
    call.check_gradients(through_lse=True)
    assert_gradients_thread_invariant(call, set_threads)


@pytest.mark.backend("cpu")
def test_broadcast_bias_gradient_is_deterministic_under_load_imbalance(backend, set_threads):
    case = Case(512, 512, ["causal"], F32, batch_size=4, num_heads=1, head_dim=64)
    call = case.make_call(backend, mask=torch.zeros(512, 512), q_offset=torch.tensor([512, 0, 512, 0]))
    assert_gradients_thread_invariant(call, set_threads, [4, 16] * 5)


@pytest.mark.backend("cpu")
def test_gradients_reduced_over_all_rows_are_independent_of_thread_count(backend, set_threads):
    call = Case(50_000, 3, ["sinks"], F32, num_heads=1, head_dim=4).make_call(backend, mask=torch.randn(1))
    assert_gradients_thread_invariant(call, set_threads)


@pytest.mark.backend("cpu")
@pytest.mark.parametrize("lengths", [(1, 200), (1, 3000), (7, 600), (9, 600), (150, 400)], ids=str)
def test_dense_results_are_batch_invariant(backend, lengths):
    call = Case(*lengths, ["causal"], F32, batch_size=9).make_call(backend)
    out, lse = call.run()
    for batch_slice in slice(4, 5), slice(7, 9):
        assert_same_bits(
            call.map_tensors(lambda x, batch_slice=batch_slice: x[batch_slice]).run(),
            (out[batch_slice], lse[batch_slice]),
        )


@pytest.mark.backend("cpu")
@parametrize_by_id("page_size", {"varlen": None, "paged": 16})
def test_varlen_results_are_batch_invariant(backend, page_size):
    case = Case((1, 200, 7, 1, 9, 40), (3000, 300, 600, 20, 900, 40), ["causal"], F32, page_size=page_size)
    call = case.make_call(backend)
    out, lse = call.run()
    for b, (q_len, kv_len) in enumerate(zip(*case.get_lengths(), strict=True)):
        rows = slice(*call["cu_seqlens_q"][b : b + 2])
        single_call = call.replace(q=call["q"][rows], cu_seqlens_q=make_cu_seqlens([q_len]))
        if page_size:
            pages = call["block_table"][b : b + 1, : -(-kv_len // page_size)]
            single_call = single_call.replace(block_table=pages, cache_seqlens=call["cache_seqlens"][b : b + 1])
        else:
            keys = slice(*call["cu_seqlens_k"][b : b + 2])
            single_call = single_call.replace(
                k=call["k"][keys], v=call["v"][keys], cu_seqlens_k=make_cu_seqlens([kv_len])
            )
        assert_same_bits(single_call.run(), (out[rows], lse[:, rows]))


@pytest.mark.backend("cpu")
def test_python_threads(backend):
    """Calls of one shape share a plan, but must not share scratch space."""
    calls = [
        case.make_call(backend) for case in (LARGE_CASES["long_decode"], Case(100, 300, dtype=F32)) for _ in range(3)
    ]
    expected = [cann_bench.attention(**call) for call in calls]
    with ThreadPoolExecutor(6) as pool:
        assert_same_bits(list(pool.map(lambda call: cann_bench.attention(**call), calls * 10)), expected * 10)


@pytest.mark.backend("cpu")
@pytest.mark.forks
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_data_loader_workers(backend):
    calls = [LARGE_CASES[name].make_call(backend) for name in ("long_decode", "varlen")]
    expected = [call.run() for call in calls]  # the parent's thread pool now exists, and does not survive a fork
    loader = DataLoader(
        calls, None, collate_fn=lambda call: call.run(), num_workers=1, timeout=120, multiprocessing_context="fork"
    )
    assert_same_bits(list(loader), expected)


@pytest.mark.backend("cpu")
@pytest.mark.skipif(sys.platform != "linux", reason="calls GNU OpenMP directly")
def test_fewer_openmp_threads_than_requested(backend):
    script = Path(__file__).with_name("limited_threads.py")
    subprocess.run([sys.executable, script], env=os.environ | {"OMP_THREAD_LIMIT": "3"}, check=True, timeout=300)
