"""Twins of the gridding operators. Autograd gives their gradients."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from gridkit.native import memory

_CORNERS = list(itertools.product((0, 1), repeat=3))


def widen(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _flat_index(vertices: Tensor, sides: Sequence[int]) -> Tensor:
    """Vertices outside the volume get the index one past its end."""
    ends = memory.constant(sides, vertices.dtype, vertices.device)
    inside = ((vertices >= 0) & (vertices < ends)).all(-1)
    index = (vertices[..., 0] * sides[1] + vertices[..., 1]) * sides[2] + vertices[..., 2]
    return torch.where(inside, index, sides[0] * sides[1] * sides[2])


def _spread(cell: Tensor, fraction: Tensor, values: Tensor, sides: Sequence[int]) -> Tensor:
    batch, _, channels = values.shape
    grid = values.new_zeros(batch, sides[0] * sides[1] * sides[2] + 1, channels)
    for corner in cell.new_tensor(_CORNERS):
        w0, w1, w2 = torch.where(corner == 1, fraction, 1 - fraction).split(1, dim=-1)
        index = _flat_index(cell + corner, sides)[..., None].expand_as(values)
        grid = grid.scatter_add(1, index, values * w0 * w1 * w2)
    return grid[:, :-1].transpose(1, 2).reshape(batch, channels, *sides)


def gridding(points: Tensor, scale: int) -> Tensor:
    """Points out of range are dropped."""
    keep = (points.abs() <= 1).all(-1, keepdim=True) & (points != 0).any(-1, keepdim=True)
    position = torch.where(keep, widen(points), 0) * (scale / 2) + scale % 2 / 2
    cell = position.detach().floor()
    grid = _spread(cell.long() + scale // 2, position - cell, keep.to(cell.dtype), [scale] * 3)
    return grid[:, 0].to(points.dtype)


def gridding_reverse(grid: Tensor) -> Tensor:
    batch, scale = grid.shape[:2]
    wide, cells = widen(grid), scale - 1
    w = [wide[:, i : i + cells, j : j + cells, k : k + cells] for i, j, k in _CORNERS]
    total = (((w[0] + w[1]) + (w[2] + w[3])) + ((w[4] + w[5]) + (w[6] + w[7])))[..., None]
    empty = total < 1e-6
    moment = (torch.stack(w, -1)[..., None] * wide.new_tensor(_CORNERS)).sum(-2)
    axis = torch.arange(cells, device=grid.device)
    first = torch.stack(torch.meshgrid(axis, axis, axis, indexing="ij"), -1).to(wide.dtype)
    mean = (first - scale / 2 + moment / torch.where(empty, 1, total)) * (2 / scale)
    points = pad(torch.where(empty, 0, mean), (0, 0, 1, 0, 1, 0, 1, 0))
    return points.reshape(batch, scale**3, 3).to(grid.dtype)


def cubic_feature_sampling(points: Tensor, features: Tensor, neighborhood_size: int = 1) -> Tensor:
    batch, scale = len(features), features.shape[2]
    position = widen(points.detach()) * (scale / 2) + scale / 2
    far = scale + neighborhood_size
    cell = position.nan_to_num(far).clamp(-far, far).floor().long()
    steps = torch.arange(1 - neighborhood_size, neighborhood_size + 1, device=points.device)
    index = _flat_index(cell[:, :, None] + torch.cartesian_prod(steps, steps, steps), [scale] * 3)
    rows = pad(widen(features).flatten(2), (0, 1)).transpose(1, 2)
    items = torch.arange(batch, device=points.device)[:, None, None]
    return rows[items, index].to(features.dtype)


def splat(
    points: Tensor, values: Tensor, size: Sequence[int], align_corners: bool = False
) -> Tensor:
    dtype = torch.promote_types(points.dtype, widen(values).dtype)
    zyx = points.to(dtype).flip(-1)
    sides = zyx.new_tensor(size)
    position = (zyx + 1) * ((sides - 1) / 2) if align_corners else (zyx + 1) * (sides / 2) - 0.5
    keep = ((position >= -1) & (position < sides)).all(-1, keepdim=True)
    position = torch.where(keep, position, 0)
    cell = position.detach().floor()
    kept = torch.where(keep, values.to(dtype), 0)
    return _spread(cell.long(), position - cell, kept, size).to(values.dtype)


def corner_grids(pred: Tensor, target: Tensor, scale: int) -> tuple[Tensor, Tensor]:
    """`[B, vertices, 8]` for each cloud, on the box around both."""
    both = torch.cat([pred, target], 1).detach().flatten(0, 1) * (scale / 2)
    low, high = both.amin(0).floor() - 1, both.amax(0).ceil() + 1
    sides = (high - low + 1).long().tolist()

    def grid(points: Tensor) -> Tensor:
        position = points * (scale / 2)
        cell, kept = position.detach().floor(), (points != 0).any(-1)
        sums = []
        for steps in _CORNERS:
            corner = memory.constant(steps, cell.dtype, cell.device)
            w0, w1, w2 = torch.where(corner == 1, position - cell, 1 - (position - cell)).unbind(-1)
            index = _flat_index((cell - low + corner).long(), sides)
            empty = points.new_zeros(len(points), sides[0] * sides[1] * sides[2])
            sums.append(empty.scatter_add(1, index, w0 * w1 * w2 * kept))
        return torch.stack(sums, -1)

    return grid(pred), grid(target)


def gridding_loss(
    pred: Tensor, target: Tensor, scales: Sequence[int], alphas: Sequence[float]
) -> Tensor:
    clouds = widen(pred), widen(target)
    terms = [
        alpha * torch.sub(*corner_grids(*clouds, scale)).abs().mean()
        for scale, alpha in zip(scales, alphas, strict=True)
    ]
    return torch.stack(terms).sum().to(pred.dtype)


def chamfer_distance(a: Tensor, b: Tensor) -> Tensor:
    dx, dy, dz = (widen(a)[:, :, None] - widen(b)[:, None]).unbind(-1)
    squares = dx * dx + dy * dy + dz * dz
    return (squares.min(2).values.mean() + squares.min(1).values.mean()).to(a.dtype)
