"""The chamfer distance between two batches of clouds."""

import torch
from torch import Tensor

from gridkit.grid._common import cloud_pair
from gridkit.native import library, memory
from gridkit.native.launch import launch, runs_cuda_code

_NAME = "chamfer_distance"
# Among fewer points, CUDA compares all pairs: a tree costs it two sorts and dozens of launches.
_CUDA_TREE_FROM = 2**14
_CUDA_LEAF = 16


def _along_curve(cloud: Tensor) -> Tensor:
    """An order of each cloud's points in which neighbours mostly follow each other."""
    low, high = cloud.nan_to_num(0, 0, 0).aminmax(dim=1)
    keys = memory.empty(_NAME, cloud.shape[:2], cloud, torch.int64)
    launch("curve_keys", points=cloud, low=low, high=high, keys=keys)
    return keys.argsort(dim=1, stable=True)


def _tree_arguments(queries: Tensor, points: Tensor) -> dict[str, Tensor | None]:
    """What CUDA needs to search a tree. The CPU builds its own."""
    batch, count, _ = points.shape
    if count < _CUDA_TREE_FROM or queries.numel() == 0 or not runs_cuda_code(points.device):
        return {"query_order": None, "point_order": None, "boxes": None, "least_indices": None}
    leaves = 2 ** (count // _CUDA_LEAF).bit_length()
    return {
        "query_order": _along_curve(queries),
        "point_order": _along_curve(points),
        "boxes": memory.empty(_NAME, [batch, 2 * leaves, 6], points),
        "least_indices": memory.empty(_NAME, [batch, 2 * leaves], points, torch.int64),
    }


def _nearest(queries: Tensor, points: Tensor) -> Tensor:
    nearest = memory.empty(_NAME, queries.shape[:2], queries, torch.int64)
    tree = _tree_arguments(queries, points)
    launch("nearest_points", queries=queries, points=points, nearest=nearest, **tree)
    return nearest


library.define(
    "nearest_points(Tensor queries, Tensor points) -> Tensor",
    _nearest,
    lambda queries, points: queries.new_empty(queries.shape[:2], dtype=torch.int64),
)


def _to_nearest(queries: Tensor, points: Tensor) -> Tensor:
    nearest = torch.ops.gridkit.nearest_points(queries.detach(), points.detach())
    # A point's gradient is a running sum over its queries, which may be all of them.
    if points.requires_grad and torch.is_grad_enabled():
        points = points.double()
    offsets = queries - points.gather(1, nearest[..., None].expand_as(queries)).to(queries.dtype)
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
