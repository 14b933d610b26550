"""Attention over DTensors. See docs/distributed.md.

`dispatch` is the entry point, and `partition` derives each rank's index ranges from the placements. If a query's keys
span several ranks, `split_kv` runs both passes: `ring` executes a `schedule` of `blocks`, with `p2p` transfers.
"""

from cann_bench.runtime.sharded.dispatch import attend_dtensors

__all__ = ["attend_dtensors"]
