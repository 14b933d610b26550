"""Tests that need a GPU. Run them with `--device cuda`."""

import pytest
import torch

import cann_bench
from cann_bench import accuracy, reference
from cann_bench.bench.workloads import load_cases


@pytest.fixture(autouse=True)
def require_gpu(request):
    if request.config.getoption("device") != "cuda":
        pytest.skip("needs a GPU and --device cuda")
    torch.manual_seed(0)


def randn(*shape, dtype=torch.bfloat16, device="cuda"):
    return torch.randn(shape, dtype=dtype, device=device)


class Decoder:
    """A decode step with few enough rows that it uses split-KV."""

    def __init__(self, device="cuda"):
        self.q, self.new_kv = randn(2, 1, 32, 128, device=device), randn(2, 1, 2, 128, device=device)
        self.caches = [randn(512, 16, 2, 128, device=device) for _ in range(2)]
        self.block_table = torch.randperm(512, dtype=torch.int32, device=device).view(2, 256)
        self.lengths = torch.tensor([4000, 77], dtype=torch.int32, device=device)

    def run_step(self):
        cann_bench.append_kv(*self.caches, self.new_kv, self.new_kv, self.lengths - 1, self.block_table)
        return cann_bench.paged_attention(self.q, *self.caches, self.lengths, self.block_table)

    def check_output(self, out):
        expected, _ = reference.paged_attention(self.q, *self.caches, self.lengths, self.block_table)
        assert accuracy.measure_accuracy(out, expected, is_p_rounded=True).passed


def test_cuda_graph_replays_with_new_data_and_lengths():
    decoder, graph = Decoder(), torch.cuda.CUDAGraph()
    decoder.run_step()
    with torch.cuda.graph(graph):
        out = decoder.run_step()
    for lengths in [5, 4096], [1000, 1]:
        decoder.q.normal_()
        decoder.lengths.copy_(torch.tensor(lengths))
        graph.replay()
        decoder.check_output(out)


def test_cuda_graph_captures_function_that_reads_0d_cpu_tensors():
    q, graph = randn(2, 100, 4, 64), torch.cuda.CUDAGraph()
    factor, window = torch.tensor(0.5, requires_grad=True), torch.tensor(40, dtype=torch.int16)
    functions = {
        "score_mod": lambda score, b, h, q_idx, kv_idx: score * factor,
        "mask_mod": lambda b, h, q_idx, kv_idx: (q_idx - kv_idx).abs() < window,
    }
    with torch.no_grad():
        cann_bench.attention(q, q, q, **functions)
        with torch.cuda.graph(graph):
            out = cann_bench.attention(q, q, q, **functions)
    q.normal_()
    graph.replay()
    expected = reference.attention(*[q.cpu()] * 3, **functions)[0]
    assert accuracy.measure_accuracy(out, expected, is_p_rounded=True).passed
    (grad,) = torch.autograd.grad(cann_bench.attention(q, q, q, **functions).float().square().sum(), factor)
    torch.testing.assert_close(grad, torch.autograd.grad(expected.square().sum(), factor)[0], rtol=2e-2, atol=0)


def test_calls_follow_the_current_stream():
    decoder, stream = Decoder(), torch.cuda.Stream()
    decoder.run_step()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # a launch on any other stream would overtake this, and see the old query
        decoder.q.normal_()
        out = decoder.run_step()
    stream.synchronize()
    decoder.check_output(out)


def test_calls_follow_their_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for decoder in Decoder("cuda:0"), Decoder("cuda:1"):
        decoder.check_output(decoder.run_step())
    assert torch.cuda.current_device() == 0


def test_calls_do_not_synchronize():
    decoder, q = Decoder(), randn(2, 300, 4, 64).requires_grad_()
    decoder.run_step()  # a first call may run the self-check
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = decoder.run_step()
        cann_bench.attention(q, q, q, dropout_p=0.1).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    decoder.check_output(out)


@pytest.mark.parametrize("v_is_k", [False, True], ids=["v", "v-is-k"])
@pytest.mark.parametrize("case", load_cases("cann"), ids=lambda case: case.name)
def test_workloads_at_full_size_are_deterministic_and_accurate(case, v_is_k):
    """The interpreter runs one program at a time, so only this can show a race in a pipelined loop."""
    queries, keys = (case.batch, case.q_len, case.q_heads), (case.batch, case.kv_len, case.kv_heads)
    q, k, v = (randn(*rows, case.head_dim, dtype=case.dtype) for rows in (queries, keys, keys))
    v = k if v_is_k else v
    ropes = {"q_rope": queries, "k_rope": keys} if case.rope_dim else {}
    ropes = {name: randn(*rows, case.rope_dim, dtype=case.dtype) for name, rows in ropes.items()}
    out, *repeats = (cann_bench.attention(q, k, v, causal=case.causal, precise=True, **ropes) for _ in range(5))
    assert all(torch.equal(out, repeat) for repeat in repeats)
    assert accuracy.measure_accuracy(out, reference.attention(q, k, v, causal=case.causal, **ropes)[0]).passed
