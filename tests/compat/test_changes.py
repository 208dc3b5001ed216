"""The drop-ins follow what a program changes, and lose nothing without a word."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.sparse.networks import random_coords


def for_spconv(spconv):
    coords = random_coords(80, side=8).int()
    return spconv.SparseConvTensor(torch.randn(len(coords), 2).requires_grad_(), coords, [8] * 3, 2)


def for_me(me):
    coords = random_coords(80, side=8).int()
    return me.SparseTensor(torch.randn(len(coords), 2).requires_grad_(), coords)


def assert_computes_as(layer, expected, x):
    expected.load_state_dict(layer.state_dict())
    assert repr(layer) == repr(expected)
    assert torch.equal(layer(x).features, expected(x).features)


@pytest.mark.parametrize(
    ("kind", "channels", "changes"),
    [
        ("SubMConv3d", (2, 2), {"dilation": 2}),
        ("SparseConv3d", (2, 2), {"stride": np.array([2, 1, 2]), "padding": (1, 1, 1)}),
        ("SparseConvTranspose3d", (2, 2), {"stride": 2}),
        ("SparseMaxPool3d", (), {"kernel_size": 2}),
    ],
)
def test_spconv_follows_an_assignment(spconv, kind, channels, changes):
    x, kind, options = for_spconv(spconv), getattr(spconv, kind), {"kernel_size": 3, "stride": 1}
    layer = kind(*channels, **options)
    layer(x)
    for name, value in changes.items():
        setattr(layer, name, value)
    assert_computes_as(layer, kind(*channels, **options | changes), x)


def test_spconv_follows_a_change_in_place(spconv):
    layer = spconv.SubMConv3d(2, 2, 3)
    layer.dilation[1] = 2
    assert_computes_as(layer, spconv.SubMConv3d(2, 2, 3, dilation=(1, 2, 1)), for_spconv(spconv))


def test_spconv_refuses_a_stride_that_would_misread_the_weights(spconv):
    layer = spconv.SparseConv3d(2, 2, 1)
    layer.stride = 2
    with pytest.raises(NotImplementedError, match="Make a new layer"):
        layer(for_spconv(spconv))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "dilation", 2),
        lambda layer: setattr(layer.kernel_generator, "kernel_dilation", [2, 2, 2]),
        lambda layer: layer.kernel_generator.kernel_dilation.__setitem__(slice(3), [2, 2, 2]),
    ],
)
def test_minkowski_follows_the_layer_and_its_generator(me, change):
    x, layer = for_me(me), me.MinkowskiConvolution(2, 2, 3, dimension=3)
    layer(x)
    change(layer)
    assert_computes_as(layer, me.MinkowskiConvolution(2, 2, 3, dilation=2, dimension=3), x)


def test_minkowski_follows_a_stride_and_refuses_another_size(me):
    layer = me.MinkowskiConvolution(2, 2, 1, dimension=3)
    layer.stride = 2
    assert layer(for_me(me)).tensor_stride == [2, 2, 2]
    for owner in (layer, layer.kernel_generator):
        owner.kernel_size = 1
        with pytest.raises(NotImplementedError, match="kernel_size"):
            owner.kernel_size = 3


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_reentrant_checkpointing_raises(spconv, me):
    layers = spconv.SubMConv3d(2, 2, 3), me.MinkowskiConvolution(2, 2, 3, dimension=3)
    for layer, x in zip(layers, (for_spconv(spconv), for_me(me)), strict=True):
        with pytest.raises(RuntimeError, match="use_reentrant=False"):
            checkpoint(layer, x, use_reentrant=True)


@pytest.mark.filterwarnings("error")
def test_sparse_quantize_refuses_float32_map_coordinates(me):
    points = np.random.default_rng(0).random((50, 3)) + np.array([456_000, 5_428_000, 110])
    me.utils.sparse_quantize(points, quantization_size=0.05)
    with pytest.raises(ValueError, match="too coarse"):
        me.utils.sparse_quantize(points.astype(np.float32), quantization_size=0.05)


def test_the_other_quantisers_refuse_them_too(library):
    points = np.array([[456_000.01, 5_428_000.01, 110], [456_000.01, 5_428_000.11, 110]])
    quantize = library("torchsparse.utils.quantize", torchsparse_version="2.1").sparse_quantize
    assert len(quantize(points, 0.05)) == 2
    with pytest.raises(ValueError, match="too coarse"):
        quantize(points.astype(np.float32), 0.05)
    bounds = [*points[0], *points[0] + 9]
    with pytest.raises(ValueError, match="too coarse"):
        library("spconv.pytorch.utils").PointToVoxel([0.05] * 3, bounds, 3, 9, 1)


def test_a_change_through_numpy_is_followed(spconv, library):
    x, layer = for_spconv(spconv), spconv.SubMConv3d(2, 2, 3)
    layer(x)
    x.indices.numpy()[:, 1] = 7 - x.indices.numpy()[:, 1]
    fresh = spconv.SparseConvTensor(x.features, x.indices.clone(), [8] * 3, 2)
    assert torch.equal(layer(x).features, layer(fresh).features)

    torchsparse = library("torchsparse", torchsparse_version="2.1")
    x, layer = (
        torchsparse.SparseTensor(x.features, x.indices.clone()),
        torchsparse.nn.Conv3d(2, 2, 3),
    )
    layer(x)
    x.C.numpy()[:, 1] = 7 - x.C.numpy()[:, 1]
    assert torch.equal(layer(x).F, layer(type(x)(x.F, x.C.clone())).F)
