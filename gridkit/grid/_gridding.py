"""Points to a grid of trilinear weights."""

from typing import Any, Literal

import torch
from torch import Tensor

from gridkit.grid._common import cube_side, fixed_order, room_for_crowds
from gridkit.native import arguments, library, memory, streams
from gridkit.native.launch import launch

OutOfRange = Literal["error", "drop"]


def _shape(points: Tensor, scale: int) -> tuple[int, ...]:
    arguments.floats("gridding", "points", points, "B", "N", 3)
    return points.shape[0], scale, scale, scale


def _out_of_range(points: Tensor, index: int) -> ValueError:
    item, point = divmod(index, points.shape[1])
    digits = 17 if points.dtype == torch.float64 else 8
    shown = tuple(float(f"{value:.{digits}g}") for value in points[item, point].tolist())
    return ValueError(
        f"gridding: point {point} of batch item {item} is {shown}, outside [-1, 1].\n"
        'Normalise the cloud, or pass out_of_range="drop".'
    )


def _forward(points: Tensor, scale: int, drop: bool) -> Tensor:
    grid = memory.empty("gridding", _shape(points, scale), points, memory.wide(points.dtype))
    if not drop and streams.capturing(points.device):
        raise ValueError(
            "gridding: the range check waits for the GPU, which a CUDA graph cannot capture.\n"
            'Pass out_of_range="drop".'
        )
    rejected = None if drop else memory.empty("gridding", [1], points, torch.int64)
    keys, order = fixed_order("gridding_keys", points, scale=scale)
    launch(
        "gridding_forward",
        points=points,
        keys=keys,
        order=order,
        crowds=room_for_crowds("gridding", points, grid),
        grid=grid,
        rejected=rejected,
    )
    if rejected is not None:
        index = int(rejected)
        if 0 <= index < points.shape[0] * points.shape[1]:
            raise _out_of_range(points, index)
    return memory.converted("gridding", grid, points.dtype)


def _gradient(points: Tensor, grad_grid: Tensor) -> Tensor:
    arguments.floats("gridding", "points", points, "B", "N", 3)
    cube_side("gridding", "the gradient", grad_grid, len(points))
    grad_points = memory.empty("gridding", points.shape, points)
    launch("gridding_backward", points=points, grad_grid=grad_grid, grad_points=grad_points)
    return grad_points


def _backward(ctx: Any, grad_grid: Tensor) -> tuple[Tensor | None, ...]:
    grad_points = torch.ops.gridkit.gridding_backward(*ctx.saved_tensors, grad_grid)
    return grad_points, *[None] * len(ctx.options)


library.define(
    "gridding(Tensor points, SymInt scale, bool drop) -> Tensor",
    _forward,
    lambda points, scale, drop: points.new_empty(_shape(points, scale)),
    _backward,
    library.save_tensors,
    waits=True,
)
# An operator of its own, because a tag cannot depend on an argument and this one never waits.
library.define(
    "gridding_dropping(Tensor points, SymInt scale) -> Tensor",
    lambda points, scale: _forward(points, scale, drop=True),
    lambda points, scale: points.new_empty(_shape(points, scale)),
    _backward,
    library.save_tensors,
)
library.define(
    "gridding_backward(Tensor points, Tensor grad_grid) -> Tensor",
    _gradient,
    lambda points, grad_grid: points.new_empty(points.shape),
)


def _drops(out_of_range: str) -> bool:
    if out_of_range not in ("error", "drop"):
        raise ValueError(
            f'gridding: expected out_of_range "error" or "drop", found {out_of_range!r}.'
        )
    return out_of_range == "drop"


def gridding(points: Tensor, scale: int, out_of_range: OutOfRange = "error") -> Tensor:
    """Spreads points over a cubic grid, with trilinear weights.

    A point `p` sits at `(p + 1) * S / 2` among the vertices 0 to S - 1, and adds its weights to the
    8 around it. The last vertex is at `1 - 2 / S`, and a share beyond it is dropped. A point that
    lies exactly on a vertex gets the gradient of the cell on the side of larger coordinates.

    Unlike GRNet, it keeps points with `x + y + z == 0`, never writes past a row, and takes odd
    scales.

    Args:
        points: `[B, N, 3]`, in [-1, 1]. All-zero rows are padding.
        scale: S, the number of vertices along each side.
        out_of_range: "error" checks the points, which waits for the GPU. "drop" skips those that
            are outside the range or not finite, and does not wait, as CUDA graphs require.

    Returns:
        The grid `[B, S, S, S]`, indexed by x, y, z.

    Raises:
        ValueError: A point is outside [-1, 1] or not finite, and `out_of_range` is "error".

    Examples:
        >>> grid = gridkit.gridding(torch.tensor([[[0.25, 0.0, 0.0]]]), scale=4)
        >>> grid[0, :, 2, 2]
        tensor([0.0000, 0.0000, 0.5000, 0.5000])
    """
    arguments.tensor("gridding", "points", points)
    scale = arguments.integer("gridding", "scale", scale)
    if _drops(out_of_range):
        grid: Tensor = torch.ops.gridkit.gridding_dropping(points, scale)
    else:
        grid = torch.ops.gridkit.gridding(points, scale, False)
    return grid


class Gridding(torch.nn.Module):
    """`gridding` as a module.

    Args:
        scale: S, the number of vertices along each side.
        out_of_range: "error" or "drop", for a point outside [-1, 1].

    Returns:
        When called on points `[B, N, 3]`, the grid `[B, S, S, S]`.

    Examples:
        >>> gridkit.Gridding(8)(torch.rand(2, 100, 3)).shape
        torch.Size([2, 8, 8, 8])
    """

    def __init__(self, scale: int, out_of_range: OutOfRange = "error") -> None:
        super().__init__()
        _drops(out_of_range)
        self.scale = arguments.integer("Gridding", "scale", scale)
        self.out_of_range = out_of_range

    def forward(self, points: Tensor) -> Tensor:
        return gridding(points, self.scale, self.out_of_range)

    def extra_repr(self) -> str:
        return f"scale={self.scale}, out_of_range={self.out_of_range!r}"
