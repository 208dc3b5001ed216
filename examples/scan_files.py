"""Reads the points of a scan from .npy, KITTI's or nuScenes' .bin, PLY, PCD, LAS or LAZ."""

import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def _library(name: str, requirement: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise SystemExit(f"This kind of file needs {name}: pip install '{requirement}'") from None


def _bin(path: Path) -> ArrayLike:
    """Bare float32 rows. KITTI's have x, y, z and intensity, and nuScenes adds the ring."""
    columns = 5 if path.name.lower().endswith(".pcd.bin") else 4
    if path.stat().st_size % (4 * columns):
        raise ValueError(f"its size is no multiple of {columns} float32 values")
    print(f"Reading {path.name} as rows of {columns} float32 values: a .bin does not state them.")
    return np.fromfile(path, "<f4").reshape(-1, columns)


def _ply(path: Path) -> ArrayLike:
    ply = _library("trimesh.exchange.ply", "trimesh")
    with path.open("rb") as file:
        # As stored: a mesh's vertices would otherwise be repeated for its textures.
        loaded = ply.load_ply(file, fix_texture=False, skip_materials=True)
    vertices: ArrayLike = loaded.get("vertices", np.empty((0, 3)))
    return vertices


def _pcd(path: Path) -> ArrayLike:
    cloud = _library("pypcd4", "pypcd4").PointCloud.from_path(path)
    points: np.ndarray = cloud.numpy(("x", "y", "z"))
    if len(points) != cloud.points:
        raise ValueError(f"it has {len(points):,} of its {cloud.points:,} points")
    return points


def _las(path: Path) -> ArrayLike:
    with _library("laspy", "laspy[lazrs]").open(path) as file:
        stated = file.header.point_count
        points: np.ndarray = file.read().xyz
    if len(points) != stated:
        raise ValueError(f"it has {len(points):,} of its {stated:,} points")
    return points


_READERS: dict[str, Callable[[Path], ArrayLike]] = {
    ".npy": np.load,
    ".bin": _bin,
    ".ply": _ply,
    ".pcd": _pcd,
    ".las": _las,
    ".laz": _las,
}
KINDS = ", ".join(_READERS)


def load(path: Path) -> Tensor:
    """The finite xyz, centred. Further columns, such as intensity, are left aside."""
    kind = path.suffix.lower()
    if kind not in _READERS:
        raise SystemExit(
            f"{path}: expected one of {KINDS}.\nConvert it, or save it with numpy.save."
        )
    expected = f"{path}: expected a {kind} file with points of shape [N, 3]"
    try:
        array = np.asarray(_READERS[kind](path), dtype=np.float64)
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise SystemExit(f"{expected}, but: {error}\nCheck the path, or export it again.") from None
    if (
        array.ndim != 2
        or array.shape[1] < 3
        or (kind == ".npy" and len(array) == 3 < array.shape[1])
    ):
        raise SystemExit(f"{expected}, found {list(array.shape)}.\nReshape or transpose it.")
    points = torch.from_numpy(array[:, :3])
    finite = points.isfinite().all(1)
    if not finite.any():
        raise SystemExit(f"{expected}, found no finite point.")
    if not finite.all():
        print(f"Left out {int((~finite).sum()):,} points that are not finite.")
    # Centred in float64, as surveys lie too far from the origin for float32.
    return (points[finite] - points[finite].mean(0)).float()
