"""Operators that put points into cells."""

import math

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.native.launch import launch
from gridkit.sparse._ops.sites import COORDINATE_LIMIT, new_verdict


def _cell_size(sizes: Tensor, dtype: torch.dtype, device: torch.device, where: str) -> Tensor:
    if sizes.dim() != 1:
        raise ValueError(f"{where}: expected a size for each axis, found {list(sizes.shape)}.")
    values = sizes.tolist()
    if not all(0 < size < math.inf for size in values):
        raise ValueError(f"{where}: expected a finite voxel_size above 0, found {values}.")
    return memory.constant(values, dtype, device)


# The sizes come as a tensor on the CPU: a compiled graph could take a float only as a constant.
library.define(
    "sparse_cell_size(Tensor sizes, ScalarType dtype, Device device, str where) -> Tensor",
    _cell_size,
    lambda sizes, dtype, device, where: torch.empty(sizes.shape, dtype=dtype, device=device),
    lambda ctx, gradient: (gradient.to("cpu", torch.float64), None, None, None),
    reads_host=True,
)


def resolved_cells(dtype: torch.dtype) -> int:
    """Beyond this many cells from the origin, a cell is less than four steps of this dtype wide."""
    return min(int(0.5 / torch.finfo(dtype).eps), COORDINATE_LIMIT)


def _rejection(where: str, points: Tensor, batch: Tensor | None, row: int) -> ValueError:
    if batch is not None and not 0 <= batch[row] <= COORDINATE_LIMIT:
        found = f"{int(batch[row])} for point {row}"
        return ValueError(f"{where}: expected batch indices from 0 to 2^30, found {found}.")
    return ValueError(
        f"{where}: expected finite points in cells from -2^30 to 2^30, but row {row}, "
        f"{tuple(points[row].tolist())}, is not.\n"
        "Drop such points, move the cloud towards the origin, or use larger voxels."
    )


def cells_of(points: Tensor, sizes: Tensor, batch: Tensor | None, verdict: Tensor) -> Tensor:
    coords = memory.empty("voxelize", [len(points), 1 + len(sizes)], points, torch.int32)
    launch(
        "quantize",
        points=points,
        sizes=sizes,
        batch=batch,
        limit=resolved_cells(points.dtype),
        coords=coords,
        verdict=verdict,
    )
    return coords


@library.cacheable
def _quantize(points: Tensor, sizes: Tensor, batch: Tensor | None, where: str) -> Tensor:
    coords = cells_of(points, sizes, batch, verdict := new_verdict(points))
    rejected, too_far = verdict.tolist()
    if rejected >= 0:
        raise _rejection(where, points, batch, rejected)
    if too_far >= 0:
        limit = resolved_cells(points.dtype)
        raise ValueError(
            f"{where}: expected points in {points.dtype} within {limit:,} cells of the origin, "
            f"beyond which it is too coarse for them, but row {too_far}, "
            f"{tuple(points[too_far].tolist())}, is not.\n"
            "Keep the points in a wider dtype, or move them to the origin before you convert them."
        )
    return coords


library.define(
    "sparse_quantize(Tensor points, Tensor sizes, Tensor? batch, str where) -> Tensor",
    _quantize,
    lambda points, sizes, *_: points.new_empty(
        points.shape[0], 1 + sizes.shape[0], dtype=torch.int32
    ),
    waits=True,
)
