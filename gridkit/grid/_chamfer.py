"""The chamfer distance between two batches of clouds."""

import torch
from torch import Tensor

from gridkit.grid._common import cloud_pair
from gridkit.native import library, memory
from gridkit.native.launch import launch

_NAME = "chamfer_distance"


def _nearest(queries: Tensor, points: Tensor) -> Tensor:
    nearest = memory.empty(_NAME, queries.shape[:2], queries, torch.int64)
    launch("nearest_points", queries=queries, points=points, nearest=nearest)
    return nearest


library.define(
    "nearest_points(Tensor queries, Tensor points) -> Tensor",
    _nearest,
    lambda queries, points: queries.new_empty(queries.shape[:2], dtype=torch.int64),
)


def _to_nearest(queries: Tensor, points: Tensor) -> Tensor:
    nearest = torch.ops.gridkit.nearest_points(queries.detach(), points.detach())
    offsets = queries - points.gather(1, nearest[..., None].expand_as(queries))
    return (offsets * offsets).sum(2)


def squared_distances(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
    """From each point of either cloud to the other cloud, unrounded, and the result's dtype."""
    a, b, dtype = cloud_pair(_NAME, a=a, b=b)
    if a.numel() == 0 or b.numel() == 0:
        raise ValueError(
            f"{_NAME}: expected points in both clouds, found shapes {list(a.shape)} and "
            f"{list(b.shape)}.\nSkip the loss for an empty cloud, from which nothing is nearest."
        )
    return _to_nearest(a, b), _to_nearest(b, a), dtype


def chamfer_distance(a: Tensor, b: Tensor) -> Tensor:
    """The mean squared distance to the other cloud's nearest point, in each direction, added.

    The clouds are `[B, N, 3]` and `[B, M, 3]`. Memory is linear in the points.
    """
    there, back, dtype = squared_distances(a, b)
    return (there.mean() + back.mean()).to(dtype)


class ChamferDistance(torch.nn.Module):
    """`chamfer_distance` as a module."""

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return chamfer_distance(a, b)
