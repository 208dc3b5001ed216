"""The operators that put points into cells, and find the sites around them."""

import itertools
import math

import onnx_ir as ir
import torch

from gridkit.sparse._onnx.exporter import translates
from gridkit.sparse._onnx.graph import (
    DOUBLE,
    FLOAT,
    INT64,
    Array,
    Size,
    checked,
    concat,
    full,
    op,
    where,
)
from gridkit.sparse._onnx.levels import distinct
from gridkit.sparse._onnx.maps import find
from gridkit.sparse._onnx.sites import Columns, checked_items, coords_of, with_inputs_checked
from gridkit.sparse._ops.voxels import resolved_cells

_FLOATS = {
    ir.DataType.FLOAT16: torch.float16,
    ir.DataType.BFLOAT16: torch.bfloat16,
    FLOAT: torch.float32,
    DOUBLE: torch.float64,
}


def _checked_sizes(name: str, sizes: Array) -> Array:
    is_right = (sizes > 0) & (sizes < math.inf)
    return checked(sizes, is_right, f"{name} expected a finite voxel_size above 0")


def _cells(
    name: str, points: Array, sizes: Array, batch: Array | None, clouds: Size | None
) -> Columns:
    lines = points.widened().transpose()
    floors = op("Floor", lines / _checked_sizes(name, sizes).to(lines.dtype).unsqueeze(1))
    limit = resolved_cells(_FLOATS[points.dtype])
    message = f"{name} expected finite points within {limit:,} cells of the origin"
    cells = checked(floors.to(INT64), floors.within(-limit, limit), message)
    items = checked_items(name, full([points.size()], 0) if batch is None else batch, clouds)
    items = with_inputs_checked(items, points.value.graph)
    return [items, *(cells.take(axis) for axis in range(points.shape[1]))]


@translates("sparse_cell_size")
def _cell_size(sizes: Array, dtype: ir.DataType, device: str, where: str) -> Array:
    return _checked_sizes(where, sizes).to(dtype)


@translates("sparse_quantize")
def _quantize(points: Array, sizes: Array, batch: Array | None, where: str) -> Array:
    return coords_of(_cells(where, points, sizes, batch, None))


@translates("sparse_voxels")
def _voxels(
    points: Array, sizes: Array, batch: Array | None, clouds: Size | None
) -> tuple[Array, Array, Array]:
    return distinct(_cells("voxelize", points, sizes, batch, clouds))


@translates("sparse_corners")
def _corners(sites: Array, cells: Array, positions: Array, normalizes: bool) -> tuple[Array, Array]:
    corners = list(itertools.product((0, 1), repeat=positions.shape[1]))
    rows = find(sites, cells, [step for corner in corners for step in corner])
    weights = (rows >= 0).to(positions.dtype)
    uppers = (positions - op("Floor", positions)).transpose()
    for axis, steps in enumerate(zip(*corners, strict=True)):
        upper = uppers.between(axis, axis + 1)
        weights = weights * op("Gather", concat([op("Neg", upper) + 1, upper]), steps)
    if normalizes:
        total = weights.sum(0, keep=True)
        weights = weights / where(total > 0, total, 1)
    return rows.transpose(), weights.transpose()
