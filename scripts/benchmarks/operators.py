"""Each public operator with its gradients, through gridkit's own names and through the drop-ins.

A layer's maps are cached, and an operator on points builds its own.
"""

import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from timing import Run, Work
from torch import Tensor, nn

import gridkit
from gridkit import sparse
from gridkit.compat import _grnet, _minkowski, _settings, _spconv, _torchsparse

_WIDTH = 64
_SMALL = 2000  # Points.
_CLOUDS = 4

Case = tuple[str, Run, dict[str, Run]]


def _both_ways(forward: Callable[[], Tensor], *leaves: Tensor) -> Run:
    @functools.cache
    def gradient(shape: torch.Size) -> Tensor:
        return leaves[0].new_ones(shape)

    def run() -> list[Tensor]:
        out = forward()
        torch.autograd.grad(out, leaves, gradient(out.shape).to(out.dtype))
        return [out]

    return run


def _rows_of(result: Any) -> Any:
    if isinstance(result, Tensor):
        return result
    return result.features if hasattr(result, "features") else result.F


def _layers(x: sparse.SparseTensor) -> Iterator[Case]:
    """In the order of the libraries below. Some lack a layer."""
    features, coords, wide = x.features, x.coords, (_WIDTH, _WIDTH)
    spconv = SimpleNamespace(**_spconv.modules()["spconv.pytorch"])
    me = SimpleNamespace(**_minkowski.modules()["MinkowskiEngine"])
    _settings.torchsparse_version = "2.1"  # As `install` would, which also hides the real peers.
    torchsparse: Any = _torchsparse.modules()
    spnn = SimpleNamespace(**torchsparse["torchsparse.nn"])
    shape = (coords[:, 1:].amax(0) // 2 * 2 + 2).tolist()
    inputs = {
        "gridkit": x,
        "spconv": spconv.SparseConvTensor(features, coords, shape, _CLOUDS),
        "Minkowski": me.SparseTensor(features, coords),
        "TorchSparse": torchsparse["torchsparse"]["SparseTensor"](features, coords),
    }
    down, up, both = (*wide, 2, 2), {"indice_key": "down", "bias": False}, {"dimension": 3}
    table: dict[str, tuple[Any, ...]] = {
        "3x3x3": (
            sparse.Conv3d(*wide, 3),
            spconv.SubMConv3d(*wide, 3, bias=False, indice_key="same"),
            me.MinkowskiConvolution(*wide, 3, **both),
            spnn.Conv3d(*wide, 3),
        ),
        "down and up": (
            sparse.Sequential(sparse.Conv3d(*down), sparse.ConvTranspose3d(*down)),
            spconv.SparseSequential(
                spconv.SparseConv3d(*down, **up), spconv.SparseInverseConv3d(*wide, 2, **up)
            ),
            nn.Sequential(
                me.MinkowskiConvolution(*down, **both),
                me.MinkowskiConvolutionTranspose(*down, **both),
            ),
            nn.Sequential(spnn.Conv3d(*down), spnn.Conv3d(*down, transposed=True)),
        ),
        "generative": (
            sparse.Sequential(sparse.Conv3d(*down), sparse.ConvTranspose3d(*down, generative=True)),
        ),
        "depthwise 3x3x3": (
            sparse.Conv3d(*wide, 3, groups=_WIDTH),
            None,
            me.MinkowskiChannelwiseConvolution(_WIDTH, 3, **both),
        ),
        "depthwise 7x7x7": (sparse.Conv3d(*wide, 7, groups=_WIDTH),),
        "MaxPool": (
            sparse.MaxPool(2),
            spconv.SparseMaxPool3d(2, indice_key="max"),
            me.MinkowskiMaxPooling(2, 2, **both),
        ),
        "AvgPool": (
            sparse.AvgPool(2),
            spconv.SparseAvgPool3d(2, indice_key="mean"),
            me.MinkowskiAvgPooling(2, 2, **both),
        ),
        "SumPool and Unpool": (sparse.Sequential(sparse.SumPool(2), sparse.Unpool(2)),),
        "GlobalAvgPool": (
            sparse.GlobalAvgPool(),
            spconv.SparseGlobalAvgPool(),
            me.MinkowskiGlobalAvgPooling(),
            spnn.GlobalAvgPool(),
        ),
        "GlobalMaxPool": (
            sparse.GlobalMaxPool(),
            spconv.SparseGlobalMaxPool(),
            me.MinkowskiGlobalMaxPooling(),
            spnn.GlobalMaxPool(),
        ),
        "GlobalSumPool": (sparse.GlobalSumPool(), None, me.MinkowskiGlobalSumPooling()),
        "BatchNorm": (
            sparse.BatchNorm(_WIDTH),
            spconv.SparseBatchNorm(_WIDTH),
            me.MinkowskiBatchNorm(_WIDTH),
            spnn.BatchNorm(_WIDTH),
        ),
        "InstanceNorm": (sparse.InstanceNorm(_WIDTH, 1e-8), None, me.MinkowskiInstanceNorm(_WIDTH)),
        "GroupNorm": (sparse.GroupNorm(8, _WIDTH), None, None, spnn.GroupNorm(8, _WIDTH)),
        "LayerNorm": (sparse.LayerNorm(_WIDTH),),
    }

    def on(layer: nn.Module, given: Any) -> Run:
        layer.to(features)
        return _both_ways(lambda: _rows_of(layer(given)), features, *layer.parameters())

    for name, layers in table.items():
        runs = {
            library: on(layer, given)
            for (library, given), layer in zip(inputs.items(), layers, strict=False)
            if layer is not None
        }
        yield name, runs.pop("gridkit"), runs


def _on_points(cloud: Tensor, voxel: float, dtype: torch.dtype) -> Iterator[Case]:
    batch = torch.arange(len(cloud), device=cloud.device) * _CLOUDS // len(cloud)
    features = torch.rand(len(cloud), _WIDTH, device=cloud.device).to(dtype).requires_grad_()
    cloud = cloud - cloud.amin(0)
    voxelize = functools.partial(sparse.voxelize, cloud, voxel, batch=batch, batch_size=_CLOUDS)

    def reduced(how: str) -> Tensor:
        return voxelize(features, reduce=how)[0].features

    for how in ("mean", "max"):
        yield f"voxelize, {how}", _both_ways(functools.partial(reduced, how), features), {}
    x, rows = voxelize(features.detach())
    x = x.with_features(x.features.requires_grad_())
    for mode in ("nearest", "trilinear"):
        read = functools.partial(sparse.devoxelize, x, cloud, voxel, batch=batch, mode=mode)
        yield f"devoxelize, {mode}", _both_ways(read, x.features), {}
    yield "voxel_labels", lambda: [sparse.voxel_labels(rows % 20, rows).float()], {}
    keep = x.features[:, 0] > 0.5
    yield "prune", _both_ways(lambda: sparse.prune(x, keep).features, x.features), {}
    yield "cat", _both_ways(lambda: sparse.cat([x, x]).features, x.features), {}
    coarse = sparse.voxelize(cloud, float(cloud.max()) / 40, features.detach())[0]
    coarse = coarse.with_features(coarse.features.requires_grad_())
    yield "dense", _both_ways(coarse.dense, coarse.features), {}
    yield from _layers(x)


def _gridding(cloud: Tensor) -> Iterator[Case]:
    """At GRNet's sizes, for up to 8 clouds."""
    low, high = cloud.aminmax(dim=0)
    unit, clouds = (
        (cloud - (low + high) / 2) / (high - low).max() * 1.9,
        min(8, 1 + len(cloud) // 16_384),
    )
    few, many = (
        unit[torch.randint(len(unit), (clouds, n))].requires_grad_() for n in (2048, 16_384)
    )
    grid = gridkit.gridding(many.detach(), 64).requires_grad_()
    features = torch.randn(clouds, 32, 32, 32, 32, device=cloud.device, requires_grad=True)
    values = torch.randn(clouds, 16_384, 8, device=cloud.device, requires_grad=True)
    table: dict[str, tuple[Any, Any, tuple[Tensor, ...], tuple[Tensor, ...]]] = {
        "gridding": (gridkit.Gridding(64), _grnet.Gridding(64), (many,), (many,)),
        "gridding_reverse": (
            gridkit.GriddingReverse(),
            _grnet.GriddingReverse(64),
            (grid,),
            (grid,),
        ),
        "feature sampling": (
            gridkit.CubicFeatureSampling(),
            _grnet.CubicFeatureSampling(),
            (few.detach(), features),
            (features,),
        ),
        "splat": (gridkit.Splat(32), None, (many, values), (many, values)),
        "gridding_loss": (
            gridkit.GriddingLoss([128], [1]),
            _grnet.GriddingLoss([128], [1]),
            (few, many),
            (few,),
        ),
        "chamfer_distance": (
            gridkit.ChamferDistance(),
            _grnet.ChamferDistance(),
            (few, many),
            (few, many),
        ),
    }
    for name, (own, drop_in, arguments, leaves) in table.items():
        ours, theirs = (
            layer and _both_ways(functools.partial(layer, *arguments), *leaves)
            for layer in (own, drop_in)
        )
        yield name, ours, {"GRNet": theirs} if theirs else {}


def works(cloud: Tensor, voxel: float, kind: str) -> Iterator[Work]:
    """On the whole cloud, and on the points around one of its own."""
    dtype = torch.float16 if cloud.is_cuda else torch.float32
    patch = cloud[(cloud - cloud[len(cloud) // 2]).norm(dim=1).argsort(stable=True)[:_SMALL]]
    for size, points in {"": cloud, f"{_SMALL:,} points": patch}.items():
        for name, ours, others in (*_gridding(points), *_on_points(points, voxel, dtype)):
            named = {f"compat {library}": run for library, run in others.items()}
            yield Work(size or kind, name, ours, others=named, are_alike=False)
