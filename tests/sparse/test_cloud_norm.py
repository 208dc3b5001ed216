"""GroupNorm and InstanceNorm, against torch's on each cloud by itself."""

import pytest
import torch
from torch.nn.functional import group_norm

from gridkit import sparse
from tests.support.helpers import assert_agree


def clouds(sizes):
    """With their rows in no order."""
    items = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    return torch.stack([items, torch.arange(len(items))], 1)


def cloud_by_cloud(features, items, groups, weight, bias):
    out = torch.zeros_like(features)
    for item in items.unique():
        own = features[items == item]
        out[items == item] = group_norm(own.T[None], groups, weight, bias)[0].T
    return out


@pytest.mark.parametrize("sizes", [(700,), (600, 0, 2, 257, 0)], ids=["one", "uneven"])
@pytest.mark.parametrize(("groups", "channels"), [(1, 6), (4, 24), (16, 16)])
def test_results_and_gradients(backend, dtype, sizes, groups, channels):
    coords, layer = clouds(sizes), sparse.GroupNorm(groups, channels).to(dtype)
    layer.weight.data.normal_()[0] = 0  # As at the start of a residual block's training.
    layer.bias.data.normal_()
    features = (torch.randn(len(coords), channels) + torch.arange(channels) % 3).to(dtype)
    gradient = torch.randn_like(features)
    exact = [t.detach().double().requires_grad_() for t in (features, *layer.parameters())]
    expected = cloud_by_cloud(exact[0], coords[:, 0], groups, *exact[1:])
    expected = [expected, *torch.autograd.grad(expected, exact, gradient.double())]
    features = features.to(backend).requires_grad_()
    x = sparse.SparseTensor(features, coords.to(backend), batch_size=len(sizes))
    out = layer.to(backend)(x).features
    found = out, *torch.autograd.grad(out, [features, *layer.parameters()], gradient.to(backend))
    for one, other in zip(found, expected, strict=True):
        assert_agree(one, other.to(dtype))


@pytest.mark.parametrize("sizes", [(5,), (3, 4)], ids=["one", "two"])
def test_second_derivatives(device, sizes):
    x = sparse.SparseTensor(torch.ones(sum(sizes), 4), clouds(sizes), batch_size=len(sizes)).to(
        device
    )
    layer = sparse.GroupNorm(2, 4)

    def function(features, weight, bias):
        parameters = {"weight": weight, "bias": bias}
        return torch.func.functional_call(layer, parameters, x.with_features(features)).features

    shapes = (sum(sizes), 4), (4,), (4,)
    inputs = [torch.randn(shape).to(device, torch.float64).requires_grad_() for shape in shapes]
    out, gradient = function(*inputs), torch.randn_like(inputs[0])
    first = torch.autograd.grad(out, inputs, gradient, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(out, inputs, gradient, create_graph=True), first)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)
