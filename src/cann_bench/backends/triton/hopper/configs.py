"""The compile-time constants and the sizes of the Hopper kernels."""

from dataclasses import dataclass

from cann_bench.backends.triton.configs import AttentionConfig, ForwardConfig
from cann_bench.backends.triton.internals import KernelRecord
from cann_bench.backends.triton.sizes import TiledSizes


@dataclass(frozen=True)
class WarpGroupConfig(KernelRecord):
    num_consumers: int  # warp groups that multiply; one more, the producer, loads
    consumer_registers: int  # for each thread; the first consumer gets what the other warp groups leave
    producer_registers: int
    num_stages: int  # of the operands that the main loop streams


@dataclass(frozen=True)
class HopperForwardConfig(WarpGroupConfig, ForwardConfig):
    pass


@dataclass(frozen=True)
class HopperBackwardConfig(WarpGroupConfig, AttentionConfig):
    pass


@dataclass
class HopperSizes(TiledSizes):
    tiles_per_round: int  # consecutive work tiles that one program takes: 1, or 2 to pair long tiles with short ones
