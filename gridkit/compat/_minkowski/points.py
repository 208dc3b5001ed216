"""The cells in which continuous coordinates lie, and the sites around them."""

import itertools

import torch
from torch import Tensor

from gridkit.compat._rounding import check_resolved
from gridkit.native import arguments, memory
from gridkit.sparse import engine
from gridkit.sparse.engine import Integers, Sites


def floored(where: str, coordinates: Tensor) -> Tensor:
    arguments.tensor(where, "coordinates", coordinates)
    if not coordinates.is_floating_point():
        return coordinates
    distances = coordinates.detach().abs()
    is_resolved = distances <= engine.resolved_cells(coordinates.dtype)
    if torch.compiler.is_compiling():
        wrong = ~(distances < 2**31 if coordinates.dtype == torch.float64 else is_resolved)
        expected = f"{where}: expected finite coordinates that their dtype resolves into cells"
        coordinates = engine.unless(wrong, coordinates.detach(), expected, str)
    elif not is_resolved.all():
        if not (distances < 2**31).all():
            raise ValueError(
                f"{where}: expected finite coordinates within int32, found "
                f"{coordinates[~(distances < 2**31)][0].item()}.\nDrop such points."
            )
        check_resolved(where, coordinates.dtype, float(distances.max()))
    return coordinates.detach().floor().int()


def column_scales(stride: Integers, like: Tensor) -> Tensor:
    """The size of a cell in each column, the batch index too. The origin's stride is 0."""
    return engine.integers([1, *(max(step, 1) for step in stride)], like)


def cells_of(where: str, coordinates: Tensor, stride: Integers) -> Tensor:
    cells = floored(where, coordinates)
    return cells.div(column_scales(stride, cells), rounding_mode="floor").int()


def corner_steps(cells: Tensor) -> Tensor:
    """`[2^D, 1 + D]`, from a cell to each of its corners, with the last axis the fastest."""
    columns = cells.shape[1]
    steps = itertools.product([0], *[(0, 1)] * (columns - 1))
    return engine.integers(list(itertools.chain(*steps)), cells).int().view(-1, columns)


def linear_weights(where: str, sites: Sites, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The site's row, the point's row and the weight, for each corner of a point that is a site."""
    arguments.tensor(where, "the coordinates", points)
    arguments.shaped(where, "coordinates", points, "N", 1 + len(sites.stride))
    points = points.detach().to(torch.promote_types(points.dtype, torch.float32))
    scales = [1, *(max(step, 1) for step in sites.stride)]
    position = points / memory.constant(scales, points.dtype, points.device)
    cells = floored(where, position).int()
    steps = corner_steps(cells)
    corners = steps[:, None] + cells
    rows = engine.find_rows(sites, corners.flatten(0, 1)).view(len(steps), points.shape[0])
    corner, point_rows = (rows >= 0).nonzero().unbind(1)
    upper = (position - cells)[point_rows, 1:]
    # The dtype is given, as autocast would otherwise choose it on a GPU.
    weights = torch.where(steps[corner, 1:] == 1, upper, 1 - upper).prod(1, dtype=points.dtype)
    return rows[corner, point_rows].int(), point_rows.int(), weights
