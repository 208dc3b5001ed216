"""How the CUDA convolutions cut their work.

The tables hold what was fastest on an H100, and scripts/benchmarks/sweep.py measures them on any
GPU. The rest comes from the counts of schedule.py, beside it.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil
from typing import NamedTuple


class Tiles(NamedTuple):
    forward_width: int  # The most output channels of a block of 128 rows.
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
WGMMA_TABLE = {
    64: Tiles(64, 2, 384, 64, 4),
    128: Tiles(128, 2, 512, 128, 2),
    256: Tiles(256, 2, 768, 128, 2),
}

ROWS = 128  # Of a forward block.
_LEAST_DEPTH = 256  # In place of forward_depth, while SMs would have no block at all.
_MOST_SHARED_CHANNELS = 512  # A tile's width times its shares, which its last block reads alone.
_COST_OF_THE_ROWS = 32  # Copying a tile's features takes as long as about this many channels do.
_FEW_COLUMNS = 1024  # Whose pairs are not worth dividing.
_LEAST_ENTRIES = 1024  # Of the map, for which a weight-gradient block is worth its partial sums.
# A block adds up its legs in its output. Whole offsets may have no wider one than the gradient
# itself, so they get one leg of 16-bit values at most: kLeg in csrc/sparse/conv_gradient_block.h.
_LONGEST_WHOLE_OFFSET = 32768
_LONGEST_SHARE = 2**19  # In entries of the map, so that a share has at most about 500 legs.

# For a layer with at least so many weights, the rows from which its map is worth sorting. On an
# H100 the sort takes 100 us or more, and saves a 16-bit layer about 4 fs for each row and weight.
# These expect a map to serve four layers.
_SORT_FROM = ((2**20, 5_000), (3 * 2**16, 20_000), (2**16, 80_000), (0, 300_000))


class Gpu(NamedTuple):
    processors: int  # Its SMs.
    has_wgmma: bool = False


class Layer(NamedTuple):
    """One convolution."""

    columns: int
    offsets: int
    group_in: int
    group_out: int
    groups: int
    itemsize: int = 2
    tf32: bool = False


class Forward(NamedTuple):
    """The offsets of the first `shared_rows` columns are divided among `shares` blocks."""

    width: int
    shares: int
    shared_rows: int
    tf32: bool = False
    wgmma: bool = False


class Gradient(NamedTuple):
    """Each offset has a block for each tile, and `shares` more go where the pairs are."""

    side: int
    shares: int
    tf32: bool = False
    wgmma: bool = False


@lru_cache
def suits_wgmma(narrower_side: int, itemsize: int, gpu: Gpu) -> bool:
    """At 32 channels it gains nothing, as it skips 64 rows at a time and not 8."""
    return gpu.has_wgmma and itemsize == 2 and narrower_side > 32


@lru_cache
def _for(channels: int, wgmma: bool) -> Tiles:
    table = WGMMA_TABLE if wgmma else TABLE
    for most, tiles in table.items():
        if channels <= most:
            return tiles
    return table[max(table)]


@lru_cache
def _tile(channels: int, itemsize: int, tf32: bool, wgmma: bool, widest: int) -> tuple[Tiles, int]:
    """The table's row, and the width that covers these output channels at the least cost."""
    widths: tuple[int, ...]  # Those that have a kernel, from the widest down.
    if itemsize == 2:
        widths = (256, 128, 96, 64) if wgmma else (128, 96, 64, 48, 32, 16)
    else:
        widths = (128, 64, 32) if tf32 else (64, 32) if itemsize == 4 else (32,)
    tiles = _for(channels, wgmma)
    widest = max(min(tiles.forward_width, widest), widths[-1])
    costs = {w: ceil(channels / w) * (w + _COST_OF_THE_ROWS) for w in widths if w <= widest}
    return tiles, min(costs, key=costs.__getitem__)


def forget_plans() -> None:
    """After a change to a table."""
    for function in (_for, _tile, forward, gradient):
        function.cache_clear()


# The layers of one level share their sizes.
@lru_cache
def forward(layer: Layer, gpu: Gpu, widest: int = 256) -> Forward:
    wgmma = widest >= 64 and suits_wgmma(min(layer.group_in, layer.group_out), layer.itemsize, gpu)
    processors = gpu.processors
    tiles, width = _tile(layer.group_out, layer.itemsize, layer.tf32, wgmma, widest)
    whole = Forward(width, 1, 0, layer.tf32, wgmma)
    across, terms = ceil(layer.group_out / width) * layer.groups, layer.offsets * layer.group_in
    blocks = ceil(layer.columns / ROWS) * across
    if blocks == 0:
        return whole
    to_even_out = min(
        ceil(tiles.forward_blocks * processors / blocks), terms // tiles.forward_depth
    )
    to_use_every_sm = min(processors // blocks, terms // _LEAST_DEPTH, layer.offsets)
    most = _MOST_SHARED_CHANNELS // max(width, 32)
    if to_use_every_sm > most and width > 32:  # Narrower tiles give more blocks too.
        return forward(layer, gpu, max(32, width // 2))
    shares = min(max(to_even_out, to_use_every_sm), layer.offsets, most)
    if shares <= 1:
        return whole
    # The longest tiles come first. Those after the first round of the SMs are short enough.
    rows = layer.columns if blocks < 1.5 * processors else ceil(processors / across) * ROWS
    return whole._replace(shares=shares, shared_rows=min(layer.columns, rows))


@lru_cache
def gradient(layer: Layer, gpu: Gpu) -> Gradient:
    entries = layer.columns * layer.offsets
    if layer.group_in == layer.group_out == 1:
        # A depthwise block has up to 512 bytes of channels, and no tile.
        side, wgmma, blocks = 0, False, 8 * gpu.processors
        each = ceil(layer.groups * layer.itemsize / 512)
    else:
        narrow, wide = sorted((layer.group_in, layer.group_out))
        wgmma = suits_wgmma(narrow, layer.itemsize, gpu)
        tiles = _for(min(wide, 2 * narrow), wgmma)
        side = min(tiles.gradient_side, 256 // layer.itemsize)
        blocks = tiles.gradient_blocks * gpu.processors
        each = ceil(layer.group_in / side) * ceil(layer.group_out / side) * layer.groups
    at_once = blocks // each
    # With few shares for each offset, they come out unequal. A second round evens that out.
    rounds = 1 if at_once >= 4 * layer.offsets else 2
    shares = min(max(0, rounds * at_once - layer.offsets), entries // _LEAST_ENTRIES)
    if layer.columns <= _FEW_COLUMNS:
        shares = 0
    if layer.columns > _LONGEST_WHOLE_OFFSET:
        shares = max(shares, ceil(entries / _LONGEST_SHARE))
    return Gradient(side, shares, layer.tf32, wgmma)


def sort_from(weight: Sequence[int], itemsize: int) -> int:
    """The rows from which a layer wants its map's columns sorted, or 0 if it never does."""
    offsets, group_in, channels = weight
    if group_in == 1:  # A depthwise layer has no tiles, and any other little to multiply.
        return 0
    # Such a stem is alone on its large map, and takes several offsets in a step.
    if offsets > 27 and group_in <= 8 and itemsize == 2:
        return 0
    # A step's barrier costs as much as 32 by 32 channels, and without tensor cores a product takes
    # far longer.
    weights = offsets * max(group_in, 32) * max(channels, 32) * (1 if itemsize == 2 else 8)
    for least, rows in _SORT_FROM:
        if weights >= least:
            return rows
    return 0
