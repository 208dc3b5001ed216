"""How the CUDA convolutions cut their work. scripts/sweep.py measures the choices on a GPU.

These come from counts (scripts/schedule.py), and have not been tuned on hardware.
"""

from functools import lru_cache
from math import ceil
from typing import NamedTuple


class Tiles(NamedTuple):
    forward_width: int  # Output channels of a block of 128 rows: 32, 64 or 128.
    forward_blocks: int  # With fewer blocks than this for each SM, the longest tiles are divided.
    forward_depth: int  # A share of a tile is worth its partial sums if it adds this many terms.
    gradient_side: int  # Channels on each side of a weight-gradient block: 32, 64 or 128.
    gradient_blocks: int  # The pairs are divided until each SM has this many blocks.


# For layers of up to this many channels. The last row serves all wider ones.
TABLE = {
    32: Tiles(32, 4, 384, 32, 3),
    64: Tiles(64, 4, 512, 64, 3),
    128: Tiles(128, 4, 768, 128, 2),
    256: Tiles(128, 4, 768, 128, 2),
}

ROWS = 128  # Of a forward block.
STRETCH = 1024  # The columns whose pairs a weight-gradient block lists at a time.
_LEAST_DEPTH = 256  # In place of forward_depth, while SMs would have no block at all.
_LEAST_ENTRIES = 1024  # Of the map, for which a weight-gradient block is worth its partial sums.


class Layer(NamedTuple):
    """The sizes of one convolution."""

    columns: int
    offsets: int
    group_in: int
    group_out: int
    groups: int


class Forward(NamedTuple):
    """The offsets of the first `shared_rows` columns are divided among `shares` blocks."""

    width: int
    shares: int
    shared_rows: int


class Gradient(NamedTuple):
    """The pairs are divided evenly into `shares`. With 0, each offset is one."""

    side: int
    shares: int


def _for(channels: int) -> Tiles:
    for most, tiles in TABLE.items():
        if channels <= most:
            return tiles
    return TABLE[max(TABLE)]


# The layers of one level share their sizes. After a change to TABLE, call `cache_clear` on both.
@lru_cache
def forward(layer: Layer, processors: int, widest: int) -> Forward:
    """`processors` is the number of SMs, and `widest` the widest tile that the dtype has."""
    tiles = _for(layer.group_out)
    width = min(tiles.forward_width, widest)
    across = ceil(layer.group_out / width) * layer.groups
    blocks = ceil(layer.columns / ROWS) * across
    if blocks == 0:
        return Forward(width, 1, 0)
    terms = layer.offsets * layer.group_in
    to_even_out = min(
        ceil(tiles.forward_blocks * processors / blocks), terms // tiles.forward_depth
    )
    to_use_every_sm = min(processors // blocks, terms // _LEAST_DEPTH)
    shares = min(max(to_even_out, to_use_every_sm), layer.offsets)
    if shares <= 1:
        return Forward(width, 1, 0)
    if blocks < 1.5 * processors:
        return Forward(width, shares, layer.columns)
    # The longest tiles come first. Those after the first round of the SMs are short enough.
    return Forward(width, shares, min(layer.columns, ceil(processors / across) * ROWS))


@lru_cache
def gradient(layer: Layer, processors: int, widest: int) -> Gradient:
    narrow, wide = sorted((layer.group_in, layer.group_out))
    tiles = _for(min(wide, 2 * narrow))
    side = min(tiles.gradient_side, widest)
    each = ceil(layer.group_in / side) * ceil(layer.group_out / side) * layer.groups
    shares = tiles.gradient_blocks * processors // each
    # Few pairs are not worth dividing, and many tiles fill the GPU as they are.
    if layer.columns <= STRETCH or 2 * shares <= layer.offsets:
        return Gradient(side, 0)
    return Gradient(side, min(shares, layer.columns * layer.offsets // _LEAST_ENTRIES))


def depthwise_runs(layer: Layer, processors: int) -> int:
    """A block takes 32 channels of one offset in one run of columns."""
    blocks = layer.offsets * ceil(layer.groups / 32)
    return max(1, min(ceil(layer.columns / STRETCH), 32 * processors // blocks))
