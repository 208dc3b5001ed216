"""Values at points onto a grid: the adjoint of grid_sample."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gridkit.grid._common import fixed_order, room_for_crowds
from gridkit.native import arguments, library, memory
from gridkit.native.launch import launch


def _shape(points: Tensor, values: Tensor, size: Sequence[int]) -> tuple[int, ...]:
    arguments.floats("splat", "points", points, "B", "N", 3)
    arguments.floats("splat", "values", values, *points.shape[:2], "C")
    arguments.same_device("splat", points=points, values=values)
    return values.shape[0], values.shape[2], *size


def _kernel_inputs(points: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Neither is rounded: float64 on one side makes the whole computation float64."""
    if points.dtype == torch.float64:
        return points, values.double()
    return points.to(memory.wide(values.dtype)), values


def _forward(points: Tensor, values: Tensor, size: list[int], align_corners: bool) -> Tensor:
    shape, dtype = _shape(points, values, size), values.dtype
    points, values = _kernel_inputs(points, values)
    grid = memory.empty("splat", shape, points)
    depth, height, width = size
    keys, order = fixed_order(
        "splat_keys", points, depth=depth, height=height, width=width, align_corners=align_corners
    )
    launch(
        "splat_forward",
        points=points,
        values=values,
        align_corners=align_corners,
        keys=keys,
        order=order,
        crowds=room_for_crowds("splat", points, grid),
        grid=grid,
    )
    return memory.converted("splat", grid, dtype)


def _gradient(
    points: Tensor, values: Tensor, grad_grid: Tensor, align_corners: bool
) -> tuple[Tensor, Tensor]:
    arguments.floats("splat", "the gradient", grad_grid, *_shape(points, values, ()), "D", "H", "W")
    wide_points, wide_values = _kernel_inputs(points, values)
    grad_points = memory.empty("splat", points.shape, wide_points)
    grad_values = memory.empty("splat", values.shape, wide_values)
    grad_grid = grad_grid.to(grad_values.dtype)
    launch(
        "splat_backward",
        points=wide_points,
        values=wide_values,
        align_corners=align_corners,
        grad_grid=grad_grid,
        grad_points=grad_points,
        grad_values=grad_values,
    )
    return grad_points.to(points.dtype), grad_values.to(values.dtype)


def _backward(ctx: Any, grad_grid: Tensor) -> tuple[Tensor | None, ...]:
    _size, align_corners = ctx.options
    gradients = torch.ops.gridkit.splat_backward(*ctx.saved_tensors, grad_grid, align_corners)
    return *gradients, None, None


library.define(
    "splat(Tensor points, Tensor values, SymInt[3] size, bool align_corners) -> Tensor",
    _forward,
    lambda points, values, size, aligned: values.new_empty(_shape(points, values, size)),
    _backward,
    library.save_tensors,
)
library.define(
    "splat_backward(Tensor points, Tensor values, Tensor grad_grid, bool align_corners) "
    "-> (Tensor, Tensor)",
    _gradient,
    lambda points, values, *_: (points.new_empty(points.shape), values.new_empty(values.shape)),
)


def splat(
    points: Tensor, values: Tensor, size: int | Sequence[int], align_corners: bool = False
) -> Tensor:
    """Adds each point's values to the 8 cells around it, with trilinear weights.

    It is the adjoint of `torch.nn.functional.grid_sample` with zero padding. What falls outside the
    grid is dropped, as is a point that is not finite. Gradients reach points and values.

    Args:
        points: `[B, N, 3]`. The grid spans [-1, 1], with x along W and z along D. Zero rows are
            ordinary points.
        values: `[B, N, C]`.
        size: `(D, H, W)`, or one integer.
        align_corners: As in `grid_sample`.

    Returns:
        The grid `[B, C, D, H, W]`.

    Examples:
        >>> gridkit.splat(torch.zeros(1, 1, 3), torch.tensor([[[8.0]]]), size=2).flatten()
        tensor([1., 1., 1., 1., 1., 1., 1., 1.])
    """
    arguments.tensor("splat", "points", points)
    arguments.tensor("splat", "values", values)
    sides = arguments.integers("splat", "size", size, 3)
    grid: Tensor = torch.ops.gridkit.splat(points, values, sides, align_corners)
    return grid


class Splat(torch.nn.Module):
    """`splat` as a module.

    Args:
        size: `(D, H, W)`, or one integer.
        align_corners: As in `grid_sample`.

    Returns:
        When called on points `[B, N, 3]` and values `[B, N, C]`, the grid `[B, C, D, H, W]`.

    Examples:
        >>> gridkit.Splat((2, 3, 4))(torch.rand(1, 9, 3), torch.rand(1, 9, 5)).shape
        torch.Size([1, 5, 2, 3, 4])
    """

    def __init__(self, size: int | Sequence[int], align_corners: bool = False) -> None:
        super().__init__()
        self.size = arguments.integers("Splat", "size", size, 3)
        self.align_corners = align_corners

    def forward(self, points: Tensor, values: Tensor) -> Tensor:
        return splat(points, values, self.size, self.align_corners)

    def extra_repr(self) -> str:
        return f"size={self.size}, align_corners={self.align_corners}"
