"""Quantising and collation, which run in datasets and on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gridkit.compat._rounding import check_resolved
from gridkit.compat._torchsparse.tensor import Sparse, check_sparse


def ravel_hash(x: Any) -> Any:
    """A number for each row of integers, which sorts as the rows do."""
    cells = np.asarray(x).astype(np.int64)
    if cells.ndim != 2:
        raise ValueError(f"ravel_hash: expected an array [N, D], found {list(cells.shape)}.")
    if not len(cells):
        return np.zeros(0, np.uint64)
    cells -= cells.min(0)
    sides = cells.max(0) + 1
    if np.prod(sides, dtype=np.float64) >= 2**63:
        raise ValueError(
            f"sparse_quantize: expected a box of fewer than 2^63 voxels, found {sides.tolist()}.\n"
            "Use larger voxels, or drop the points that are far from the rest."
        )
    return np.asarray(np.ravel_multi_index(tuple(cells.T), sides), np.uint64)


def _quantize(
    coords: Any, voxel_size: Any, return_index: bool, return_inverse: bool, from_zero: bool
) -> Any:
    points, size = np.asarray(coords), np.asarray(voxel_size)
    if points.ndim != 2 or points.shape[1] != 3:
        raise ValueError(f"sparse_quantize: expected coords [N, 3], found {list(points.shape)}.")
    if size.shape not in ((), (3,)) or not (size > 0).all():
        raise ValueError(
            f"sparse_quantize: expected one or three voxel sizes above 0, found {voxel_size!r}."
        )
    # Three sizes make NumPy divide float32 points in float64, as it does for TorchSparse.
    floors = np.floor(points / np.broadcast_to(size, 3))
    if not (fits := (np.abs(floors) < 2**30).all(1)).all():
        raise ValueError(
            "sparse_quantize: expected finite points within 2^30 voxels of the origin, found "
            f"{points[fits.argmin()].tolist()} in row {fits.argmin()}.\nDrop such points."
        )
    if points.dtype in (np.float16, np.float32):
        check_resolved(
            "sparse_quantize", getattr(torch, points.dtype.name), abs(floors).max(initial=0)
        )
    cells = floors.astype(np.int32)
    if from_zero and len(cells):
        cells -= cells.min(0)
    _, firsts, inverse = np.unique(ravel_hash(cells), return_index=True, return_inverse=True)
    extras = [rows for rows, asked in ((firsts, return_index), (inverse, return_inverse)) if asked]
    return [cells[firsts], *extras] if extras else cells[firsts]


def sparse_quantize(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """The voxels sorted by x, y, z; then each one's first point; then each point's voxel."""
    return _quantize(coords, voxel_size, return_index, return_inverse, from_zero=False)


def sparse_quantize_from_zero(
    coords: Any, voxel_size: Any = 1, *, return_index: bool = False, return_inverse: bool = False
) -> Any:
    """1.4's sparse_quantize, which also moves the voxels so that each axis starts at 0."""
    return _quantize(coords, voxel_size, return_index, return_inverse, from_zero=True)


def _as_tensor(value: Any) -> Any:
    # A copy, as torch takes neither negative strides nor arrays that are read-only.
    return torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value


def sparse_collate(inputs: Sequence[Sparse]) -> Sparse:
    """Joins clouds, and adds the batch index where their version has it."""
    where = "sparse_collate"
    if not len(inputs):
        raise ValueError(f"{where}: expected one or more sparse tensors, found none.")
    coords = []
    for item, x in enumerate(inputs):
        check_sparse(where, x)
        x.feats, x.coords = _as_tensor(x.feats), _as_tensor(x.coords)
        if not all(isinstance(part, torch.Tensor) for part in (x.feats, x.coords)):
            raise TypeError(
                f"{where}: expected arrays or tensors, found {type(x.feats).__name__} and "
                f"{type(x.coords).__name__} in item {item}.\nConvert them with numpy.asarray."
            )
        if x.coords.dim() != 2 or x.stride != inputs[0].stride:
            raise ValueError(
                f"{where}: expected coords [N, D] with the stride {inputs[0].stride}, found "
                f"{list(x.coords.shape)} with {x.stride} in item {item}."
            )
        index = x.coords.new_full((len(x.coords), 1), item, dtype=torch.int32)
        coords.append(torch.cat([x.coords, index] if x._BATCH_IS_LAST else [index, x.coords], 1))
    feats = torch.cat([x.feats for x in inputs])
    return inputs[0]._fresh(feats, torch.cat(coords), inputs[0].stride)


def _collated(values: list[Any]) -> Any:
    if isinstance(values[0], (np.ndarray, torch.Tensor)):
        return torch.stack([_as_tensor(value) for value in values])
    return sparse_collate(values) if isinstance(values[0], Sparse) else sparse_collate_fn(values)


def sparse_collate_fn(inputs: Sequence[Any]) -> Any:
    """Collates the entries of samples that are dicts, and returns other samples as they are."""
    if not isinstance(inputs[0], dict):
        return inputs
    return {name: _collated([sample[name] for sample in inputs]) for name in inputs[0]}
