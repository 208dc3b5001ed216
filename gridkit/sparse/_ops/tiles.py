"""How the CUDA convolutions cut their work. scripts/sweep.py measures the choices on a GPU.

These come from the kernels' occupancy on paper, and have not been tuned on hardware.
"""

from math import ceil
from typing import NamedTuple


class Tiles(NamedTuple):
    forward_width: int  # Output channels of a block of 128 rows: 32, 64 or 128.
    forward_blocks: int  # With fewer blocks than this, the offsets are divided among more.
    gradient_side: int  # Channels on each side of a weight-gradient block: 32 or 64.
    gradient_blocks: int  # The rows are divided into runs until there are this many blocks.


# For layers of up to this many channels. The last row serves all wider ones.
TABLE = {
    32: Tiles(32, 128, 32, 2048),
    64: Tiles(64, 128, 64, 2048),
    128: Tiles(128, 128, 64, 2048),
    256: Tiles(128, 128, 64, 2048),
}

ROWS = 128  # Of a forward block, of which each 16 skip the offsets that they all lack.
RUN = 1024  # The columns whose pairs a weight-gradient block collects at a time.
_LEAST_DEPTH = 256  # A share of the offsets is worth a block if it sums this many products.


def _for(channels: int) -> Tiles:
    for most, tiles in TABLE.items():
        if channels <= most:
            return tiles
    return TABLE[max(TABLE)]


def forward(
    columns: int, offsets: int, group_in: int, group_out: int, groups: int
) -> tuple[int, int]:
    """The tile's width, and among how many blocks its offsets are divided."""
    tiles = _for(group_out)
    blocks = max(1, ceil(columns / ROWS) * ceil(group_out / tiles.forward_width) * groups)
    shares = min(tiles.forward_blocks // blocks, offsets, offsets * group_in // _LEAST_DEPTH)
    return tiles.forward_width, max(1, shares)


def gradient(
    columns: int, offsets: int, group_in: int, group_out: int, groups: int
) -> tuple[int, int]:
    """The tile's side, and how many runs of columns are summed apart."""
    tiles = _for(max(group_in, group_out))
    side = tiles.gradient_side
    blocks = offsets * ceil(group_in * groups / side) * ceil(group_out / side)
    return side, max(1, min(ceil(columns / RUN), tiles.gradient_blocks // blocks))
