"""Features at points. A point's coordinates count cells, and cell i reaches from i to i + 1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gridkit.compat._flexgemm.inputs import OnlyApply, check_rows, checked_shape, checked_sites
from gridkit.native import arguments, memory
from gridkit.sparse import engine
from gridkit.sparse.engine import Sites

_MODES = ("nearest", "trilinear")
_LEAST_TOTAL = 1e-12  # FlexGEMM divides a point's weights by their sum, or at least by this.
_OUTSIDE = -2  # No site is within reach of this coordinate.


def _nearest(feats: Tensor, sites: Sites, items: Tensor, points: Tensor) -> Tensor:
    """FlexGEMM rounds towards zero, so cell 0 also has the points between -1 and 0."""
    cells = torch.cat([items[:, None], points.int()], 1)
    return engine.take_rows(feats, engine.find_rows(sites, cells), narrows=True)


def _trilinear(where: str, feats: Tensor, sites: Sites, items: Tensor, points: Tensor) -> Tensor:
    """In float32 or float64."""
    # A channel of ones gives the sum of the weights of the corners that exist.
    padded = torch.nn.functional.pad(feats.to(memory.wide(feats.dtype)), (0, 1), value=1)
    sums = engine.interpolate(where, engine.as_native(padded, sites), points - 0.5, items, False)
    return sums[:, :-1] / sums[:, -1:].clamp(min=_LEAST_TOTAL)


def _sampled(
    where: str, feats: Tensor, coords: Tensor, shape: Sequence[int], grid: Tensor, mode: str
) -> Tensor:
    if mode not in _MODES:
        raise ValueError(f"{where}: expected a mode among {_MODES}, found {mode!r}.")
    check_rows(where, feats, coords)
    arguments.floats(where, "grid", grid, "B", "L", 3)
    arguments.same_device(where, feats=feats, grid=grid)
    _, sides = checked_shape(where, shape)
    sites = checked_sites(where, "coords", coords, sides)

    clouds, count, _ = grid.shape
    items = torch.arange(clouds, dtype=torch.int32, device=grid.device)
    items = items[:, None].expand(clouds, count).flatten()
    # A renderer's background may lie anywhere, and must give zeros instead of an overflow.
    beyond = torch.sym_max(sides[0], torch.sym_max(sides[1], sides[2])) + 1
    points = grid.flatten(0, 1).to(memory.wide(grid.dtype))
    points = points.nan_to_num(_OUTSIDE).clamp(_OUTSIDE, beyond)
    if mode == "nearest":
        out = _nearest(feats, sites, items, points)
    else:
        out = _trilinear(where, feats, sites, items, points)
    return out.reshape(clouds, count, feats.shape[1])


def grid_sample_3d(
    feats: Tensor, coords: Tensor, shape: Sequence[int], grid: Tensor, mode: str = "trilinear"
) -> Tensor:
    """`[B, L, C]` for a grid `[B, L, 3]`, which gets no gradient."""
    arguments.tensor("grid_sample_3d", "grid", grid)
    return _sampled("grid_sample_3d", feats, coords, shape, grid.detach(), mode).to(feats.dtype)


def grid_sample_3d_torch(
    feats: Tensor, coords: Tensor, shape: Sequence[int], grid: Tensor, mode: str = "trilinear"
) -> Tensor:
    """Here "trilinear" gives the grid a gradient, and its result has 32 bits or more."""
    arguments.tensor("grid_sample_3d_torch", "grid", grid)
    return _sampled("grid_sample_3d_torch", feats, coords, shape, grid, mode)


class GridSample3dFunction(metaclass=OnlyApply):
    apply = staticmethod(grid_sample_3d)
