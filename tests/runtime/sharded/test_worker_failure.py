"""When a rank fails, the others raise. This file's name sorts last because its tests destroy the process group."""

from concurrent.futures.process import BrokenProcessPool

import pytest
from runtime.sharded import workers

pytestmark = pytest.mark.slow


def test_a_stalled_rank_times_the_others_out(pool):
    timeout = 2
    for seconds in pool.run_on_ranks(workers.fail_last_rank, "stalls", timeout)[:-1]:
        assert len(seconds) == 2
        assert max(seconds) < 2 * timeout


def test_a_dead_rank_makes_the_others_raise_within_the_timeout(pool):
    timeout = 5
    pool.is_broken = True
    *other_futures, failed_future = pool.submit(workers.fail_last_rank, "exits", timeout)
    for future in other_futures:
        seconds = future.result(timeout=120)
        assert len(seconds) == 2
        assert max(seconds) < timeout + 2  # a rank that waits only for a live rank runs into the full timeout
    with pytest.raises(BrokenProcessPool):
        failed_future.result()
