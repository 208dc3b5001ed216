"""The features of the vertices around each point."""

from typing import Any

import torch
from torch import Tensor

from gridkit.grid._common import cube_side, fixed_order, room_for_crowds
from gridkit.native import arguments, library, memory
from gridkit.native.launch import launch

_NAME = "cubic_feature_sampling"


def _neighborhood(value: int) -> int:
    return arguments.integer(_NAME, "neighborhood_size", value, high=512)


def _shape(points: Tensor, features: Tensor, neighborhood: int) -> tuple[int, ...]:
    arguments.floats(_NAME, "points", points, "B", "N", 3)
    cube_side(_NAME, "features", features, points.shape[0], "C")
    arguments.same_device(_NAME, points=points, features=features)
    return *points.shape[:2], (2 * _neighborhood(neighborhood)) ** 3, features.shape[1]


def _forward(points: Tensor, features: Tensor, neighborhood: int) -> Tensor:
    samples = memory.empty(_NAME, _shape(points, features, neighborhood), features)
    points = points.to(memory.wide(points.dtype))
    launch(
        "sampling_forward",
        points=points,
        features=features,
        neighborhood=neighborhood,
        samples=samples,
    )
    return samples


def _gradient_shape(grad_samples: Tensor, scale: int) -> tuple[int, ...]:
    return grad_samples.shape[0], grad_samples.shape[3], scale, scale, scale


def _gradient(points: Tensor, grad_samples: Tensor, scale: int, neighborhood: int) -> Tensor:
    dtype = memory.wide(grad_samples.dtype)
    grad = memory.empty(_NAME, _gradient_shape(grad_samples, scale), grad_samples, dtype)
    arguments.floats(_NAME, "the gradient", grad_samples, *_shape(points, grad, neighborhood))
    points = points.to(memory.wide(points.dtype))
    keys, order = fixed_order("sampling_keys", points, scale=scale, neighborhood=neighborhood)
    launch(
        "sampling_backward",
        points=points,
        grad_samples=grad_samples,
        neighborhood=neighborhood,
        keys=keys,
        order=order,
        crowds=room_for_crowds(_NAME, points, grad, 2 * neighborhood),
        grad_features=grad,
    )
    return memory.converted(_NAME, grad, grad_samples.dtype)


def _setup(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.options = inputs[1].shape[2], inputs[2]


def _backward(ctx: Any, grad_samples: Tensor) -> tuple[None, Tensor, None]:
    gradient = torch.ops.gridkit.cubic_feature_sampling_backward
    return None, gradient(*ctx.saved_tensors, grad_samples, *ctx.options), None


library.define(
    "cubic_feature_sampling(Tensor points, Tensor features, int neighborhood) -> Tensor",
    _forward,
    lambda points, features, n: features.new_empty(_shape(points, features, n)),
    _backward,
    _setup,
)
library.define(
    "cubic_feature_sampling_backward(Tensor points, Tensor grad_samples, SymInt scale, "
    "int neighborhood) -> Tensor",
    _gradient,
    lambda points, grad, scale, n: grad.new_empty(_gradient_shape(grad, scale)),
)


def cubic_feature_sampling(points: Tensor, features: Tensor, neighborhood_size: int = 1) -> Tensor:
    """Reads the features of the vertices around each point.

    With `q = p * S / 2 + S / 2`, a point reads the vertices `floor(q) - n + 1` to `floor(q) + n` on
    each axis, z fastest. Vertices outside the grid give zeros, as does a point that is not finite.

    Args:
        points: `[B, N, 3]`. They get no gradient.
        features: `[B, C, S, S, S]`.
        neighborhood_size: n, at most 512.

    Returns:
        Features `[B, N, (2n)^3, C]`.

    Examples:
        >>> points, features = torch.rand(1, 100, 3), torch.rand(1, 5, 4, 4, 4)
        >>> gridkit.cubic_feature_sampling(points, features).shape
        torch.Size([1, 100, 8, 5])
    """
    arguments.tensor(_NAME, "points", points)
    arguments.tensor(_NAME, "features", features)
    neighborhood = _neighborhood(neighborhood_size)
    samples: Tensor = torch.ops.gridkit.cubic_feature_sampling(points, features, neighborhood)
    return samples


class CubicFeatureSampling(torch.nn.Module):
    """`cubic_feature_sampling` as a module.

    Args:
        neighborhood_size: n, the number of vertices on each side of a point along an axis.

    Returns:
        When called on points `[B, N, 3]` and features `[B, C, S, S, S]`, `[B, N, (2n)^3, C]`.

    Examples:
        >>> gridkit.CubicFeatureSampling(2)(torch.rand(1, 9, 3), torch.rand(1, 5, 4, 4, 4)).shape
        torch.Size([1, 9, 64, 5])
    """

    def __init__(self, neighborhood_size: int = 1) -> None:
        super().__init__()
        self.neighborhood_size = _neighborhood(neighborhood_size)

    def forward(self, points: Tensor, features: Tensor) -> Tensor:
        return cubic_feature_sampling(points, features, self.neighborhood_size)

    def extra_repr(self) -> str:
        return f"neighborhood_size={self.neighborhood_size}"
