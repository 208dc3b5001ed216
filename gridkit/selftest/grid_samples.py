"""Inputs of the gridding operators for the self-test through torch."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from gridkit import grid
from gridkit.reference import grid as twins
from gridkit.selftest.operators import Sample


def _shapes(thorough: bool) -> list[tuple[int, int, int, int]]:
    """Batch, points, scale and channels."""
    usual = [(2, 700, 16, 19), (3, 50, 7, 2)]
    awkward = [(0, 5, 4, 3), (2, 0, 4, 3), (1, 1, 1, 1), (70_000, 2, 2, 1), (1, 257, 3, 131)]
    large = (4, 50_001, 65, 3)
    return [*usual, *awkward, large] if thorough else usual


def _cloud(batch: int, count: int, scale: int, dtype: torch.dtype) -> Tensor:
    points = torch.rand(batch, count, 3) * 2.2 - 1.1
    points[:, ::4] = (points[:, ::4] * scale / 2).round() * 2 / scale  # Exactly on a vertex.
    points[:, 5::50] = 0  # Padding.
    return points.to(dtype)


def _noise(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randn(shape).to(dtype).requires_grad_()


def gridding(dtype: torch.dtype, thorough: bool) -> Iterator[Sample]:
    for batch, count, scale, _ in _shapes(thorough):
        native = partial(grid.gridding, scale=scale, out_of_range="drop")
        points = _cloud(batch, count, scale, dtype).requires_grad_()
        yield Sample(native, partial(twins.gridding, scale=scale), (points,))


def gridding_reverse(dtype: torch.dtype, thorough: bool) -> Iterator[Sample]:
    for batch, _, scale, _ in _shapes(thorough):
        weights = torch.rand(batch, scale, scale, scale) + 0.1
        weights = (weights * (torch.rand_like(weights) < 0.3)).to(dtype).requires_grad_()
        yield Sample(grid.gridding_reverse, twins.gridding_reverse, (weights,))


def cubic_feature_sampling(dtype: torch.dtype, thorough: bool) -> Iterator[Sample]:
    for batch, count, scale, channels in _shapes(thorough):
        size = 2 if scale == 7 else 1
        yield Sample(
            partial(grid.cubic_feature_sampling, neighborhood_size=size),
            partial(twins.cubic_feature_sampling, neighborhood_size=size),
            (_cloud(batch, count, scale, dtype), _noise(dtype, batch, channels, *[scale] * 3)),
        )


def splat(dtype: torch.dtype, thorough: bool) -> Iterator[Sample]:
    for batch, count, scale, channels in _shapes(thorough):
        size, aligned = (scale, scale + 3, scale // 2 + 1), scale % 2 == 1
        points = _cloud(batch, count, scale, dtype).requires_grad_()
        yield Sample(
            partial(grid.splat, size=size, align_corners=aligned),
            partial(twins.splat, size=size, align_corners=aligned),
            (points, _noise(dtype, batch, count, channels)),
        )


def _pairs(dtype: torch.dtype, thorough: bool) -> Iterator[tuple[Tensor, ...]]:
    sizes = [(2, 150, 530)]  # The batch, and the points of each cloud.
    if thorough:
        sizes += [(50, 1, 1), (300, 2, 3), (2, 2049, 1100)]
    for batch, *counts in sizes:
        yield tuple(_cloud(batch, count, 8, dtype).requires_grad_() for count in counts)


def chamfer_distance(dtype: torch.dtype, thorough: bool) -> Iterator[Sample]:
    for clouds in _pairs(dtype, thorough):
        yield Sample(grid.chamfer_distance, twins.chamfer_distance, clouds)


def gridding_loss(dtype: torch.dtype, thorough: bool) -> Iterator[Sample]:
    terms = [8, 1], [1.0, 0.5]
    twin = partial(twins.gridding_loss, scales=terms[0], alphas=terms[1])
    for clouds in _pairs(dtype, thorough):
        yield Sample(grid.GriddingLoss(*terms), twin, clouds)


OPERATORS = (
    gridding,
    gridding_reverse,
    cubic_feature_sampling,
    splat,
    chamfer_distance,
    gridding_loss,
)
