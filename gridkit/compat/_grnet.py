"""The modules in GRNet's `extensions` folder."""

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


def _counts(cloud: Tensor, factor: float = 1) -> Tensor:
    """GRNet takes every point for padding whose scaled x, y and z add up to 0."""
    if cloud.itemsize < 4:  # GRNet has no such dtype, in which many real points would.
        return (cloud != 0).any(2)
    return (cloud.detach() * factor).sum(2) != 0


def _padded_with_zeros(cloud: Tensor, factor: float) -> Tensor:
    """For gridkit's operators, whose padding is all zeros."""
    return cloud * _counts(cloud, factor)[..., None]


def _pair_padded_with_zeros(pred: Tensor, gt: Tensor, scale: int) -> tuple[Tensor, Tensor]:
    pred, gt = _padded_with_zeros(pred, scale / 2), _padded_with_zeros(gt, scale / 2)
    return cloud_pair("GriddingLoss", pred=pred, gt=gt)[:2]


def _box(pred: Tensor, target: Tensor, scale: int) -> tuple[Tensor, Tensor]:
    """The first and the last vertex of the loss's grid. Padding counts here."""
    low, high = (torch.cat([pred, target], 1).detach().flatten(0, 1) * (scale / 2)).aminmax(dim=0)
    return low.floor() - 1, high.ceil() + 1


class Gridding(nn.Module):
    def __init__(self, scale: int = 1) -> None:
        super().__init__()
        self.scale = arguments.integer("Gridding", "scale", scale, 2) // 2

    def forward(self, ptcloud: Tensor) -> Tensor:
        arguments.tensor("Gridding", "ptcloud", ptcloud)
        arguments.floats("Gridding", "ptcloud", ptcloud, "B", "N", 3)
        return grid.gridding(_padded_with_zeros(ptcloud, self.scale), 2 * self.scale).flatten(1)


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
        kept = _pair_padded_with_zeros(pred_cloud, gt_cloud, self.scale)
        boxes = torch.stack([*_box(pred, target, self.scale), *_box(*kept, self.scale)]).cpu()
        if not boxes.isfinite().all():
            raise ValueError("GriddingDistance: expected finite points.\nDrop the others.")
        low, high, kept_low, kept_high = boxes.long()
        sides = (kept_high - kept_low + 1).tolist()
        for shape in (sides, (high - low + 1).tolist()):
            memory.check_size("GriddingDistance", [len(pred), *shape, 8], pred)
        # From the box around the padding at zero to the one around it where it was.
        margins = torch.stack([kept_low - low, high - kept_high], 1).flip(0).flatten().tolist()
        pred, target = (
            nn.functional.pad(sums.unflatten(1, sides), [0, 0, *margins]).flatten(1, 3)
            for sums in corner_grids(*kept, self.scale)
        )
        return pred.to(dtype), target.to(dtype)


class GriddingLoss(grid.GriddingLoss):
    def __init__(self, scales: Sequence[int] = (), alphas: Sequence[float] = ()) -> None:
        super().__init__(scales, alphas)

    def forward(self, pred_cloud: Tensor, gt_cloud: Tensor) -> Tensor:
        pred, target, dtype = cloud_pair("GriddingLoss", pred=pred_cloud, gt=gt_cloud)
        terms = []
        for scale, alpha in zip(self.scales, self.alphas, strict=True):
            kept = _pair_padded_with_zeros(pred_cloud, gt_cloud, scale)
            loss = grid.gridding_loss(*kept, scale, alpha)
            # The mean is over the box around the padding where it was.
            (kept_low, kept_high), (low, high) = _box(*kept, scale), _box(pred, target, scale)
            x, y, z = (kept_high - kept_low + 1) / (high - low + 1)
            terms.append(loss * x * y * z)
        return torch.stack(terms).sum().to(dtype)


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
            kept = [_counts(xyz1), _counts(xyz2)]
            if len(xyz1) == 1:
                xyz1, xyz2 = xyz1[kept[0]][None], xyz2[kept[1]][None]
            elif not torch.cat(kept, 1).all():
                warnings.warn(
                    "ChamferDistance: as in GRNet, ignore_zeros acts only on a batch of one, so "
                    "its padding counts as points. Pass the clouds one by one.",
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
