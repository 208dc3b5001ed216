"""The chamfer distance between two batches of clouds."""

from typing import Any

import torch
from torch import Tensor

from gridkit.grid._common import cloud_pair
from gridkit.native import library, memory
from gridkit.native.launch import launch

_NAME = "chamfer_distance"


def _trees_pay(batch: int, one: int, other: int) -> bool:
    """On a GPU. Their sort takes a dozen launches, in which small clouds compare all pairs."""
    larger = max(one, other)
    return larger >= 8192 or (larger >= 1024 and batch * one * other >= 2**28)


def _nearest(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (batch, one), other = a.shape[:2], b.shape[1]
    there, back = memory.empty(_NAME, [batch, one], a), memory.empty(_NAME, [batch, other], a)
    nearest = memory.empty(_NAME, [batch, one + other], a, torch.int64)
    by_trees = _trees_pay(batch, one, other)
    launch("nearest_points", a=a, b=b, by_trees=by_trees, nearest=nearest, there=there, back=back)
    return there, back, nearest


def _fake(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    nearest = a.new_empty(a.shape[0], a.shape[1] + b.shape[1], dtype=torch.int64)
    return a.new_empty(a.shape[:2]), a.new_empty(b.shape[:2]), nearest


def _setup(ctx: Any, inputs: tuple[Tensor, Tensor], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, output[2])
    ctx.set_materialize_grads(False)  # Or torch would fill a gradient for the indices.


def _backward(ctx: Any, there: Tensor | None, back: Tensor | None, _: None) -> tuple[Tensor, ...]:
    """Both directions at once, in half the operators."""
    a, b, nearest = ctx.saved_tensors
    there = a.new_zeros(a.shape[:2]) if there is None else there
    back = b.new_zeros(b.shape[:2]) if back is None else back
    points, grad = torch.cat([a, b], 1), torch.cat([there, back], 1)
    nearest = nearest[..., None].expand_as(points)
    # A point's gradient is a running sum over its queries, which may be all of them.
    pulls = ((points - points.gather(1, nearest)) * grad[..., None]).double()
    both = 2 * pulls.scatter_add(1, nearest, -pulls).to(points.dtype)
    return both[:, : a.shape[1]], both[:, a.shape[1] :]


# Each point's squared distance to the other cloud, and which of the N + M points gives it.
_nearest_points = library.define(
    "nearest_points(Tensor a, Tensor b) -> (Tensor, Tensor, Tensor)",
    _nearest,
    _fake,
    _backward,
    _setup,
)


def squared_distances(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
    """From each point of either cloud to the other cloud, unrounded, and the result's dtype."""
    a, b, dtype = cloud_pair(_NAME, a=a, b=b)
    if a.numel() == 0 or b.numel() == 0:
        raise ValueError(
            f"{_NAME}: expected points in both clouds, found shapes {list(a.shape)} and "
            f"{list(b.shape)}.\nSkip the loss for an empty cloud, from which nothing is nearest."
        )
    there, back, _ = _nearest_points(a, b)
    return there, back, dtype


def chamfer_distance(a: Tensor, b: Tensor) -> Tensor:
    """The mean squared distance to the other cloud's nearest point, in each direction, added.

    The search is exact, and memory is linear in the points. Among equally near points the first
    gets the gradient. Zero rows are ordinary points.

    Large clouds are searched through a tree, so the time grows little faster than the points. A
    tree helps less where many points are almost equally near: between tilted parallel planes that
    lie far apart, and least from the middle of a sphere, where the time is quadratic. CUDA's tree
    also becomes quadratic if an outlier lies about a million times as far away as the rest of the
    cloud is wide.

    Args:
        a: `[B, N, 3]`.
        b: `[B, M, 3]`.

    Returns:
        A scalar in the clouds' promoted dtype. It is not finite if a point is not.

    Raises:
        ValueError: A cloud is empty.

    Examples:
        >>> gridkit.chamfer_distance(torch.zeros(1, 1, 3), torch.ones(1, 2, 3))
        tensor(6.)
    """
    there, back, dtype = squared_distances(a, b)
    return (there.mean() + back.mean()).to(dtype)


class ChamferDistance(torch.nn.Module):
    """`chamfer_distance` as a module.

    Returns:
        When called on clouds `[B, N, 3]` and `[B, M, 3]`, a scalar.

    Examples:
        >>> gridkit.ChamferDistance()(torch.zeros(1, 1, 3), torch.ones(1, 2, 3))
        tensor(6.)
    """

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return chamfer_distance(a, b)
