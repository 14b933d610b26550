"""Tests `varlen_attention`."""

import pytest
import torch
from conformance.cases import OPTIONS, Case, add_required_options, parametrize_by_id, parametrize_dtype

UNEVEN = Case((1, 0, 37, 5, 3, 0), (130, 9, 37, 0, 2, 0))
TENSOR_MAX_SEQLENS = {"tensors": (torch.tensor(150), torch.tensor([130]))}


@parametrize_dtype
def test_uneven_lengths(backend, dtype):
    case = backend.select_value(Case((1, 150, 16, 0, 65), (900, 150, 257, 4, 64)), UNEVEN)
    case._replace(options=["causal"], dtype=dtype, num_heads=4, num_kv_heads=2, rope_dim=8, head_dim_v=24).make_call(
        backend
    ).check_outputs()


@pytest.mark.parametrize("option", [name for name in OPTIONS if name.startswith(("offset", "alibi", "window", "drop"))])
def test_positions_count_from_each_sequences_start(backend, option):
    UNEVEN._replace(options=add_required_options(option), index_dtype=torch.int64).make_call(backend).check_outputs()


@parametrize_by_id(
    "max_seqlens",
    {"exact": (37, 130), "too_large": (10**6, 2**40), "too_small": (1, 1), "zero": (0, 0)} | TENSOR_MAX_SEQLENS,
)
def test_result_does_not_depend_on_max_seqlen(backend, max_seqlens):
    case = Case((1, 0, 150), (130, 9, 37), head_dim=16)
    case.make_call(backend, max_seqlen_q=max_seqlens[0], max_seqlen_k=max_seqlens[1]).check_outputs()


@parametrize_by_id(
    "case", {"no_queries": Case((0, 0), (3, 4)), "no_keys": Case((3, 4), (0, 0)), "no_tokens": Case((0,), (0,))}
)
def test_empty_sequences(backend, case):
    case.make_call(backend).check_outputs()


def test_no_sequences(backend):
    zero = torch.zeros(1, dtype=torch.int32)
    Case((0,), (0,)).make_call(backend, cu_seqlens_q=zero, cu_seqlens_k=zero).check_outputs()


def test_many_short_sequences(backend):
    q_lens, kv_lens = (tuple(torch.randint(4, (backend.select_value(300, 20),)).tolist()) for _ in range(2))
    Case(q_lens, kv_lens, ["causal", "sinks"]).make_call(backend).check_outputs()


def test_new_lengths_in_tensors_of_the_same_shapes(backend):
    """The plan cache is keyed by shape, so a plan must not depend on the values of `cu_seqlens`."""
    for q_lens, kv_lens in ((1, 70), (299, 1)), ((70, 1), (2, 298)):
        Case(q_lens, kv_lens).make_call(backend).check_outputs()
