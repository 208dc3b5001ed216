"""Derivatives of derivatives, as a gradient penalty needs them."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import gradgradcheck
from torch.func import functional_call

from gridkit import sparse
from gridkit.native import shortcut
from gridkit.reference import sparse as twins
from tests.sparse.networks import random_tensor
from tests.support.helpers import assert_agree

LAYERS = {
    "submanifold": sparse.Conv2d(2, 3, 3, bias=True),
    "cross": sparse.Conv2d(2, 3, 3, region="cross"),
    "no opposites": sparse.Conv2d(2, 3, 2),
    "pointwise": sparse.Conv2d(2, 3, 1),
    "strided": sparse.Conv2d(2, 3, 2, 2),
    "expanding": sparse.Conv2d(2, 1, 3, 2, expand=True),
    "grouped": sparse.Conv2d(2, 6, 3, groups=2),
    "depthwise": sparse.Conv2d(2, 2, 3, 2, groups=2),
    "transposed": sparse.Sequential(sparse.SumPool(2, axes=2), sparse.ConvTranspose2d(2, 3, 3, 2)),
    "generative": sparse.ConvTranspose2d(2, 1, 2, generative=True, bias=True),
    "max": sparse.MaxPool(3, 2, axes=2),
    "unpooling": sparse.Sequential(sparse.AvgPool(2, axes=2), sparse.Unpool(3, 2, axes=2)),
    "group norm": sparse.GroupNorm(1, 2),
    "global max": sparse.GlobalMaxPool(),
}


@pytest.mark.parametrize("dispatched", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_gradgradcheck(real_device, name, dispatched, monkeypatch):
    if dispatched:
        monkeypatch.setattr(shortcut, "_USUAL_ON_THREAD", ())
    x = random_tensor(14, 2, real_device, torch.float64, axes=2, side=4)
    layer = copy.deepcopy(LAYERS[name]).to(real_device, torch.float64)
    parameters = dict(layer.named_parameters())

    def function(features, *tensors):
        given = dict(zip(parameters, tensors, strict=True))
        out = functional_call(layer, given, x.with_features(features))
        return getattr(out, "features", out)

    assert gradgradcheck(function, (x.features, *parameters.values()), fast_mode=True)


def derivatives(out, leaves, orders):
    """Those of a sum of squares, then of the sum of their squares, and so on."""
    results = [out]
    for _ in range(orders):
        total = sum(result.double().square().sum() for result in results)
        results = torch.autograd.grad(total, leaves, create_graph=True)
    return {str(place): result for place, result in enumerate(results)}


@pytest.mark.parametrize(("stride", "groups"), [(1, 1), (2, 2), (1, 4)])
def test_the_third_order_against_the_twin(device, stride, groups):
    x = random_tensor(40, 4, device, torch.float64, axes=2)
    layer = sparse.Conv2d(4, 4, 3, stride, groups=groups).to(device, torch.float64)
    out, leaves = layer(x), (x.features, layer.weight)
    table = twins.neighbors(x.coords.cpu(), out.coords.cpu(), layer.offsets, layer.stride)
    expected = twins.convolve(*leaves, table.to(device))
    assert_agree(derivatives(out.features, leaves, 3), derivatives(expected, leaves, 3))


def test_an_empty_window_of_a_maximum_has_no_second_derivative(real_device):
    x, target = (random_tensor(9, 2, real_device, torch.float64, side=4) for _ in range(2))
    layer = sparse.MaxPool(2, 1)
    assert (layer(x, target).features == 0).any()
    assert gradgradcheck(
        lambda features: layer(x.with_features(features), target).features, x.features
    )


def critic():
    return sparse.Sequential(
        sparse.Conv3d(3, 8, 3),
        sparse.BatchNorm(8),
        nn.ReLU(),
        sparse.Conv3d(8, 8, 2, 2, bias=True),
        sparse.GroupNorm(2, 8),
        nn.LeakyReLU(0.2),
        sparse.MaxPool(3, 1),
        sparse.Conv3d(8, 8, 3, groups=8),
        sparse.InstanceNorm(8),
        nn.GELU(),
        sparse.AvgPool(2),
        sparse.LayerNorm(8),
        sparse.GlobalAvgPool(),
        nn.Linear(8, 1, bias=False),
    )


def penalty(net, x):
    (slope,) = torch.autograd.grad(net(x).sum(), x.features, create_graph=True)
    return slope.double().square().sum()


def test_a_critics_penalty_against_finite_differences(real_device):
    net = critic().to(real_device, torch.float64)
    x = random_tensor(100, 3, real_device, torch.float64, side=8)
    parameters = dict(net.named_parameters())

    def function(*tensors):
        given = dict(zip(parameters, tensors, strict=True))
        return penalty(lambda x: functional_call(net, given, x), x)

    assert torch.autograd.gradcheck(function, tuple(parameters.values()), fast_mode=True)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("count", [0, 3])
def test_a_penalty_in_every_dtype_and_on_no_sites(real_device, dtype, autocast, count):
    """Small integers, which every dtype holds exactly."""
    net = sparse.Sequential(
        sparse.Conv3d(1, 2, 3), sparse.MaxPool(2), sparse.Conv3d(2, 1, 2, 2), sparse.GlobalSumPool()
    )
    for weight in net.parameters():
        nn.init.ones_(weight)
    x = random_tensor(count, 1, side=2, items=1)

    def gradients(device, dtype, autocast):
        net.to(device, dtype)
        features = torch.ones_like(x.features).to(device, dtype).requires_grad_()
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = penalty(net, sparse.SparseTensor(features, x.coords.to(device)))
        found = torch.autograd.grad(loss, list(net.parameters()))
        assert {gradient.dtype for gradient in found} == {dtype}
        return [gradient.tolist() for gradient in found]

    expected = gradients(torch.device("cpu"), torch.float64, False)
    assert torch.tensor(expected[0]).any() == (count > 0)
    assert gradients(real_device, dtype, autocast) == expected
