"""Starts a kernel's producer and consumer warp groups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from cann_bench.backends.triton.hopper.configs import HopperSizes, WarpGroupConfig
from cann_bench.backends.triton.views import Views


@gluon.jit
def _call_partition(function: gl.constexpr, arguments: gl.tuple) -> None:
    """Call `function`, which `warp_specialize` would not accept as a constexpr."""
    function(*arguments)


@gluon.jit
def specialize_warps(
    run_producer: gl.constexpr,
    run_consumer: gl.constexpr,
    smem: gl.tuple,
    views: Views,
    sizes: HopperSizes,
    config: WarpGroupConfig,
) -> None:
    """Run `run_consumer` on each of two or three warp groups, with its index, and `run_producer` on one more."""
    consumer_registers: gl.constexpr = config.consumer_registers
    if config.num_consumers == 2:
        gl.warp_specialize(
            [
                (_call_partition, (run_consumer, (gl.constexpr(0), smem, views, sizes, config))),
                (_call_partition, (run_consumer, (gl.constexpr(1), smem, views, sizes, config))),
                (_call_partition, (run_producer, (smem, views, sizes, config))),
            ],
            [4, 4],
            [consumer_registers, config.producer_registers],
        )
    else:
        gl.warp_specialize(
            [
                (_call_partition, (run_consumer, (gl.constexpr(0), smem, views, sizes, config))),
                (_call_partition, (run_consumer, (gl.constexpr(1), smem, views, sizes, config))),
                (_call_partition, (run_consumer, (gl.constexpr(2), smem, views, sizes, config))),
                (_call_partition, (run_producer, (smem, views, sizes, config))),
            ],
            [4, 4, 4],
            [consumer_registers, consumer_registers, config.producer_registers],
        )
