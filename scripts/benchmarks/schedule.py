"""Counts what the tensor-core kernels of 8.0 would do on a scan, in float16. It needs no GPU.

"Waiting" is issued over useful work, where a warp that waits for another counts as working.
"Busiest" is the work of the busiest SM over the mean, if each block goes to the first free SM.
"MB" is what the blocks read and write, whether or not a cache would serve it. None is a time.
"""

import argparse
import heapq
import itertools
from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

import scans
import torch
from torch import Tensor

from gridkit import sparse
from gridkit.sparse._ops import tiles

# These repeat constants of csrc/sparse. A test compares the counts with the emulator's.
_BUNDLE = 8  # The rows that skip an offset together.
_STEP_WORK = 4  # An offset's weights and barrier, in bundles.
_WARPS_DOWN = {16: 4, 48: 4, 128: 1}  # That divide a tile's bundles. Other widths have two.
_RUN = 64  # The pairs by which the shares are counted.


class Counts(NamedTuple):
    issued: int  # The rows or pairs that the tensor cores multiply.
    waiting: float
    busiest: float
    megabytes: float


def _busiest(blocks: list[int], processors: int) -> float:
    loads = [0] * processors
    for work in blocks:
        heapq.heapreplace(loads, loads[0] + work)
    return max(loads) * processors / sum(loads)


def _in_groups(present: Tensor, size: int) -> Tensor:
    padded = torch.nn.functional.pad(present, (0, -present.shape[1] % size))
    return padded.reshape(len(present), -1, size)


def forward(table: Tensor, channels: int, processors: int) -> Counts:
    """For a table whose columns are in the kernel's order, and as many channels out as in."""
    (offsets, columns), pairs = table.shape, int((table >= 0).sum())
    plan = tiles.forward(
        tiles.Layer(columns, offsets, channels, channels, 1), tiles.Gpu(processors)
    )
    across, warps_down = ceil(channels / plan.width), _WARPS_DOWN.get(plan.width, 2)
    bundles = _in_groups(table >= 0, tiles.ROWS).unflatten(2, (-1, warps_down, _BUNDLE)).any(4)
    slowest = bundles.sum(2).amax(2) * warps_down  # [offsets, tiles]
    work = slowest + _STEP_WORK * (slowest > 0)
    shared = ceil(plan.shared_rows / tiles.ROWS)
    shares = [work[share :: plan.shares, :shared].sum(0) for share in range(plan.shares)]
    blocks = torch.cat([torch.stack(shares, 1).flatten(), work[:, shared:].sum(0)])
    moved = across * (4 * (offsets + 1) * columns + 2 * pairs * channels)  # The map and the rows.
    moved += 2 * int((slowest > 0).sum()) * channels**2 + 2 * columns * channels
    moved += 2 * 4 * plan.shares * plan.shared_rows * channels  # Written, and read again.
    return Counts(
        issued=int(bundles.sum()) * _BUNDLE,
        waiting=int(slowest.sum()) * _BUNDLE / pairs,
        busiest=_busiest(blocks.repeat_interleave(across).tolist(), processors),
        megabytes=moved / 1e6,
    )


def _shares(pairs: list[int], extra: int) -> Iterator[tuple[int, int]]:
    """Each offset's pairs, and its number of shares."""
    runs = [before // _RUN for before in itertools.accumulate(pairs, initial=0)]
    firsts = [extra * before // max(runs[-1], 1) for before in runs]
    for own, (first, end) in zip(pairs, itertools.pairwise(firsts), strict=True):
        yield own, 1 + end - first


def gradient(table: Tensor, channels: int, processors: int) -> Counts:
    """Without the listing of the pairs, which a map's layers share."""
    (offsets, columns), pairs = table.shape, (table >= 0).sum(1).tolist()
    plan = tiles.gradient(
        tiles.Layer(columns, offsets, channels, channels, 1), tiles.Gpu(processors)
    )
    across, step = ceil(channels / plan.side), 64 if plan.side == 32 else 32
    shares = [
        step * len(range(share, ceil(own / step), count))
        for own, count in _shares(pairs, plan.shares)
        for share in range(count)
    ]
    blocks = [work for work in shares for _ in range(across**2)]
    moved = across**2 * 8 * sum(shares) + across * 4 * sum(pairs) * channels
    moved += 2 * offsets * channels**2
    if plan.shares > 0:
        moved += 2 * 4 * len(shares) * channels**2
    return Counts(sum(shares), sum(shares) / sum(pairs), _busiest(blocks, processors), moved / 1e6)


def tables(fine: Tensor, coarse: Tensor) -> dict[str, Tensor]:
    """The three maps of one level of a U-Net, sorted."""
    cube = sparse.SumPool(3, 1).offsets.flatten().tolist()
    cell = sparse.SumPool(2, 2).offsets.flatten().tolist()
    same = torch.ops.gridkit.sparse_neighbors(fine, fine, cube, [1] * 3, [], False, 1)
    down = torch.ops.gridkit.sparse_neighbors(fine, coarse, cell, [2] * 3, [], False, 1)
    up = torch.ops.gridkit.sparse_invert(*down, len(fine), False, 1)
    return {"3x3x3": same[0], "down": down[0], "up": up[0]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scans.add_argument(parser)
    parser.add_argument("--channels", type=int, help="at every level (default: 32, 64, 128, 256)")
    parser.add_argument("--processors", type=int, default=108, help="SMs (default: an A100's)")
    args = parser.parse_args()
    if args.processors < 1 or (args.channels is not None and args.channels < 1):
        parser.error("--channels and --processors must be 1 or more")
    print(f"{'':60}{'Forward':27}Weight gradient")
    print(f"{'':44}    rows channels", *["waiting  busiest       MB "] * 2)
    for scan in args.scans:
        coords = scan.coords()
        x = sparse.SparseTensor(torch.ones(len(coords), 1), coords)
        for level in range(4):
            coarse, channels = sparse.SumPool(2, 2)(x), args.channels or 32 << level
            for name, table in tables(x.coords, coarse.coords).items():
                label = f"{scan.name}, stride {x.stride[0]}, {name}"
                print(f"{label:<44}{table.shape[1]:8,}{channels:8}", end="")
                for count in (forward, gradient):
                    found = count(table, channels, args.processors)
                    print(f"{found.waiting:9.2f}{found.busiest:9.2f}{found.megabytes:9.1f}", end="")
                print()
            x = coarse


if __name__ == "__main__":
    main()
