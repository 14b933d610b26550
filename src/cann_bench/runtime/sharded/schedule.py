"""Computes which blocks of the score matrix each rank of a ring evaluates in each step, from global shapes alone.

A KV shard is not forwarded around the ring. Its rank sends it in chunks, directly to the ranks that attend to them.

With contiguous shards, the last rank of a causal call has twice the mean work. So rank r swaps the second half of its
queries with its mirror rank, `world_size - 1 - r`, and in each step receives keys from one pair of mirror ranks. That
balances the total work, and nearly every step. If `world_size` is odd, the middle rank is its own mirror.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain, product
from typing import NamedTuple

from cann_bench.runtime.sharded.axes import IndexRange
from cann_bench.spec.window import FULL_WINDOW, Window, get_key_begin, get_key_end

_CHUNKS_PER_SHARD = 4  # with double buffering, a rank then never stores all keys, even if there are only two ranks
_MAX_SWAP_WORK_RATIO = 0.9  # queries are swapped only if that reduces the busiest rank's work below this fraction


class BandMask(NamedTuple):
    """Describes a causal or sliding-window mask: query i attends to the keys in `window` around `i + q_offset`."""

    q_offset: int
    window: Window

    def get_unmasked_keys(self, queries: IndexRange, keys: IndexRange) -> IndexRange:
        """Return the subrange of `keys` that at least one of `queries` attends to."""
        if not queries.length:
            return IndexRange(keys.start, keys.start)
        first, last = queries.start + self.q_offset, queries.stop - 1 + self.q_offset
        left, right = self.window
        return IndexRange(get_key_begin(first, left, keys.stop), get_key_end(last, right, keys.stop)).clamp_to(keys)

    def get_unmasked_queries(self, queries: IndexRange, keys: IndexRange) -> IndexRange:
        return BandMask(-self.q_offset, Window(self.window.right, self.window.left)).get_unmasked_keys(keys, queries)

    def estimate_work(self, queries: IndexRange, keys: IndexRange) -> int:
        """Estimate the number of unmasked (query, key) pairs from the middle query."""
        middle = queries.start + queries.length // 2
        return queries.length * self.get_unmasked_keys(IndexRange(middle, middle + 1), keys).length


class KVTransfer(NamedTuple):
    peer: int  # the source rank of a receive, or the destination rank of a send
    keys: IndexRange


class ScoreBlock(NamedTuple):
    """Specifies the block of the score matrix that one kernel call computes."""

    queries: IndexRange
    keys: IndexRange
    kv_rank: int  # the rank whose shard contains `keys`


class RingStep(NamedTuple):
    """Lists one step's blocks, and the transfers that they need, which overlap the previous step's computation."""

    blocks: tuple[ScoreBlock, ...] = ()
    receives: tuple[KVTransfer, ...] = ()  # at most one from each peer
    sends: tuple[KVTransfer, ...] = ()


class RingSchedule(NamedTuple):
    """Lists one rank's steps. The first and last are local, and overlap the swap of queries and of their outputs."""

    retained_queries: IndexRange  # the start of the local shard, which this rank computes
    sent_queries: IndexRange  # the rest of the local shard, which the mirror rank computes
    received_queries: IndexRange  # the mirror rank's `sent_queries`
    steps: tuple[RingStep, ...]


@lru_cache(maxsize=64)
def build_ring_schedule(
    rank: int, q_shards: Sequence[IndexRange], kv_shards: Sequence[IndexRange], mask: BandMask, is_offset_exact: bool
) -> RingSchedule:
    """Return the schedule of `rank`. Unless `is_offset_exact`, `mask` only balances the load and skips no block."""
    swapped = [(shard.get_chunk(0, 2), q_shards[-1 - index].get_chunk(1, 2)) for index, shard in enumerate(q_shards)]
    unswapped = [(shard, IndexRange(shard.stop, shard.stop)) for shard in q_shards]
    all_keys = IndexRange(kv_shards[0].start, kv_shards[-1].stop)

    def estimate_max_work(queries_by_rank: Sequence[Sequence[IndexRange]]) -> int:
        return max(sum(mask.estimate_work(queries, all_keys) for queries in q_ranges) for q_ranges in queries_by_rank)

    swap_queries = estimate_max_work(swapped) < _MAX_SWAP_WORK_RATIO * estimate_max_work(unswapped)
    queries_by_rank = swapped if swap_queries else unswapped  # (retained, received)
    if not is_offset_exact:
        mask = BandMask(0, FULL_WINDOW)

    def make_blocks(q_ranges: Sequence[IndexRange], keys: IndexRange, kv_rank: int) -> tuple[ScoreBlock, ...]:
        return tuple(
            ScoreBlock(mask.get_unmasked_queries(queries, keys), unmasked_keys, kv_rank)
            for queries in q_ranges
            if (unmasked_keys := mask.get_unmasked_keys(queries, keys)).length
        )

    def make_chunk_blocks(q_rank: int, kv_rank: int, chunk_idx: int) -> tuple[ScoreBlock, ...]:
        # The blocks of retained queries and local keys belong to the first and last steps.
        q_ranges = queries_by_rank[q_rank][1:] if q_rank == kv_rank else queries_by_rank[q_rank]
        return make_blocks(q_ranges, kv_shards[kv_rank].get_chunk(chunk_idx, _CHUNKS_PER_SHARD), kv_rank)

    retained, received = queries_by_rank[rank]
    split_index = retained.start + retained.length * 2 // 3  # roughly halves the area of a causal triangle
    steps = [RingStep(make_blocks([IndexRange(retained.start, split_index)], kv_shards[rank], rank))]
    for chunk_idx, pairs in product(range(_CHUNKS_PER_SHARD), _pair_ranks(len(q_shards), swap_queries)):
        if not any(make_chunk_blocks(q_rank, kv_rank, chunk_idx) for q_rank, kv_rank in pairs):
            continue  # all ranks must have the same steps, so a step is skipped only if it is empty on every rank
        local = {kv_rank: make_chunk_blocks(rank, kv_rank, chunk_idx) for q_rank, kv_rank in pairs if q_rank == rank}
        remote = {q_rank: make_chunk_blocks(q_rank, rank, chunk_idx) for q_rank, kv_rank in pairs if kv_rank == rank}
        steps.append(RingStep(tuple(chain(*local.values())), _get_transfers(local, rank), _get_transfers(remote, rank)))
    steps.append(RingStep(make_blocks([IndexRange(split_index, retained.stop)], kv_shards[rank], rank)))
    return RingSchedule(retained, IndexRange(retained.stop, q_shards[rank].stop), received, tuple(steps))


def _pair_ranks(world_size: int, swap_queries: bool) -> list[list[tuple[int, int]]]:
    """Return the `(q_rank, kv_rank)` pairs of each step. No rank sends keys to more than two ranks in one step."""
    groups = [[rank] for rank in range(world_size)]
    if swap_queries:
        groups = [sorted({rank, world_size - 1 - rank}) for rank in range(math.ceil(world_size / 2))]
    return [
        [pair for index, q_ranks in enumerate(groups) for pair in product(q_ranks, groups[index - distance])]
        for distance in range(len(groups))
    ]


def _get_transfers(blocks_by_peer: dict[int, tuple[ScoreBlock, ...]], rank: int) -> tuple[KVTransfer, ...]:
    """Return, for each peer other than `rank`, one transfer that covers the keys of all of its blocks."""
    return tuple(
        KVTransfer(peer, IndexRange(min(keys.start for _, keys, _ in blocks), max(keys.stop for _, keys, _ in blocks)))
        for peer, blocks in blocks_by_peer.items()
        if blocks and peer != rank
    )
