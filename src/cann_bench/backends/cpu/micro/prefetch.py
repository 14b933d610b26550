"""Prefetches the next key block from inside the current block's register tiles, to overlap memory with arithmetic.

With interleaved heads, the rows of one head are short and far apart, which defeats hardware prefetchers. With a few
dozen rows per KV head, packing would then stall on memory for nearly as long as the products take.
"""

from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.target import CACHE_LINE
from cann_bench.backends.cpu.data.worker import BlockPrefetcher


def prefetch_next_keys(prefetcher: BlockPrefetcher) -> None:
    """Prefetch `keys_per_register_tile` keys and values: few, since a burst of prefetches stalls as loads do."""
    with st.if_then(prefetcher.next_key < prefetcher.key_end):
        begin = prefetcher.next_key
        prefetcher.next_key = end = st.minimum(begin + prefetcher.keys_per_register_tile, prefetcher.key_end)
        for key in st.for_range(begin, end):
            for rows in prefetcher.keys, prefetcher.values:
                address = rows.get_address(key)
                for line in st.for_range(address & -CACHE_LINE, address + rows.width, CACHE_LINE):
                    st.prefetch(line)
