"""Tests the errors of unsupported calls."""

import pytest
import torch
from runtime.sharded import workers
from runtime.sharded.cases import ShardedCase

from cann_bench.integrations.distributed import merge_across_ranks


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (ShardedCase("b", "n"), "are not supported along mesh dimension 0"),
        (ShardedCase("n", "s"), "are not supported along mesh dimension 0"),
        (ShardedCase("-", "n"), "are not supported along mesh dimension 0"),
        (ShardedCase("n", "n", (1, 4, 4, 35, 7)), "its KV heads"),
        (ShardedCase("n", "n", (1, 4, 4, 6, 1)), "or replicate it"),
        (ShardedCase("s", "s", tensors={"mask": "t"}), "needs [0, 37)"),
        (ShardedCase("b", "b", tensors={"sinks": "n"}), "sinks has placements"),
        (ShardedCase("b", "b", options={"dropout_p": 0.1}), "dropout_p must be 0"),
        ("partial", "must be Replicate() or a plain Shard"),
        ("head_dim", "not of head_dim"),
        ("values by heads", "shard v to match q and k"),
        ("plain keys", "k must be one too"),
        ("another mesh", "must be on q's mesh"),
        ("out", "out must be None"),
        ("paged", "merge_across_ranks"),
        ("varlen", "varlen_attention takes plain tensors"),
    ],
)
def test_every_rank_raises_the_same_error_before_sending(pool, case, message):
    first, *others = pool.run_on_ranks(workers.get_error_message, case)
    assert message in first
    assert others == [first] * len(others)


def test_merge_across_ranks_validates_before_using_the_process_group():
    with pytest.raises(ValueError, match="not differentiable"):
        merge_across_ranks(torch.ones(1, 2, 3, 4, requires_grad=True), torch.ones(1, 3, 2))
    with pytest.raises(ValueError, match="query heads"):
        merge_across_ranks(torch.ones(1, 2, 3, 4), torch.ones(1, 2, 3))
