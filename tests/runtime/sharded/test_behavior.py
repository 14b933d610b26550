"""Tests communication volume, memory use, and composition with the rest of PyTorch."""

import math

import pytest
from runtime.sharded import workers
from runtime.sharded.cases import ShardedCase


def test_decode_bytes_sent_are_independent_of_kv_len(pool):
    num_rows, head_dim_v = 2 * 4, 24
    for kv_len in 30, 3000:
        bytes_sent = pool.run_on_ranks(
            workers.count_bytes_sent, ShardedCase("-", "s", (2, 1, kv_len, 4, 2), {"causal": True})
        )
        assert bytes_sent == [4 * num_rows * (head_dim_v + 2)] * pool.world_size


def test_v_that_aliases_k_is_sent_once(pool):
    bytes_sent = pool.run_on_ranks(
        workers.count_bytes_sent, ShardedCase("s", "s", (1, 96, 96, 8, 1), function="mla BSND")
    )
    assert bytes_sent == [(pool.world_size - 1) * (96 // pool.world_size) * (16 + 8) * 4] * pool.world_size


def test_prefill_saves_only_local_shards(pool):
    for saved_numel, local_numel in pool.run_on_ranks(workers.count_saved_elements):
        assert saved_numel == local_numel


def test_prefill_bounds_remote_keys_and_overlaps_transfers(pool):
    for max_remote_keys, kernel_counts in pool.run_on_ranks(workers.trace_prefill):
        assert 0 < max_remote_keys <= (96 - 96 // pool.world_size) // 2
        assert min(kernel_counts) >= 1


@pytest.mark.parametrize(("is_varlen", "first_sink"), [(False, 0.5), (True, 0.5), (False, math.inf)])
def test_paged_decoding_over_a_cache_sharded_by_position(pool, is_varlen, first_sink):
    first, *others = pool.run_on_ranks(workers.decode_from_sharded_pages, is_varlen, first_sink)
    assert others == [first] * len(others)


@pytest.mark.parametrize("q", ["s", "-"])
def test_nan_key_affects_only_rows_that_attend_to_it(pool, q):
    expected = [[query, head] for query in range(50, 96) for head in (0, 1)]
    assert pool.run_on_ranks(workers.find_nan_rows, q) == [expected] * pool.world_size


@pytest.mark.parametrize("mode", ["checkpointed", pytest.param("compiled", marks=pytest.mark.slow)])
def test_checkpoint_and_compile_match_eager(pool, mode):
    assert all(pool.run_on_ranks(workers.matches_eager, mode))


def test_keys_may_be_an_async_collective_tensor(pool):
    assert all(pool.run_on_ranks(workers.matches_with_async_keys))


def test_shards_follow_mesh_coordinates_and_not_rank_numbers(pool):
    assert all(pool.run_on_ranks(workers.matches_on_reversed_mesh))
