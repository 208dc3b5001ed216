"""A grid of weights back to points."""

from typing import Any

import torch
from torch import Tensor

from gridkit.grid._common import cube_side
from gridkit.native import arguments, library, memory
from gridkit.native.launch import launch

_NAME = "gridding_reverse"


def _shape(grid: Tensor) -> tuple[int, ...]:
    side = cube_side(_NAME, "grid", grid, "B")
    return grid.shape[0], side * side * side, 3


def _forward(grid: Tensor) -> Tensor:
    points = memory.empty(_NAME, _shape(grid), grid)
    launch("reverse_forward", grid=grid, points=points)
    return points


def _gradient(grid: Tensor, grad_points: Tensor) -> Tensor:
    arguments.floats(_NAME, "the gradient", grad_points, *_shape(grid))
    grad_grid = memory.empty(_NAME, grid.shape, grid)
    launch("reverse_backward", grid=grid, grad_points=grad_points, grad_grid=grad_grid)
    return grad_grid


def _backward(ctx: Any, grad_points: Tensor) -> Any:
    return torch.ops.gridkit.gridding_reverse_backward(*ctx.saved_tensors, grad_points)


library.define(
    "gridding_reverse(Tensor grid) -> Tensor",
    _forward,
    lambda grid: grid.new_empty(_shape(grid)),
    _backward,
    library.save_tensors,
)
library.define(
    "gridding_reverse_backward(Tensor grid, Tensor grad_points) -> Tensor",
    _gradient,
    lambda grid, grad_points: grid.new_empty(grid.shape),
)


def gridding_reverse(grid: Tensor) -> Tensor:
    """Turns each cell into a point: the mean of its 8 vertices, weighted by their values.

    The cell with the vertices {x-1, x} x {y-1, y} x {z-1, z} is row `(x * S + y) * S + z`. A row is
    zero if x, y or z is 0, as there is no such cell, or if the weights sum to less than 1e-6.

    Args:
        grid: `[B, S, S, S]`, indexed by x, y, z.

    Returns:
        Points `[B, S^3, 3]` in [-1, 1].

    Examples:
        >>> gridkit.gridding_reverse(torch.ones(1, 2, 2, 2))[0, 7]
        tensor([-0.5000, -0.5000, -0.5000])
    """
    arguments.tensor(_NAME, "grid", grid)
    points: Tensor = torch.ops.gridkit.gridding_reverse(grid)
    return points


class GriddingReverse(torch.nn.Module):
    """`gridding_reverse` as a module.

    Returns:
        When called on a grid `[B, S, S, S]`, points `[B, S^3, 3]`.

    Examples:
        >>> gridkit.GriddingReverse()(torch.rand(2, 4, 4, 4)).shape
        torch.Size([2, 64, 3])
    """

    def forward(self, grid: Tensor) -> Tensor:
        return gridding_reverse(grid)
