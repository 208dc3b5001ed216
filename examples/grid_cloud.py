"""Grids a point cloud, turns the grid back into points, and draws both."""

import argparse
from pathlib import Path

import clouds
import scan_files
import torch

import gridkit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cloud", nargs="?", type=Path, help=f"a scan: {scan_files.KINDS}")
    parser.add_argument("--scale", type=int, default=64, help="vertices on each axis (64)")
    parser.add_argument("--output", type=Path, default=Path("grid_cloud.png"))
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    if args.scale < 4:
        parser.error(f"expected a --scale of 4 or more, found {args.scale}")
    torch.manual_seed(0)
    cloud = (scan_files.load(args.cloud) if args.cloud else clouds.ring(5000)).to(args.device)

    # The last vertex is at 1 - 2 / scale, and a share beyond it would be dropped. The small shift
    # keeps a point at the centre from being read as padding.
    low, high = cloud.aminmax(dim=0)
    unit = (cloud - (low + high) / 2) / (high - low).max().clamp(min=1e-30) * 2
    points = unit * (1 - 3 / args.scale) - 0.5 / args.scale

    grid = gridkit.gridding(points[None], args.scale)
    cells = gridkit.gridding_reverse(grid)[0]
    restored = cells[cells.any(1)]

    mass = float(grid.sum(dtype=torch.float64))
    print(f"{len(points):,} points on a grid of {args.scale}^3, on {clouds.name_of(points.device)}")
    print(f"Mass kept: {mass:,.3f} of {len(points):,} ({mass / len(points):.4%})")
    print(
        f"{int(grid.count_nonzero()):,} vertices hold it, and reverse to {len(restored):,} points"
    )
    blue, orange = torch.tensor([[50, 120, 230]]), torch.tensor([[245, 130, 30]])
    clouds.draw(args.output, [(points, blue), (restored, orange)])
    print(f"Saved {args.output}: the input on the left, the reversed grid on the right")


if __name__ == "__main__":
    main()
