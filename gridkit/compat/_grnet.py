"""The modules in GRNet's `extensions` folder."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gridkit import grid
from gridkit.compat._names import by_name
from gridkit.grid import cloud_pair, squared_distances
from gridkit.native import arguments, memory
from gridkit.reference.grid import corner_grids

GENERAL_ADVICE = "Use the module classes, such as Gridding, or the functions of gridkit"
ALTERNATIVES = {
    "GriddingReverseFunction": "GriddingReverse(scale)",
    "GriddingDistanceFunction": "GriddingDistance(scale)",
    "GriddingFunction": "Gridding(scale)",
    "CubicFeatureSamplingFunction": "CubicFeatureSampling()",
}


class Gridding(nn.Module):
    def __init__(self, scale: int = 1) -> None:
        super().__init__()
        self.scale = arguments.integer("Gridding", "scale", scale, 2) // 2

    def forward(self, ptcloud: Tensor) -> Tensor:
        return grid.gridding(ptcloud, 2 * self.scale).flatten(1)


class GriddingReverse(nn.Module):
    def __init__(self, scale: int = 1) -> None:
        super().__init__()
        self.scale = arguments.integer("GriddingReverse", "scale", scale)

    def forward(self, grid: Tensor) -> Tensor:
        return _reverse(grid, self.scale)


def _reverse(weights: Tensor, scale: int) -> Tensor:
    arguments.tensor("GriddingReverse", "grid", weights)
    if weights.dim() in (2, 5) and weights.shape[1:].numel() == scale**3:
        weights = weights.reshape(len(weights), scale, scale, scale)
    arguments.shaped("GriddingReverse", "grid", weights, "B", scale, scale, scale)
    return grid.gridding_reverse(weights)


class CubicFeatureSampling(nn.Module):
    def forward(
        self, ptcloud: Tensor, cubic_features: Tensor, neighborhood_size: int = 1
    ) -> Tensor:
        return grid.cubic_feature_sampling(ptcloud, cubic_features, neighborhood_size)


class GriddingDistance(nn.Module):
    """The dense grids that the loss compares, which the loss itself never needs."""

    def __init__(self, scale: int = 1) -> None:
        super().__init__()
        self.scale = arguments.integer("GriddingDistance", "scale", scale)

    def forward(self, pred_cloud: Tensor, gt_cloud: Tensor) -> tuple[Tensor, Tensor]:
        pred, target, dtype = cloud_pair("GriddingDistance", pred=pred_cloud, gt=gt_cloud)
        both = torch.cat([pred, target], 1).detach().flatten(0, 1) * (self.scale / 2)
        sides = (both.amax(0) - both.amin(0) + 3).tolist()
        if not all(map(math.isfinite, sides)):
            raise ValueError("GriddingDistance: expected finite points.\nDrop the others.")
        memory.check_size("GriddingDistance", [len(pred), *map(int, sides), 8], pred)
        pred, target = corner_grids(pred, target, self.scale)
        return pred.to(dtype), target.to(dtype)


class GriddingLoss(grid.GriddingLoss):
    def __init__(self, scales: Sequence[int] = (), alphas: Sequence[float] = ()) -> None:
        super().__init__(scales, alphas)

    def forward(self, pred_cloud: Tensor, gt_cloud: Tensor) -> Tensor:
        return super().forward(pred_cloud, gt_cloud)


class ChamferFunction:
    @staticmethod
    def apply(xyz1: Tensor, xyz2: Tensor) -> tuple[Tensor, Tensor]:
        there, back, dtype = squared_distances(xyz1, xyz2)
        return there.to(dtype), back.to(dtype)


class ChamferDistance(nn.Module):
    def __init__(self, ignore_zeros: bool = False) -> None:
        super().__init__()
        self.ignore_zeros = ignore_zeros

    def forward(self, xyz1: Tensor, xyz2: Tensor) -> Tensor:
        if self.ignore_zeros:
            cloud_pair("ChamferDistance", xyz1=xyz1, xyz2=xyz2)
            kept = [(cloud != 0).any(2) for cloud in (xyz1, xyz2)]
            if len(xyz1) == 1:
                xyz1, xyz2 = xyz1[kept[0]][None], xyz2[kept[1]][None]
            elif not torch.cat(kept, 1).all():
                warnings.warn(
                    "ChamferDistance: as in GRNet, ignore_zeros acts only on a batch of one, so "
                    "these zero rows count as points. Pass the clouds one by one.",
                    stacklevel=4,
                )
        return grid.chamfer_distance(xyz1, xyz2)


def modules() -> dict[str, dict[str, object]]:
    members: dict[str, list[type]] = {
        "gridding": [Gridding, GriddingReverse],
        "cubic_feature_sampling": [CubicFeatureSampling],
        "gridding_loss": [GriddingDistance, GriddingLoss],
        "chamfer_dist": [ChamferDistance, ChamferFunction],
    }
    return {f"extensions.{name}": by_name(*found) for name, found in members.items()}
