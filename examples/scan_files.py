"""Reads the points of a scan from .npy, KITTI's or nuScenes' .bin, PLY, PCD, LAS or LAZ."""

import importlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

import numpy as np
import scan_tables
import torch
from numpy.typing import ArrayLike
from torch import Tensor


def _library(name: str, requirement: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise SystemExit(f"This kind of file needs {name}: pip install '{requirement}'") from None


def _npy(path: Path) -> ArrayLike:
    array: np.ndarray = np.load(path)
    # [4, N] would otherwise pass for four points with many further columns.
    if array.ndim != 2 or array.shape[1] < 3 or array.shape[1] > max(len(array), 3):
        raise SystemExit(
            f"{path}: expected a .npy file with a row for each point, as [N, 3], found "
            f"{list(array.shape)}.\nReshape or transpose it."
        )
    return array[:, :3].astype(np.float64, casting="same_kind")


def _check_row_length(values: np.ndarray, columns: int) -> None:
    """A value is most like the one a row further on, so rows of another length show."""
    sample = values[:100_000]
    ranks = np.searchsorted(np.sort(sample), sample)  # Time stamps would dwarf the coordinates.
    steps = {n: np.abs(ranks[n:] - ranks[:-n]).mean() for n in range(3, 8)}
    likeliest = min(steps, key=steps.__getitem__)
    if steps[likeliest] < 0.8 * steps[columns]:
        raise ValueError(f"its values repeat as in rows of {likeliest}, not {columns}")


def _bin(path: Path) -> ArrayLike:
    """Bare float32 rows. KITTI's have x, y, z and intensity, and nuScenes adds the ring."""
    columns = 5 if path.name.lower().endswith(".pcd.bin") else 4
    if path.stat().st_size % (4 * columns):
        raise ValueError(f"its size is no multiple of {columns} float32 values")
    rows = np.fromfile(path, "<f4").reshape(-1, columns)
    if len(rows) >= 40:  # Fewer can look like other rows by chance.
        _check_row_length(rows.ravel(), columns)
    # Rows of another length or type also put coordinates into the columns after z.
    if (rows[:, 3:] < 0).any():
        raise ValueError(f"as rows of {columns} float32 values, it has negative intensities")
    print(f"Reading {path.name} as rows of {columns} float32 values: a .bin does not state them.")
    return rows[:, :3]


def _ply(path: Path) -> ArrayLike:
    with path.open("rb") as file:
        return scan_tables.read_ply(file)


def _decompress_lzf(packed: bytes, size: int) -> bytes | None:
    unpacked: bytes | None = _library("lzf", "python-neo-lzf").decompress(packed, size)
    return unpacked


def _pcd(path: Path) -> ArrayLike:
    with path.open("rb") as file:
        return scan_tables.read_pcd(file, _decompress_lzf)


def _las(path: Path) -> ArrayLike:
    with _library("laspy", "laspy[lazrs]").open(path) as file:
        stated = file.header.point_count
        points: np.ndarray = file.read().xyz
    if len(points) != stated:
        raise ValueError(f"it has {len(points):,} of its {stated:,} points")
    return points


_READERS: dict[str, Callable[[Path], ArrayLike]] = {
    ".npy": _npy,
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
        advice = "Check the path, export it again, or save its x, y and z with numpy.save."
        raise SystemExit(f"{expected}, but: {error}\n{advice}") from None
    points = torch.from_numpy(array)
    finite = points.isfinite().all(1)
    if not finite.any():
        raise SystemExit(f"{expected}, found no finite point.")
    if not finite.all():
        print(f"Left out {int((~finite).sum()):,} points that are not finite.")
    # Centred in float64, as surveys lie too far from the origin for float32.
    return (points[finite] - points[finite].mean(0)).float()
