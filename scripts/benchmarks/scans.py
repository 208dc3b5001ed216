"""The clouds that the measuring scripts take."""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gridkit import sparse


@dataclass(frozen=True)
class Scan:
    path: Path | None = None
    voxel: float | None = None

    @property
    def name(self) -> str:
        return (self.path.stem if self.path else "ball") + (
            f":{self.voxel:g}" if self.voxel else ""
        )

    def points(self) -> Tensor:
        if self.path is None:  # The surface of a ball, as scans are surfaces.
            noise = torch.randn(100_000, 3, generator=torch.Generator().manual_seed(0))
            return torch.nn.functional.normalize(noise, dim=1)
        points = np.load(self.path)[:, :3]
        points = points[np.isfinite(points).all(1)]
        # A survey's coordinates are too large for float32.
        far = np.abs(points).max() > 1e4
        return torch.from_numpy((points - points.min(0) if far else points).astype(np.float32))

    def voxel_size(self) -> float:
        return self.voxel or _usual_voxel(self.points())

    def coords(self) -> Tensor:
        """In the scan's order, and not negative, as spconv needs."""
        coords = sparse.voxelize(self.points(), self.voxel_size())[0].coords
        return coords - coords.amin(0)


def _usual_voxel(cloud: Tensor) -> float:
    """The smallest of some usual sizes at which a voxel has about 4 neighbours on average."""
    for size in (0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5):
        if sparse.SumPool(3, 1)(sparse.voxelize(cloud, size)[0]).features.mean() >= 4.5:
            break
    return size


def _parse(text: str) -> Scan:
    path, voxel = (text, "") if Path(text).is_file() else text.rpartition(":")[::2]
    try:
        shape, size = np.load(path or text, mmap_mode="r").shape, float(voxel) if voxel else None
    except (OSError, ValueError, AttributeError, EOFError) as error:
        raise argparse.ArgumentTypeError(
            f"expected FILE.npy[:VOXEL], found {text}: {error}"
        ) from None
    if len(shape) != 2 or shape[0] == 0 or shape[1] < 3 or not (size is None or size > 0):
        found = f"{list(shape)} and {size}"
        raise argparse.ArgumentTypeError(
            f"expected points [N, 3] and a voxel above 0, found {found}"
        )
    return Scan(Path(path), size)


def add_argument(parser: argparse.ArgumentParser) -> None:
    text = "point clouds, each with a voxel size if wanted (default: the surface of a ball)"
    parser.add_argument(
        "scans", nargs="*", type=_parse, default=[Scan()], metavar="SCAN.npy[:VOXEL]", help=text
    )
