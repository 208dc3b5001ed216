"""Counts the work that the tensor-core kernels would issue on a scan. It needs no GPU."""

import argparse

import scans
import torch
from torch import Tensor

from gridkit import sparse
from gridkit.sparse._ops import maps, tiles

_SKIPPED_TOGETHER = 16  # Rows of a forward block.
_STAGE = 32  # Pairs of 16-bit rows that a weight-gradient block multiplies at a time.


def forward_rows(table: Tensor) -> int:
    """For a table whose columns are in the kernel's order."""
    present = torch.nn.functional.pad(table >= 0, (0, -table.shape[1] % _SKIPPED_TOGETHER))
    return int(present.unflatten(1, (-1, _SKIPPED_TOGETHER)).any(2).sum()) * _SKIPPED_TOGETHER


def gradient_pairs(table: Tensor, channels: int) -> int:
    offsets, columns = table.shape
    runs = tiles.gradient(columns, offsets, channels, channels, 1)[1]
    stages = 0
    for run in range(runs):
        own = table[:, columns * run // runs : columns * (run + 1) // runs]
        for stretch in own.split(tiles.RUN, 1):
            pairs = (stretch >= 0).sum(1)
            stages += int(((pairs + _STAGE - 1) // _STAGE).sum())
    return stages * _STAGE


def _tables(fine: Tensor, coarse: Tensor) -> dict[str, Tensor]:
    """The three maps of one level of a U-Net."""
    cube = sparse.SumPool(3, 1).offsets.flatten().tolist()
    cell = sparse.SumPool(2, 2).offsets.flatten().tolist()
    same = torch.ops.gridkit.sparse_neighbors(fine, fine, cube, [1] * 3, [], False)
    down = torch.ops.gridkit.sparse_neighbors(fine, coarse, cell, [2] * 3, [], False)
    up = torch.ops.gridkit.sparse_invert(*down, len(fine), False)
    return {"3x3x3": same[0], "down": down[0], "up": up[0]}


def _print_row(label: str, table: Tensor) -> None:
    useful, ordered = int((table >= 0).sum()), maps.by_offsets(table)[0]
    issued = forward_rows(ordered), forward_rows(table), gradient_pairs(ordered, 64)
    print(f"{label:<44}{table.shape[1]:8,}", *(f"{count / useful:8.2f}" for count in issued))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scans.add_argument(parser)
    print(f"{'Issued over useful work':<44}{'rows':>8}  forward  unsorted  weight gradient")
    for scan in parser.parse_args().scans:
        coords = scan.coords()
        x = sparse.SparseTensor(torch.ones(len(coords), 1), coords)
        for _ in range(4):
            coarse = sparse.SumPool(2, 2)(x)
            for name, table in _tables(x.coords, coarse.coords).items():
                _print_row(f"{scan.name}, stride {x.stride[0]}, {name}", table)
            x = coarse


if __name__ == "__main__":
    main()
