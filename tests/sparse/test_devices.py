"""Tensors on more than one device, and a default device that is not the tensors' own."""

import pytest
import torch
from torch import nn

from gridkit import sparse
from gridkit.reference import sparse as twins
from tests.sparse.networks import COORDS, UNet, random_tensor, three_sites
from tests.support.helpers import assert_agree

STRAYS = [
    (lambda: sparse.Conv3d(1, 1, 3, bias=True), "bias"),
    (lambda: sparse.Conv3d(1, 1, 3, bias=True), "weight"),
    (lambda: sparse.Conv3d(1, 1, 1, bias=True), "bias"),
    (lambda: sparse.ConvTranspose3d(1, 1, 3, bias=True), "bias"),
    (lambda: sparse.InstanceNorm(1), "bias"),
    (lambda: sparse.LayerNorm(1), "weight"),
    (lambda: sparse.BatchNorm(1), "bn.bias"),
    (lambda: sparse.BatchNorm(1), "bn.running_mean"),
    (lambda: sparse.SyncBatchNorm(1), "bn.running_var"),
    (lambda: sparse.Sequential(nn.Linear(1, 1)), "0.bias"),
]


@pytest.mark.gpu
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("make", "path"), STRAYS)
def test_a_tensor_that_stayed_on_the_cpu_is_named(make, path, autocast):
    layer = make().cuda()
    state = layer.state_dict()
    layer.load_state_dict(state | {path: state[path].cpu()}, assign=True)
    words = f"features on cuda:0.* {path.rpartition('.')[2]} on cpu"
    with torch.autocast("cuda", enabled=autocast), pytest.raises(ValueError, match=words):
        layer(three_sites("cuda"))


def test_a_bias_that_was_never_loaded_is_named():
    layer = sparse.Conv3d(1, 1, 3, bias=True)
    layer.bias = nn.Parameter(torch.empty(1, device="meta"))
    with pytest.raises(ValueError, match=r"Conv3d: .* weight on cpu, bias on meta"):
        layer(three_sites())


@pytest.mark.gpu
@pytest.mark.parametrize(("own", "default"), [("cpu", "cuda"), ("cuda", "cpu"), ("cuda", "cuda")])
def test_layers_follow_their_input_and_not_the_default_device(own, default):
    net, x, points = UNet().to(own), random_tensor(40, 3, own), torch.rand(9, 3, device=own)

    def step():
        out = net(sparse.SparseTensor(x.features, x.coords))
        batch = points.new_zeros(9, dtype=torch.int64)
        smooth = sparse.devoxelize(out, points, 0.2, batch=batch, mode="trilinear")
        (gradient,) = torch.autograd.grad(smooth.sum() + out.dense().square().sum(), x.features)
        return {"smooth": smooth, "gradient": gradient}

    expected = step()
    with torch.device(default):
        found = step()
    assert found["smooth"].device.type == own
    assert_agree(found, expected)


def test_the_twins_follow_their_input_and_not_the_default_device():
    features, items = torch.tensor([[1.0], [2.0], [4.0]]), COORDS[:, 0]
    with torch.device("meta"):
        table = twins.neighbors(COORDS, COORDS, sparse.Conv3d(1, 1, 3).offsets, [1, 1, 1])
        pooled = twins.pool(features, twins.inverse(table, 3), "sum")
        merged = twins.voxelize(features, 3, features, items, "sum")[0]
    assert (pooled.tolist(), merged.tolist()) == ([[3], [3], [4]], [[3], [4]])
