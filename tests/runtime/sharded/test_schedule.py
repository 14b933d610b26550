"""Tests the ring schedule alone, which allows more ranks than a test can start processes for."""

from functools import lru_cache
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cann_bench.runtime.sharded.axes import IndexRange
from cann_bench.runtime.sharded.schedule import BandMask, KVTransfer, build_ring_schedule
from cann_bench.spec.window import CAUSAL, FULL_WINDOW, UNBOUNDED, Window

CAUSAL_MASK = BandMask(0, CAUSAL)
SHARD_LENGTH = 1 << 14  # as in the documented prefill, so that tests reuse its cached schedules
LARGE_WORLD_SIZE = pytest.param(64, marks=pytest.mark.slow)
WINDOW_SIDES = st.one_of(st.just(UNBOUNDED), st.just(0), st.integers(0, 40))


def make_shards(length, world_size):
    return tuple(IndexRange(0, length).get_chunk(rank, world_size) for rank in range(world_size))


@lru_cache(maxsize=16)
def build_schedules(world_size, q_len, kv_len, mask, is_offset_exact=True):
    return [
        build_ring_schedule(
            rank, make_shards(q_len, world_size), make_shards(kv_len, world_size), mask, is_offset_exact
        )
        for rank in range(world_size)
    ]


def count_causal_pairs(block):
    return int((np.arange(*block.queries) + 1 - block.keys.start).clip(0, block.keys.length).sum())


@given(
    st.integers(2, 9),
    st.integers(0, 70),
    st.integers(0, 70),
    st.integers(-80, 80),
    WINDOW_SIDES,
    WINDOW_SIDES,
    st.booleans(),
)
def test_each_unmasked_pair_is_computed_once_on_a_rank_that_has_its_inputs(
    world_size, q_len, kv_len, q_offset, left, right, is_offset_exact
):
    schedules = build_schedules(world_size, q_len, kv_len, BandMask(q_offset, Window(left, right)), is_offset_exact)
    counts = torch.zeros(q_len, kv_len, dtype=torch.int64)
    for rank, schedule in enumerate(schedules):
        assert range(*schedule.received_queries) == range(*schedules[-1 - rank].sent_queries)
        assert len(schedule.steps) == len(schedules[0].steps)
        for index, step in enumerate(schedule.steps):
            available_keys = {rank: make_shards(kv_len, world_size)[rank]} | dict(step.receives)
            for block in step.blocks:
                assert block.keys.clamp_to(available_keys[block.kv_rank]) == block.keys
                assert block.queries in (
                    block.queries.clamp_to(schedule.retained_queries),
                    block.queries.clamp_to(schedule.received_queries),
                )
                counts[slice(*block.queries), slice(*block.keys)] += 1
            for peer, keys in step.receives:
                assert KVTransfer(rank, keys) in schedules[peer].steps[index].sends
            for peer, keys in step.sends:
                assert KVTransfer(rank, keys) in schedules[peer].steps[index].receives
    relative_position = torch.arange(kv_len) - torch.arange(q_len)[:, None] - q_offset
    is_required = (relative_position >= -left) & (relative_position <= right) | (not is_offset_exact)
    assert (counts <= 1).all()
    assert (counts[is_required] == 1).all()


@pytest.mark.parametrize("world_size", [2, 3, 4, 7, LARGE_WORLD_SIZE])
def test_causal_work_is_balanced(world_size):
    tokens = SHARD_LENGTH * world_size
    schedules = build_schedules(world_size, tokens, tokens, CAUSAL_MASK)
    work = torch.tensor(
        [[sum(map(count_causal_pairs, step.blocks)) for step in schedule.steps] for schedule in schedules]
    )
    assert work.sum() == tokens * (tokens + 1) // 2
    assert work.sum(1).max() <= 1.001 * work.sum() / world_size
    if world_size % 2 == 0:  # even if every step waited for its slowest rank
        assert work.max(0).values.sum() <= 1.1 * work.sum() / world_size


@pytest.mark.parametrize("world_size", [2, 3, LARGE_WORLD_SIZE])
@pytest.mark.parametrize("mask", [CAUSAL_MASK, BandMask(0, FULL_WINDOW)], ids=["causal", "full"])
def test_receive_buffers_and_sends_per_step_are_bounded(world_size, mask):
    for schedule in build_schedules(world_size, SHARD_LENGTH * world_size, SHARD_LENGTH * world_size, mask):
        for step, next_step in pairwise(schedule.steps):
            assert sum(transfer.keys.length for transfer in step.receives + next_step.receives) <= min(
                SHARD_LENGTH, SHARD_LENGTH // 2 * (world_size - 1)
            )
            assert len(step.sends) <= 2


def test_sliding_window_receives_only_unmasked_keys_from_one_neighbor():
    for rank, schedule in enumerate(build_schedules(16, 1 << 18, 1 << 18, BandMask(0, Window(1000, 0)))):
        start = rank << 14
        assert schedule.sent_queries.length == 0
        received = [transfer for step in schedule.steps for transfer in step.receives]
        assert received == ([KVTransfer(rank - 1, IndexRange(start - 1000, start))] if rank else [])


@pytest.mark.slow
def test_the_documented_million_token_prefill():
    schedules = build_schedules(64, 1 << 20, 1 << 20, CAUSAL_MASK)
    sent = [sum(transfer.keys.length for step in schedule.steps for transfer in step.sends) for schedule in schedules]
    received = [
        sum(transfer.keys.length for step in schedule.steps for transfer in step.receives) for schedule in schedules
    ]
    assert (max(sent), max(received)) == (63 << 14, 63 << 14)
    assert {schedule.sent_queries.length for schedule in schedules} == {1 << 13}
