"""GroupNorm, Unpool and the initialiser, against torch's dense ones."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from gridkit import sparse
from gridkit.reference import sparse as twins
from gridkit.reference.grid import widen
from tests.sparse.networks import random_tensor, three_sites
from tests.support.helpers import assert_agree


def with_gradient(out, x):
    weights = torch.linspace(-1, 1, out.numel()).view(out.shape).to(out)
    return {"out": out, "gradient": torch.autograd.grad(out, x.features, weights)[0]}


@pytest.mark.parametrize("groups", [1, 2, 6])
def test_group_norm_is_torchs_on_each_cloud(real_device, dtype, groups):
    x = random_tensor(90, 6, real_device, dtype)
    x = sparse.SparseTensor(x.features, x.coords * 2)  # The second of three clouds is empty.
    wide = widen(x.features)
    dense = nn.GroupNorm(groups, 6).to(wide)
    nn.init.normal_(dense.weight), nn.init.normal_(dense.bias)
    layer = sparse.GroupNorm(groups, 6).to(wide)
    layer.load_state_dict(dense.state_dict())
    expected = torch.zeros_like(wide)
    for item in (0, 2):
        own = x.coords[:, 0] == item
        expected[own] = dense(wide[own].T[None])[0].T
    assert_agree(with_gradient(layer(x).features, x), with_gradient(expected.to(dtype), x))


def test_unpooling_undoes_a_pooling_as_nearest_upsampling(device, dtype):
    x = random_tensor(40, 3, device, dtype)
    coarse = sparse.MaxPool(2)(x)
    upsampled = functional.interpolate(widen(coarse.dense(3)), scale_factor=2).to(dtype)
    out = sparse.Unpool(2)(coarse)
    assert out.coords is x.coords and out.stride == x.stride
    assert torch.equal(out.features, upsampled.movedim(1, -1)[x.coords.long().unbind(1)])
    assert torch.equal(sparse.Unpool(2, generative=True)(coarse).dense(6), upsampled)


def test_unpooling_averages_the_windows_that_hold_a_site(device):
    coarse, fine = (random_tensor(30, 2, device, side=side) for side in (3, 7))
    coarse = sparse.SparseTensor(coarse.features, coarse.coords, stride=2)
    layer = sparse.Unpool(3, 2)
    down = twins.neighbors(fine.coords.cpu(), coarse.coords.cpu(), layer.offsets, layer.stride)
    expected = twins.pool(coarse.features, twins.inverse(down, len(fine.coords)).to(device), "mean")
    found = layer(coarse, fine).features
    assert_agree(with_gradient(found, coarse), with_gradient(expected, coarse))


@pytest.mark.parametrize("count", [0, 30])
@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16])
def test_they_keep_the_dtype_under_autocast_and_take_no_sites(real_device, count, given):
    x = random_tensor(count, 4, real_device, given)
    net = sparse.Sequential(sparse.AvgPool(2), sparse.GroupNorm(2, 4), sparse.Unpool(2))
    expected = with_gradient(net.to(real_device)(x).features, x)
    with torch.autocast(real_device.type, torch.bfloat16):
        out = net(x).features
    assert (out.dtype, out.shape) == (given, x.features.shape)
    assert_agree(with_gradient(out, x), expected)


@pytest.mark.parametrize("mode", ["fan_in", "fan_out"])
@pytest.mark.parametrize(("size", "groups"), [(1, 1), (3, 4)])
def test_kaiming_normal_has_the_spread_of_a_dense_layers(real_device, dtype, mode, size, groups):
    weight = sparse.Conv3d(64, 256, size, groups=groups).to(real_device, dtype).weight
    dense = nn.Conv3d(64, 256, size, groups=groups).weight
    assert sparse.kaiming_normal_(weight, 0.5, mode) is weight
    expected = nn.init.kaiming_normal_(dense, 0.5, mode).std().item()
    assert weight.float().std().item() == pytest.approx(expected, rel=0.03)
    assert weight.is_leaf and weight.is_contiguous()


def test_kaiming_normal_uses_its_generator():
    one, other = (
        sparse.kaiming_normal_(torch.empty(8, 2, 3), generator=torch.Generator().manual_seed(1))
        for _ in range(2)
    )
    assert torch.equal(one, other)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: sparse.GroupNorm(8, 2), ValueError, "groups comes first"),
        (lambda: sparse.GroupNorm(1, 2)(three_sites()), ValueError, r"GroupNorm: .*\[N, 2\]"),
        (lambda: sparse.Unpool(2)(three_sites(stride=2)), ValueError, "generative=True"),
        (lambda: sparse.Unpool(2, axes=2)(three_sites()), ValueError, "axes=3"),
        (lambda: sparse.kaiming_normal_(torch.ones(3, 4)), ValueError, r"found \[3, 4\]"),
        (lambda: sparse.kaiming_normal_(sparse.Conv3d(1, 1, 3)), TypeError, r"Pass the \.weight"),
    ],
)
def test_wrong_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()
