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
    runs, total = tiles.gradient(columns, offsets, channels, channels, 1)[1], 0
    for run in range(runs):
        for stretch in table[:, columns * run // runs : columns * (run + 1) // runs].split(
            tiles.RUN, 1
        ):
            total += int((((stretch >= 0).sum(1) + _STAGE - 1) // _STAGE).sum()) * _STAGE
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    scans.add_argument(parser)
    print(f"{'Issued over useful work':<44}{'rows':>8}  forward  unsorted  weight gradient")
    for scan in parser.parse_args().scans:
        x = sparse.SparseTensor(torch.ones(len(coords := scan.coords()), 1), coords)
        same, down = sparse.SumPool(3, 1), sparse.SumPool(2, 2)
        for _ in range(4):
            coarse = down(x)
            fine, cube, cell = (
                x.coords,
                same.offsets.flatten().tolist(),
                down.offsets.flatten().tolist(),
            )
            halving = torch.ops.gridkit.sparse_neighbors(
                fine, coarse.coords, cell, [2] * 3, [], False
            )
            tables = (
                torch.ops.gridkit.sparse_neighbors(fine, fine, cube, [1] * 3, [], False)[0],
                halving[0],
                torch.ops.gridkit.sparse_invert(*halving, len(fine), False)[0],
            )
            for name, table in zip(("3x3x3", "down", "up"), tables, strict=True):
                useful, ordered = int((table >= 0).sum()), maps.by_offsets(table)[0]
                counts = forward_rows(ordered), forward_rows(table), gradient_pairs(ordered, 64)
                label = f"{scan.name}, stride {x.stride[0]}, {name}"
                print(f"{label:<44}{table.shape[1]:8,}", *(f"{n / useful:8.2f}" for n in counts))
            x = coarse


if __name__ == "__main__":
    main()
