"""Each gridding operator with small inputs, for tests that hold for all of them."""

from functools import partial

import pytest
import torch

import gridkit
from gridkit.reference import grid as twins
from gridkit.selftest.operators import Sample

every_operator = pytest.mark.parametrize("name", ["gridding", "reverse", "sampling", "splat"])


def sample(name, dtype=torch.float32, batch=2, count=9, scale=4, channels=3):
    def leaf(values):
        return values.to(dtype).requires_grad_()

    points, cube = leaf(torch.rand(batch, count, 3) * 2 - 1), [scale] * 3
    if name == "gridding":
        return Sample(
            gridkit.Gridding(scale, "drop"), partial(twins.gridding, scale=scale), (points,)
        )
    if name == "reverse":
        grid = leaf(torch.rand(batch, *cube) + 0.1)
        return Sample(gridkit.GriddingReverse(), twins.gridding_reverse, (grid,))
    if name == "sampling":
        inputs = points.detach(), leaf(torch.randn(batch, channels, *cube))
        return Sample(gridkit.CubicFeatureSampling(), twins.cubic_feature_sampling, inputs)
    size = (scale, scale + 1, scale + 2)
    inputs = points, leaf(torch.randn(batch, count, channels))
    return Sample(gridkit.Splat(size), partial(twins.splat, size=size), inputs)


def on(device, inputs):
    return [x.detach().to(device).requires_grad_(x.requires_grad) for x in inputs]
