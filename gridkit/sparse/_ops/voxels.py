"""Operators that put points into cells, and find the sites around them."""

import itertools
import math

import torch
from torch import Tensor

from gridkit.native import library, memory
from gridkit.native.launch import launch
from gridkit.sparse._ops import levels
from gridkit.sparse._ops.maps import neighbor_table
from gridkit.sparse._ops.sites import COORDINATE_LIMIT, axes_of, new_verdict


def _listed(sizes: Tensor, where: str) -> list[float]:
    if sizes.dim() != 1:
        raise ValueError(f"{where}: expected a size for each axis, found {list(sizes.shape)}.")
    values: list[float] = sizes.tolist()
    if not all(0 < size < math.inf for size in values):
        raise ValueError(f"{where}: expected a finite voxel_size above 0, found {values}.")
    return values


# The sizes come as a tensor on the CPU: a compiled graph could take a float only as a constant.
library.define(
    "sparse_cell_size(Tensor sizes, ScalarType dtype, Device device, str where) -> Tensor",
    lambda sizes, dtype, device, where: memory.constant(_listed(sizes, where), dtype, device),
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


def cells_of(
    points: Tensor,
    sizes: Tensor,
    batch: Tensor | None,
    where: str,
    verdict: Tensor,
    clouds: int | None = None,
) -> Tensor:
    listed = _listed(sizes, where)
    coords = memory.empty(where, [len(points), 1 + len(listed)], points, torch.int32)
    launch(
        "quantize",
        points=points,
        sizes=listed,
        batch=batch,
        last_item=COORDINATE_LIMIT if clouds is None else clouds - 1,
        limit=resolved_cells(points.dtype),
        coords=coords,
        verdict=verdict,
    )
    return coords


@library.cacheable
def _quantize(points: Tensor, sizes: Tensor, batch: Tensor | None, where: str) -> Tensor:
    coords = cells_of(points, sizes, batch, where, verdict := new_verdict(points))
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


def _cells_fake(points: Tensor, sizes: Tensor, *_: object) -> Tensor:
    return points.new_empty(points.shape[0], 1 + sizes.shape[0], dtype=torch.int32)


sparse_quantize = library.define(
    "sparse_quantize(Tensor points, Tensor sizes, Tensor? batch, str where) -> Tensor",
    _quantize,
    _cells_fake,
    waits=True,
    reads_host=True,
)


def _voxels(
    points: Tensor, sizes: Tensor, batch: Tensor | None, clouds: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    """What `sparse_distinct` gives for the points' cells, with one wait."""
    name = "voxelize"
    verdicts = memory.empty(name, [2, 2], points, torch.int64)
    cells = cells_of(points, sizes, batch, name, verdicts[0], clouds)
    rows = memory.empty(name, cells.shape[:1], cells, torch.int64)
    firsts = memory.empty(name, cells.shape[:1], cells, torch.int64)
    sites = levels.find_sites(
        cells, levels.Reach.of_itself(cells), verdicts[1], rows=rows, firsts=firsts
    )
    wrong, (_, count) = verdicts.tolist()
    if max(wrong) >= 0:
        _quantize(points, sizes, batch, name)  # It raises for all but the number of clouds.
        row = wrong[1]
        raise ValueError(
            f"{name}: expected batch indices below the batch_size of {clouds}, found "
            f"{0 if batch is None else int(batch[row])} for point {row}.\n"
            "Give a larger batch_size, or none."
        )
    return levels.trimmed(sites, count), rows, firsts.resize_(count)


sparse_voxels = library.define(
    "sparse_voxels(Tensor points, Tensor sizes, Tensor? batch, SymInt? clouds) "
    "-> (Tensor, Tensor, Tensor)",
    _voxels,
    lambda points, sizes, *_: levels.distinct_fake(_cells_fake(points, sizes)),
    waits=True,
    reads_host=True,
    cached=True,
)


def _corners(
    sites: Tensor, cells: Tensor, positions: Tensor, normalizes: bool
) -> tuple[Tensor, Tensor]:
    """The rows `[N, 2^D]` of the sites at the corners of each cell or -1, and their weights."""
    axes = axes_of(sites)
    corners = [step for corner in itertools.product((0, 1), repeat=axes) for step in corner]
    table = neighbor_table(sites, cells, corners, [1] * axes)
    rows = memory.empty("devoxelize", [len(cells), 2**axes], cells, torch.int64)
    weights = memory.empty("devoxelize", rows.shape, positions)
    launch(
        "corner_weights",
        positions=positions,
        table=table,
        normalizes=normalizes,
        rows=rows,
        weights=weights,
    )
    return rows, weights


sparse_corners = library.define(
    "sparse_corners(Tensor sites, Tensor cells, Tensor positions, bool normalizes) "
    "-> (Tensor, Tensor)",
    _corners,
    lambda sites, cells, positions, _: (
        cells.new_empty(cells.shape[0], 2 ** axes_of(sites), dtype=torch.int64),
        positions.new_empty(cells.shape[0], 2 ** axes_of(sites)),
    ),
)
