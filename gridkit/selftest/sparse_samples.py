"""Inputs of the sparse operators for the self-test through torch.

Rows are compared by position, so a result passes only if its sites come in the same order.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call

from gridkit import sparse
from gridkit.reference import sparse as twins
from gridkit.selftest.operators import Sample


def _coords(count: int, axes: int = 3) -> Tensor:
    side = max(1, round((2 * count) ** (1 / axes) / 2))
    coords = torch.cat([torch.randint(2, (count, 1)), torch.randint(-side, side, (count, axes))], 1)
    coords = coords.unique(dim=0) if count else coords
    return coords[torch.randperm(len(coords))]


def _noise(dtype: torch.dtype, *shape: int) -> Tensor:
    """Exact in TF32 too, in case this machine's torch allows that."""
    return torch.randn(shape).bfloat16().to(dtype).requires_grad_()


def table_of(layer: Any, coords: Tensor) -> Tensor:
    """The twin's map for a convolution, a generative one or a pooling, without a shape."""
    offsets, stride = layer.offsets, layer.stride
    if getattr(layer, "generative", False):
        fine = twins.generated_sites(coords, offsets, stride)
        return twins.inverse(twins.neighbors(fine, coords, offsets, stride), len(fine))
    if layer.expand:
        return twins.neighbors(coords, twins.window_sites(coords, offsets, stride), offsets, stride)
    return twins.neighbors(coords, twins.strided_sites(coords, stride), offsets, stride)


def convolution(layer: Any, coords: Tensor, dtype: torch.dtype) -> Sample:
    def native(coords: Tensor, features: Tensor, *parameters: Tensor) -> Any:
        x = sparse.SparseTensor(features, coords, stride=layer.stride)
        return functional_call(layer, dict(zip(names, parameters, strict=True)), x).features

    def twin(coords: Tensor, features: Tensor, weight: Tensor, *bias: Tensor) -> Tensor:
        return twins.convolve(features, weight, table_of(layer, coords), *bias)

    names = dict(layer.named_parameters())
    parameters = [_noise(dtype, *parameter.shape) for parameter in names.values()]
    return Sample(
        native, twin, (coords, _noise(dtype, len(coords), layer.in_channels), *parameters)
    )


def sparse_convolution(dtype: torch.dtype, thorough: bool) -> Iterator[Sample]:
    yield convolution(sparse.Conv3d(16, 40, 3, region="cross", bias=True), _coords(200), dtype)
    yield convolution(sparse.Conv3d(6, 10, 2, stride=2, groups=2), _coords(150), dtype)
    yield convolution(
        sparse.Conv2d(9, 9, 3, stride=2, groups=9, expand=True), _coords(150, 2), dtype
    )
    upwards = sparse.ConvTranspose1d(8, 3, 3, stride=2, generative=True)
    yield convolution(upwards, _coords(100, 1), dtype)
    if thorough:
        yield convolution(sparse.Conv3d(2, 3, 3), _coords(0), dtype)
        yield convolution(sparse.Conv3d(131, 256, 3), _coords(600), dtype)
        yield convolution(sparse.Conv3d(3, 32, 5), _coords(2000), dtype)
        yield convolution(sparse.Conv4d(16, 16, 3, region="hybrid"), _coords(20_000, 4), dtype)


def pooling(layer: Any, how: str, coords: Tensor, dtype: torch.dtype) -> Sample:
    return Sample(
        lambda coords, features: layer(sparse.SparseTensor(features, coords)).features,
        lambda coords, features: twins.pool(features, table_of(layer, coords), how),
        (coords, _noise(dtype, len(coords), 7)),
    )


def sparse_pooling(dtype: torch.dtype, thorough: bool) -> Iterator[Sample]:
    for count in (300, 0, 20_000) if thorough else (300,):
        yield pooling(sparse.MaxPool(3, 2), "max", _coords(count), dtype)
        yield pooling(sparse.AvgPool(3, 1), "mean", _coords(count), dtype)


def _voxels(how: str, points: Tensor, batch: Tensor, features: Tensor) -> Tensor:
    return sparse.voxelize(points, 0.3, features, batch=batch, reduce=how)[0].features


def _voxels_twin(how: str, points: Tensor, batch: Tensor, features: Tensor) -> Tensor:
    return twins.voxelize(points, 0.3, features, batch, how)[0]


def voxelize(dtype: torch.dtype, thorough: bool) -> Iterator[Sample]:
    for count in (900, 0, 50_000) if thorough else (900,):
        points, batch = torch.randn(count, 3).to(dtype) / 2, torch.randint(2, (count,))
        for how in ("mean", "max"):
            inputs = points, batch, _noise(dtype, count, 5)
            yield Sample(partial(_voxels, how), partial(_voxels_twin, how), inputs)


def devoxelize(dtype: torch.dtype, thorough: bool) -> Iterator[Sample]:
    def native(features: Tensor, coords: Tensor, points: Tensor, batch: Tensor) -> Tensor:
        x = sparse.SparseTensor(features, coords)
        return sparse.devoxelize(x, points, 0.3, batch=batch, mode="trilinear")

    def twin(features: Tensor, coords: Tensor, points: Tensor, batch: Tensor) -> Tensor:
        return twins.trilinear(features, coords, points, 0.3, batch)

    for count in (400, 0, 20_000) if thorough else (400,):
        coords, points = _coords(300), torch.randn(count, 3).to(dtype)
        inputs = _noise(dtype, len(coords), 5), coords, points, torch.randint(2, (count,))
        yield Sample(native, twin, inputs)


OPERATORS = (sparse_convolution, sparse_pooling, voxelize, devoxelize)
