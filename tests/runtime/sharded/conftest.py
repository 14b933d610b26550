import pytest
from runtime.sharded.rank_pool import RankPool


@pytest.fixture(scope="session")
def get_rank_pool(tmp_path_factory):
    """Yield a function that returns a pool of `world_size` ranks. Only the latest pool is kept, to bound memory."""
    active_pools = []

    def get_pool(world_size):
        if active_pools and (active_pools[0].world_size != world_size or active_pools[0].is_broken):
            active_pools.pop().close()
        if not active_pools:
            active_pools.append(RankPool(world_size, tmp_path_factory.mktemp("group")))
        return active_pools[0]

    yield get_pool
    for pool in active_pools:
        pool.close()


@pytest.fixture(scope="session", params=[2, pytest.param(3, marks=pytest.mark.slow)], ids="{} ranks".format)
def world_size(request):
    return request.param


@pytest.fixture
def pool(get_rank_pool, world_size):
    return get_rank_pool(world_size)
