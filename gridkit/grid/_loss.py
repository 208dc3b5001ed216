"""GRNet's gridding loss, without its grids."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gridkit.grid._common import cloud_pair
from gridkit.native import arguments, library, memory
from gridkit.native.launch import launch

_NAME = "gridding_loss"


def _differences(positions: Tensor, predicted: int) -> tuple[Tensor, Tensor]:
    keys = memory.empty(_NAME, positions.shape[:2], positions, torch.int64)
    launch("cell_keys", positions=positions, keys=keys)
    keys, order = keys.sort(dim=1, stable=True)
    sums = memory.empty(_NAME, keys.shape, positions)
    slopes = memory.empty(_NAME, positions.shape, positions)
    launch(
        "cell_differences",
        positions=positions,
        predicted=predicted,
        keys=keys,
        order=order,
        sums=sums,
        slopes=slopes,
    )
    return sums.sum(), slopes


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, grad_total: Tensor, _: object) -> tuple[Tensor, None]:
    return torch.ops.gridkit.gridding_loss_backward(*ctx.saved_tensors, grad_total), None


# The summed differences between the first `predicted` points of each cloud and the rest.
library.define(
    "gridding_loss(Tensor positions, SymInt predicted) -> (Tensor, Tensor)",
    _differences,
    lambda positions, _: (positions.new_empty(()), positions.new_empty(positions.shape)),
    _backward,
    _setup,
)
# An operator of its own, so that a second derivative is refused and not taken to be zero.
library.define("gridding_loss_backward(Tensor slopes, Tensor grad) -> Tensor", torch.mul, torch.mul)
library.refuse_jit_trace("gridding_loss")  # It is told the number of predicted points.


def _listed(values: Any) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    return list(values) if isinstance(values, (list, tuple)) else [values]


def _terms(scales: Any, alphas: Any) -> tuple[tuple[int, ...], tuple[float, ...]]:
    sizes = tuple(arguments.integer(_NAME, "a scale", scale) for scale in _listed(scales))
    weights = [1] * len(sizes) if alphas is None else _listed(alphas)
    numbers = all(isinstance(weight, (int, float)) for weight in weights)
    if not sizes or len(weights) != len(sizes) or not numbers:
        raise ValueError(
            f"{_NAME}: expected at least one scale, and a number in alphas for each, found "
            f"{scales!r} and {alphas!r}.\nGRNet uses scales=[128], alphas=[0.1]."
        )
    return sizes, tuple(weights)


def gridding_loss(
    pred: Tensor,
    target: Tensor,
    scales: int | Sequence[int],
    alphas: float | Sequence[float] | None = None,
) -> Tensor:
    """The mean absolute difference of two gridded clouds.

    For each scale, both clouds are multiplied by `scale / 2` and gridded on one box, from
    `floor(min) - 1` to `ceil(max) + 1` of the whole batch. A vertex is a corner of 8 cells, and
    keeps a separate sum for the points of each. All-zero rows count for the box, and add no weight.

    The grids are never made, so an outlier costs no memory. Cells more than 2^20 from the origin
    are told apart by a hash of 62 bits, and nearer ones by their coordinates.

    Args:
        pred: `[B, N, 3]`.
        target: `[B, M, 3]`.
        scales: One scale or several.
        alphas: The weight of each scale's loss in the sum. They default to 1.

    Returns:
        A scalar in the clouds' promoted dtype. It is not finite if a point is not.

    Examples:
        >>> cloud = torch.rand(1, 100, 3)
        >>> bool(gridkit.gridding_loss(cloud + 0.1, cloud, scales=[8, 16]) > 0)
        True
    """
    sizes, weights = _terms(scales, alphas)
    pred, target, dtype = cloud_pair(_NAME, pred=pred, target=target)
    points = torch.cat([pred, target], 1)
    if points.numel() == 0:
        raise ValueError(
            f"{_NAME}: expected a point in either cloud, found shapes {list(pred.shape)} and "
            f"{list(target.shape)}.\nSkip the loss for an empty batch."
        )
    low, high = points.detach().amin((0, 1)), points.detach().amax((0, 1))
    loss = points.new_zeros(())
    for scale, alpha in zip(sizes, weights, strict=True):
        total = torch.ops.gridkit.gridding_loss(points * (scale / 2), pred.shape[1])[0]
        sides = (high * (scale / 2)).ceil() - (low * (scale / 2)).floor() + 3
        # Not `prod`, whose CUDA kernel torch compiles at run time, with NVRTC.
        vertices = sides[0] * sides[1] * sides[2]
        loss = loss + total * alpha / (vertices * 8 * points.shape[0])
    return loss.to(dtype)


class GriddingLoss(torch.nn.Module):
    """`gridding_loss` as a module.

    Args:
        scales: One scale or several.
        alphas: The weight of each scale's loss in the sum. They default to 1.

    Returns:
        When called on clouds `[B, N, 3]` and `[B, M, 3]`, a scalar.

    Examples:
        >>> gridkit.GriddingLoss([8, 16], [1, 0.1])(torch.rand(1, 9, 3), torch.rand(1, 7, 3)).shape
        torch.Size([])
    """

    def __init__(
        self, scales: int | Sequence[int], alphas: float | Sequence[float] | None = None
    ) -> None:
        super().__init__()
        self.scales, self.alphas = _terms(scales, alphas)

    def forward(self, pred: Tensor, target: Tensor) -> Tensor:
        return gridding_loss(pred, target, self.scales, self.alphas)

    def extra_repr(self) -> str:
        return f"scales={self.scales}, alphas={self.alphas}"
