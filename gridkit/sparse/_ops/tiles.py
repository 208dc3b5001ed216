"""How the CUDA convolutions cut their work. scripts/sweep.py measures the choices on a GPU.

The table is the best of that sweep on an H100. The rest comes from counts (scripts/schedule.py).
"""

from collections.abc import Sequence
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
    32: Tiles(32, 2, 384, 32, 4),
    64: Tiles(64, 2, 384, 64, 2),
    128: Tiles(128, 2, 512, 128, 2),
    256: Tiles(128, 4, 768, 128, 2),
}

ROWS = 128  # Of a forward block.
STRETCH = 1024  # The columns whose pairs a weight-gradient block lists at a time.
_LEAST_DEPTH = 256  # In place of forward_depth, while SMs would have no block at all.
_LEAST_ENTRIES = 1024  # Of the map, for which a weight-gradient block is worth its partial sums.
_MOST_SHARED_CHANNELS = 512  # A tile's width times its shares, which its last block reads alone.
# A block adds up its legs in its output. Whole offsets may have no wider one than the gradient
# itself, so they get one leg of 16-bit values at most: kLeg in csrc/sparse/conv_gradient_cuda.cu.
_LONGEST_WHOLE_OFFSET = 32768
_LONGEST_SHARE = 2**19  # In entries of the map, so that a share has at most about 500 legs.

# For a layer with at least so many weights, the rows from which its map is worth sorting. On an
# H100 the sort takes 100 us or more, and saves a 16-bit layer about 4 fs for each row and weight.
# These expect a map to serve four layers.
_SORT_FROM = ((2**20, 5_000), (3 * 2**16, 20_000), (2**16, 80_000), (0, 300_000))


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
    tf32: bool = False


class Gradient(NamedTuple):
    """The pairs are divided evenly into `shares`. With 0, each offset is one."""

    side: int
    shares: int
    tf32: bool = False


def _for(channels: int) -> Tiles:
    for most, tiles in TABLE.items():
        if channels <= most:
            return tiles
    return TABLE[max(TABLE)]


# The layers of one level share their sizes. After a change to TABLE, call `cache_clear` on both.
@lru_cache
def forward(layer: Layer, processors: int, widest: int, tf32: bool = False) -> Forward:
    """`processors` is the number of SMs, and `widest` the widest tile that the dtype has."""
    tiles = _for(layer.group_out)
    width, terms = min(tiles.forward_width, widest), layer.offsets * layer.group_in
    across = ceil(layer.group_out / width) * layer.groups
    blocks = ceil(layer.columns / ROWS) * across
    if blocks == 0:
        return Forward(width, 1, 0, tf32)
    to_even_out = min(
        ceil(tiles.forward_blocks * processors / blocks), terms // tiles.forward_depth
    )
    to_use_every_sm = min(processors // blocks, terms // _LEAST_DEPTH, layer.offsets)
    most = _MOST_SHARED_CHANNELS // width
    if to_use_every_sm > most and width > 32:  # Narrower tiles give more blocks too.
        return forward(layer, processors, width // 2, tf32)
    shares = min(max(to_even_out, to_use_every_sm), layer.offsets, most)
    if shares <= 1:
        return Forward(width, 1, 0, tf32)
    if blocks < 1.5 * processors:
        return Forward(width, shares, layer.columns, tf32)
    # The longest tiles come first. Those after the first round of the SMs are short enough.
    return Forward(width, shares, min(layer.columns, ceil(processors / across) * ROWS), tf32)


@lru_cache
def gradient(layer: Layer, processors: int, widest: int, tf32: bool = False) -> Gradient:
    narrow, wide = sorted((layer.group_in, layer.group_out))
    tiles = _for(min(wide, 2 * narrow))
    side = min(tiles.gradient_side, widest)
    each = ceil(layer.group_in / side) * ceil(layer.group_out / side) * layer.groups
    shares = tiles.gradient_blocks * processors // each
    # Few pairs are not worth dividing, and many tiles fill the GPU as they are.
    if layer.columns <= STRETCH or 2 * shares <= layer.offsets:
        shares = 0
    entries = layer.columns * layer.offsets
    shares = min(shares, entries // _LEAST_ENTRIES)
    if layer.columns > _LONGEST_WHOLE_OFFSET:
        shares = shares or layer.offsets
        shares *= ceil(entries / (shares * _LONGEST_SHARE))  # A multiple fills the SMs as evenly.
    return Gradient(side, shares, tf32)


def sort_from(weight: Sequence[int], itemsize: int) -> int:
    """The rows from which a layer wants its map's columns sorted, or 0 if it never does."""
    offsets, group_in, channels = weight
    if group_in == 1:  # A depthwise layer has no tiles, and any other little to multiply.
        return 0
    # A tile is at least 32 by 32, and without tensor cores a product takes far longer.
    weights = offsets * max(group_in, 32) * max(channels, 32) * (1 if itemsize == 2 else 8)
    for least, rows in _SORT_FROM:
        if weights >= least:
            return rows
    return 0


def depthwise_runs(layer: Layer, processors: int) -> int:
    """A block takes 32 channels of one offset in one run of columns."""
    blocks = layer.offsets * ceil(layer.groups / 32)
    return max(1, min(ceil(layer.columns / STRETCH), 32 * processors // blocks))
