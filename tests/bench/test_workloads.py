from collections import Counter
from itertools import islice

import pytest
import torch

from cann_bench.bench import workloads
from cann_bench.bench.inputs import make_inputs
from cann_bench.bench.workloads import Case

CPU = torch.device("cpu")


def sample_cases(seed, count=200):
    return list(islice(workloads.iter_random_cases(seed), count))


def test_cann_suite_has_twenty_cases_per_operator():
    cases = workloads.load_cases("cann")
    assert Counter(case.op for case in cases) == {"mha": 20, "mla": 20}
    assert cases[32] == Case("mla-13", "mla", torch.float16, 2, 128, 128, 128, 1, 512, 64, True, "BNSD")
    assert (cases[4].causal, cases[18].scale, cases[19].amplitude) == (False, 0.08838, 0)


@pytest.mark.parametrize("cases", [workloads.load_cases("models"), workloads.load_cases("gpu"), sample_cases(0)])
def test_cases_are_valid_and_uniquely_named(cases):
    assert len({case.name for case in cases}) == len(cases)
    for case in cases:
        assert case.q_heads % case.kv_heads == 0
        assert case.q_len <= case.kv_len or not case.causal
        assert (case.rope_dim > 0) == (case.op == "mla")


def test_random_cases_are_determined_by_seed():
    assert sample_cases(1) == sample_cases(1)
    assert not {case[1:] for case in sample_cases(1)} & {case[1:] for case in sample_cases(2)}


def test_flop_count_excludes_masked_pairs():
    case = Case("", "mla", torch.float16, 2, 3, 7, 4, 1, 16, 8, causal=True)
    inputs = make_inputs(case, CPU)
    flop_count = 2 * 2 * 4 * int(inputs.make_mask().sum()) * (24 + 16)
    byte_count = sum(tensor.nbytes for tensor in inputs.tensors.values()) + inputs.tensors["q"].nbytes
    assert (case.count_flops(), case.count_bytes()) == (flop_count, byte_count)


def test_inputs_have_requested_layout_and_amplitude_and_unique_rows():
    tensors = make_inputs(Case("", "mla", torch.float32, 2, 3, 9000, 4, 2, 64, 8, False, "BNSD", -1, 3), CPU).tensors
    assert all(tensor.transpose(1, 2).is_contiguous() for tensor in tensors.values())
    k, v = tensors["k"], tensors["v"]
    assert -3 <= k.min() < -2.99 and 2.99 < k.max() <= 3
    assert len(k[..., :4].flatten(0, 2).unique(dim=0)) == 2 * 9000 * 2
    assert torch.equal(k, v) and k.data_ptr() != v.data_ptr()
