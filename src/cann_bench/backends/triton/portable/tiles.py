"""The portable kernels' tile sizes for each target. `cann-bench sweep` times their neighbors on a real device."""

from collections.abc import Iterator
from typing import NamedTuple

from cann_bench.backends.triton.head_dim import MIN_DOT_SIZE


class TileConfig(NamedTuple):
    block_m: int  # rows of the scores, which a program keeps. dK/dV transposes the scores, so there these are keys
    block_n: int  # columns of the scores in one iteration of the main loop
    num_warps: int
    num_stages: int


MAX_HEAD_DIMS = (64, 128, 256, 640)
"""A row of a table has a tile for head dimensions, rope included, up to each of these."""

_FLOAT32_TILES = {  # multiplied in registers, without matrix units
    "decode": [(16, 32, 4, 2), (16, 32, 4, 2), (16, 16, 4, 2), (16, 16, 8, 1)],
    "prefill_small": [(32, 32, 4, 2), (32, 32, 8, 2), (16, 16, 4, 2), (16, 16, 8, 1)],
    "backward": [(32, 16, 4, 1), (16, 16, 4, 1), (16, 16, 8, 1), (8, 16, 8, 1)],
}

# "decode": at most 16 rows for each KV head. "prefill_large": enough rows and keys to fill the device with its
# larger tiles. "prefill_small": the other forward calls. "latent" is "prefill_small" where V is K, and "precise"
# is "prefill_large" with several terms of P. A table that lacks one of these kinds uses the next one here.
_FALLBACK_KINDS = {"latent": "prefill_small", "precise": "prefill_large", "prefill_large": "prefill_small"}
_HALF_TILES = {
    "sm_80": {
        "decode": [(16, 64, 4, 4), (16, 64, 4, 3), (16, 32, 4, 3), (16, 32, 4, 3)],
        "prefill_small": [(64, 64, 4, 3), (64, 64, 4, 3), (64, 32, 4, 3), (32, 32, 4, 2)],
        "prefill_large": [(128, 64, 4, 3), (128, 64, 8, 3), (128, 32, 8, 3), (32, 32, 4, 2)],
        "backward": [(64, 32, 4, 3), (64, 16, 4, 3), (32, 64, 8, 2), (16, 32, 8, 2)],
    },
    "sm_86": {
        "decode": [(16, 64, 4, 3), (16, 64, 4, 2), (16, 32, 4, 2), (16, 32, 4, 2)],
        "prefill_small": [(64, 64, 4, 3), (64, 32, 4, 3), (64, 32, 4, 2), (32, 16, 4, 2)],
        "prefill_large": [(128, 64, 4, 3), (128, 32, 8, 3), (64, 32, 4, 2), (32, 16, 4, 2)],
        "backward": [(64, 32, 4, 2), (64, 16, 4, 3), (16, 32, 4, 2), (16, 16, 8, 1)],
    },
    "sm_90": {
        "decode": [(16, 128, 4, 3), (16, 64, 4, 3), (16, 32, 4, 3), (16, 32, 4, 3)],
        "prefill_small": [(64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 8, 2), (64, 32, 8, 2)],
        "latent": [(64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 8, 3), (64, 64, 8, 2)],
        "prefill_large": [(128, 64, 4, 3), (128, 128, 8, 3), (128, 64, 8, 3), (64, 32, 8, 2)],
        "precise": [(128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3), (64, 32, 8, 2)],
        "backward": [(64, 64, 4, 3), (64, 32, 4, 3), (64, 32, 8, 2), (16, 32, 8, 2)],
    },
    "sm_100": {
        "decode": [(16, 128, 4, 3), (16, 64, 4, 3), (16, 32, 4, 3), (16, 32, 4, 3)],
        "prefill_small": [(64, 64, 4, 3), (64, 64, 4, 2), (64, 32, 8, 2), (32, 32, 4, 2)],
        "prefill_large": [(128, 64, 4, 3), (128, 64, 8, 3), (128, 32, 8, 2), (32, 32, 4, 2)],
        "precise": [(128, 64, 4, 3), (128, 64, 8, 3), (64, 32, 8, 2), (32, 32, 4, 2)],  # tensor memory is the limit
        "backward": [(64, 64, 4, 2), (64, 32, 4, 2), (32, 64, 8, 2), (16, 32, 8, 2)],
    },
    "gfx942": {
        "decode": [(16, 64, 4, 2), (16, 64, 4, 2), (16, 32, 4, 2), (16, 32, 4, 1)],
        "prefill_small": [(64, 64, 4, 2), (64, 32, 4, 2), (64, 32, 4, 1), (32, 16, 4, 1)],
        "prefill_large": [(128, 64, 4, 2), (128, 32, 4, 2), (64, 32, 4, 1), (32, 16, 4, 1)],
        "backward": [(64, 32, 4, 1), (64, 32, 4, 1), (32, 16, 4, 1), (16, 16, 4, 1)],
    },
    "910B": {  # it has no warps, and its compiler chooses the stages
        "decode": [(16, 128, 1, 1), (16, 128, 1, 1), (16, 64, 1, 1), (16, 64, 1, 1)],
        "prefill_small": [(64, 128, 1, 1), (64, 128, 1, 1), (32, 64, 1, 1), (16, 64, 1, 1)],
        "backward": [(32, 32, 1, 1), (32, 32, 1, 1), (16, 32, 1, 1), (16, 16, 1, 1)],
    },
    "interpreter": {  # an iteration costs the same at any size; these are small enough for tests to span several blocks
        "decode": [(16, 64, 1, 1)] * 4,
        "prefill_small": [(64, 64, 1, 1)] * 4,
        "backward": [(64, 64, 1, 1)] * 4,
    },
}


def get_default_tile(target_name: str, kind: str, head_dim: int, is_float32: bool) -> TileConfig:
    table = _FLOAT32_TILES if is_float32 and target_name not in ("910B", "interpreter") else _HALF_TILES[target_name]
    while kind not in table:
        kind = _FALLBACK_KINDS[kind]
    tile = TileConfig(*next(tile for tile, limit in zip(table[kind], MAX_HEAD_DIMS, strict=True) if head_dim <= limit))
    return tile._replace(num_warps=4) if target_name == "gfx942" else tile  # AMD's warps are twice as wide


def iter_fallback_tiles(tile: TileConfig) -> Iterator[TileConfig]:
    """Yield `tile` and then ever smaller ones, for options and devices with which it does not fit on chip."""
    yield tile
    while tile[:2] != (1, MIN_DOT_SIZE) or tile.num_stages > 1:
        if tile.num_stages > 2:
            tile = tile._replace(num_stages=tile.num_stages - 1)
        elif tile.block_n > max(tile.block_m // 4, MIN_DOT_SIZE):
            tile = tile._replace(block_n=tile.block_n // 2)
        elif tile.block_m > MIN_DOT_SIZE or tile.num_stages == 1:
            tile = tile._replace(block_m=tile.block_m // 2)
        else:
            tile = tile._replace(num_stages=1)
        yield tile
