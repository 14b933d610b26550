"""Every supported placement gives the single-process result, LSE and gradients."""

import pytest
import torch
from runtime.sharded import workers
from runtime.sharded.cases import ShardedCase, assert_matches_reference

CAUSAL = {"causal": True}
ALIBI_AND_SINKS = {"alibi_slopes": None, "sinks": None}
BF16 = torch.bfloat16

LOCAL = {
    "replicated": ShardedCase("-", "-", options=CAUSAL, tensors=ALIBI_AND_SINKS),
    "batch": ShardedCase("b", "b", (5, 9, 20, 4, 2), CAUSAL, ALIBI_AND_SINKS | {"mask": None, "q_offset": None}),
    "batch, sharded options": ShardedCase(
        "b", "b", (5, 9, 20, 4, 2), CAUSAL, dict.fromkeys(("mask", "alibi_slopes"), "b")
    ),
    "batch, empty shards": ShardedCase("b", "b", (1, 9, 20, 4, 2), CAUSAL, ALIBI_AND_SINKS | {"q_offset": "b"}),
    "batch, replicated keys": ShardedCase("b", "-", (5, 9, 20, 4, 2)),
    "heads": ShardedCase("n", "n", (2, 9, 20, 12, 6), CAUSAL, ALIBI_AND_SINKS | {"mask": None}, mask_shape="b1st"),
    "heads, sharded options": ShardedCase(
        "n", "n", (2, 9, 20, 7, 7), tensors=dict.fromkeys(("mask", *ALIBI_AND_SINKS), "n")
    ),
    "heads, empty shards": ShardedCase("n", "n", (2, 9, 20, 1, 1), tensors={"sinks": "-"}),
    "heads, one replicated KV head": ShardedCase("n", "-", (2, 9, 20, 7, 1), CAUSAL, ALIBI_AND_SINKS),
    "heads straddling groups": ShardedCase("n", "-", (2, 9, 20, 35, 7), CAUSAL, ALIBI_AND_SINKS | {"mask": None}),
    "queries, replicated keys": ShardedCase("s", "-", options=CAUSAL, tensors=ALIBI_AND_SINKS | {"mask": "s"}),
    "mha": ShardedCase("n", "n", (2, 9, 20, 6, 6), CAUSAL, function="mha"),
    "mla": ShardedCase("n", "-", (2, 3, 20, 8, 1), CAUSAL, function="mla BSND"),
    "mla BNSD": ShardedCase("n", "-", (2, 3, 20, 15, 5), CAUSAL, function="mla BNSD"),
}
DECODE = {
    "one token": ShardedCase("-", "s", (2, 1, 50, 4, 2), CAUSAL, ALIBI_AND_SINKS),
    "several tokens": ShardedCase("-", "s", (2, 5, 50, 4, 2), CAUSAL | {"softcap": 2.0}, {"sinks": "-"}),
    "window inside one shard": ShardedCase("-", "s", (2, 3, 50, 4, 2), {"window_size": (6, 0)}),
    "empty shards": ShardedCase("-", "s", (2, 3, 1, 4, 2), tensors=ALIBI_AND_SINKS),
    "fully masked rows": ShardedCase("-", "s", (2, 9, 4, 4, 2), CAUSAL),
    "tensor q_offset": ShardedCase("-", "s", (3, 4, 20, 4, 2), CAUSAL, ALIBI_AND_SINKS | {"q_offset": None}),
    "plain mask": ShardedCase("-", "s", (2, 3, 50, 4, 2), tensors={"mask": None}),
    "sharded mask": ShardedCase("-", "s", (2, 3, 50, 4, 2), tensors={"mask": "t"}, mask_shape="b11t", mask_kind="bool"),
    "bfloat16": ShardedCase("-", "s", (2, 16, 90, 4, 2), CAUSAL, dtype=BF16),
    "mla BNSD": ShardedCase("-", "s", (2, 2, 50, 8, 1), CAUSAL, function="mla BNSD"),
}
PREFILL = {
    "full": ShardedCase("s", "s"),
    "causal": ShardedCase("s", "s", options=CAUSAL),
    "causal, one sequence": ShardedCase("s", "s", (1, 96, 96, 4, 2), CAUSAL),
    "alibi, sinks and softcap": ShardedCase("s", "s", options=CAUSAL | {"softcap": 2.0}, tensors=ALIBI_AND_SINKS),
    "narrow window": ShardedCase("s", "s", options={"window_size": (3, 2)}, tensors=ALIBI_AND_SINKS),
    "wide window": ShardedCase("s", "s", options={"window_size": (25, 0)}),
    "anti-causal": ShardedCase("s", "s", options={"window_size": (0, -1)}),
    "after a prefix": ShardedCase("s", "s", (2, 20, 47, 4, 2), CAUSAL),
    "fully masked rows": ShardedCase("s", "s", (2, 47, 20, 4, 2), CAUSAL),
    "int q_offset": ShardedCase("s", "s", options=CAUSAL | {"q_offset": -7}, tensors=ALIBI_AND_SINKS),
    "tensor q_offset": ShardedCase("s", "s", (3, 37, 37, 4, 2), CAUSAL, ALIBI_AND_SINKS | {"q_offset": None}),
    "empty shards": ShardedCase("s", "s", (2, 4, 4, 4, 2), CAUSAL),
    "one query": ShardedCase("s", "s", (2, 1, 11, 4, 2), CAUSAL),
    "one key": ShardedCase("s", "s", (2, 11, 1, 4, 2), tensors={"sinks": None}),
    "no keys": ShardedCase("s", "s", (2, 5, 0, 4, 2)),
    "no queries": ShardedCase("s", "s", (2, 0, 5, 4, 2)),
    "plain mask": ShardedCase("s", "s", options=CAUSAL, tensors={"mask": None}, mask_shape="st"),
    "mask sharded by query": ShardedCase("s", "s", options=CAUSAL, tensors={"mask": "s"}),
    "bool mask": ShardedCase("s", "s", options=CAUSAL, tensors={"mask": "s"}, mask_shape="b1st", mask_kind="bool"),
    "mask sharded by key": ShardedCase("s", "s", options=CAUSAL, tensors={"mask": "t"}, mask_shape="b11t"),
    "mask broadcast along keys": ShardedCase("s", "s", options=CAUSAL, tensors={"mask": "-"}, mask_shape="bns1"),
    "mask per head": ShardedCase("s", "s", options=CAUSAL, tensors={"mask": None}, mask_shape="n11"),
    "bfloat16": ShardedCase("s", "s", options=CAUSAL, tensors={"sinks": None}, dtype=BF16),
    "float32 from bfloat16": ShardedCase("s", "s", options=CAUSAL | {"out_dtype": torch.float32}, dtype=BF16),
    "mha": ShardedCase("s", "s", (2, 37, 37, 3, 3), CAUSAL, dtype=BF16, function="mha"),
    "mla": ShardedCase("s", "s", (2, 37, 37, 8, 1), CAUSAL, function="mla BSND"),
    "mla BNSD": ShardedCase("s", "s", (2, 37, 37, 6, 2), CAUSAL, function="mla BNSD"),
}
OPTIONAL_INPUTS = ALIBI_AND_SINKS | {"mask": None}
MESH_2X2 = {"options": CAUSAL, "tensors": OPTIONAL_INPUTS, "mesh": (2, 2)}
FOUR_RANKS = {
    "prefill": ShardedCase("s", "s", options=CAUSAL, tensors=OPTIONAL_INPUTS),
    "prefill with a window": ShardedCase("s", "s", options={"window_size": (12, 0)}),
    "batch x heads": ShardedCase("bn", "bn", (3, 9, 20, 4, 2), **MESH_2X2),
    "batch x prefill": ShardedCase("bs", "bs", (3, 37, 37, 4, 2), **MESH_2X2),
    "prefill x straddling heads": ShardedCase("sn", "s-", (2, 37, 37, 9, 3), **MESH_2X2),
    "prefill x empty heads": ShardedCase("sn", "sn", (2, 37, 37, 1, 1), **MESH_2X2),
    "heads x decode": ShardedCase("n-", "-s", (2, 2, 37, 8, 1), **MESH_2X2),
    "heads x heads": ShardedCase("nn", "n-", (2, 9, 20, 8, 2), **MESH_2X2),
    "decode x decode": ShardedCase("--", "ss", (2, 2, 37, 4, 2), **MESH_2X2),
    "prefill x decode": ShardedCase("s-", "ss", **MESH_2X2),
    "decode x prefill": ShardedCase("-s", "ss", **MESH_2X2),
    "prefill x decode, mask broadcast along keys": ShardedCase("s-", "ss", **MESH_2X2, mask_shape="s1"),
    "prefill x queries": ShardedCase("ss", "s-", **MESH_2X2),
    "replicas x prefill": ShardedCase("-s", "-s", **MESH_2X2),
    "batch x prefill x heads": ShardedCase("bsn", "bsn", options=CAUSAL, tensors=OPTIONAL_INPUTS, mesh=(1, 2, 2)),
}


@pytest.mark.parametrize("name", LOCAL)
def test_local_work_sends_nothing(pool, name):
    assert pool.run_on_ranks(assert_matches_reference, LOCAL[name]) == [[]] * pool.world_size


@pytest.mark.parametrize("name", DECODE)
def test_decode(pool, name):
    for transfers in pool.run_on_ranks(assert_matches_reference, DECODE[name]):
        assert [transfer.operator for transfer in transfers] == ["allreduce_"] * 2


@pytest.mark.slow
@pytest.mark.parametrize("name", PREFILL)
def test_prefill(pool, name):
    for transfers in pool.run_on_ranks(assert_matches_reference, PREFILL[name]):
        assert {transfer.operator for transfer in transfers} <= {"send", "recv_"}


@pytest.mark.parametrize("q", ["s", "-"])
def test_rows_masked_with_the_lowest_float_average_over_all_keys(pool, q):
    pool.run_on_ranks(assert_matches_reference, ShardedCase(q, "s", tensors={"mask": None}, mask_kind="lowest"))


@pytest.mark.parametrize("q", ["s", "-"])
@pytest.mark.parametrize("biased_inputs", [("v",), ("k", "v")], ids="+".join)
def test_bfloat16_gradients_whose_terms_nearly_cancel(pool, q, biased_inputs):
    pool.run_on_ranks(
        assert_matches_reference,
        ShardedCase(q, "s", (1, 96, 96, 2, 2), dtype=BF16, input_biases=dict.fromkeys(biased_inputs, 10)),
    )


@pytest.mark.parametrize("q", ["s", "-"])
@pytest.mark.parametrize("other_inputs", [{}, {"sinks": None}], ids=["alone", "with sinks"])
def test_mask_broadcast_along_keys_has_a_gradient(pool, q, other_inputs):
    pool.run_on_ranks(
        assert_matches_reference,
        ShardedCase(q, "s", (2, 37, 30, 4, 2), CAUSAL, {"mask": None} | other_inputs, mask_shape="s1"),
    )


@pytest.mark.parametrize("q", ["s", "-"])
def test_infinite_sink_zeroes_its_head(pool, q):
    sinks = torch.tensor([torch.inf, 2.0, -torch.inf, 2.0])
    pool.run_on_ranks(
        assert_matches_reference,
        ShardedCase(q, "s", options=CAUSAL, tensors={"sinks": None}, input_biases={"sinks": sinks}),
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", FOUR_RANKS)
def test_four_ranks(get_rank_pool, name):
    get_rank_pool(4).run_on_ranks(assert_matches_reference, FOUR_RANKS[name])


@pytest.mark.slow
def test_two_ring_dimensions_are_rejected(get_rank_pool):
    for error in get_rank_pool(4).run_on_ranks(workers.get_error_message, ShardedCase("ss", "ss", mesh=(2, 2))):
        assert "ring attention supports only one" in error
