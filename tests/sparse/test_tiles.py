"""Every tile of the CUDA convolutions, in small whole numbers, which leave nothing to round."""

import pytest
import torch

from gridkit import sparse
from gridkit.build import loader
from gridkit.native import binaries
from gridkit.sparse._ops import conv_plans, tiles
from tests.sparse.networks import random_coords
from tests.sparse.test_schedule import products

NARROW = {
    "a stem of 5x5x5": lambda: sparse.Conv3d(3, 32, 5),
    "a stem of 16": lambda: sparse.Conv3d(16, 16, 3, bias=True),
    "two chunks in groups": lambda: sparse.Conv3d(24, 20, 3, groups=2),
    "48": lambda: sparse.Conv3d(48, 48, 2, 2),
    "96": lambda: sparse.Conv3d(40, 96, 3, region="cross"),
    "depthwise": lambda: sparse.Conv3d(40, 40, 5, groups=40, bias=True),
}
WIDE = {
    "64": lambda: sparse.Conv3d(64, 64, 3, bias=True),
    "96": lambda: sparse.Conv3d(96, 96, 3, region="cross"),
    "strided": lambda: sparse.Conv3d(48, 128, 2, 2),
    "transposed": lambda: sparse.ConvTranspose3d(128, 40, (2, 1, 1), 1, generative=True),
    "groups": lambda: sparse.Conv3d(100, 180, 2, 2, groups=2, bias=True),
    "wider than a tile": lambda: sparse.Conv3d(72, 500, (1, 1, 3)),
}


def step(layer, coords, features, device, dtype):
    layer.to(device, dtype)
    features = features.to(device, dtype).requires_grad_()
    out = layer(sparse.SparseTensor(features, coords.to(device))).features
    gradient = (torch.arange(out.numel()).view_as(out) % 3 - 1).to(device, dtype)
    found = out, *torch.autograd.grad(out, [features, *layer.parameters()], gradient)
    return [tensor.cpu() for tensor in found]


def assert_exact(make, rows, device, dtype, monkeypatch):
    layer, coords = make(), random_coords(rows, side=round(rows ** (1 / 3)) + 2)
    for parameter in layer.parameters():
        parameter.data.random_(-1, 2)
    features = torch.randint(-1, 2, (len(coords), layer.in_channels))
    with monkeypatch.context() as patch:
        patch.setattr(binaries, "cpu", lambda: loader.load("portable"))
        expected = step(layer, coords, features, "cpu", torch.float64)
    for found, exact in zip(step(layer, coords, features, device, dtype), expected, strict=True):
        assert torch.equal(found, exact.to(dtype))


@pytest.mark.parametrize("architecture", ["60", "75", "80"])
@pytest.mark.parametrize("name", NARROW)
def test_narrow_layers_on_each_kind_of_gpu(emulator, monkeypatch, name, architecture):
    monkeypatch.setenv("GRIDKIT_EMULATOR_ARCH", architecture)
    assert_exact(NARROW[name], 150, "cpu", torch.float16, monkeypatch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_a_stem_in_the_wide_types(device, monkeypatch, dtype):
    assert_exact(lambda: sparse.Conv3d(2, 6, 3), 150, device, dtype, monkeypatch)


@pytest.mark.parametrize(
    ("dtype", "processors"), [(torch.float16, 1), (torch.bfloat16, 8)], ids=str
)
@pytest.mark.parametrize("name", WIDE)
def test_wide_layers_on_9_0(emulator, monkeypatch, name, dtype, processors):
    monkeypatch.setenv("GRIDKIT_EMULATOR_ARCH", "90")
    monkeypatch.setattr(conv_plans, "EMULATED", tiles.Gpu(processors, has_wgmma=True))
    _, older = products(emulator, lambda: assert_exact(WIDE[name], 200, "cpu", dtype, monkeypatch))
    assert older == 0


def test_a_plan_for_wgmma_serves_a_binary_that_cannot_use_it(emulator, monkeypatch):
    monkeypatch.setattr(conv_plans, "EMULATED", tiles.Gpu(1, has_wgmma=True))
    assert_exact(WIDE["wider than a tile"], 40, "cpu", torch.float16, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["96", "strided", "groups", "wider than a tile"])
def test_wide_layers_on_this_gpu(monkeypatch, name, dtype):
    assert_exact(WIDE[name], 200, "cuda", dtype, monkeypatch)


@pytest.mark.gpu
def test_a_wide_layer_with_shares_repeats_its_bits(monkeypatch):
    layer, coords = sparse.Conv3d(64, 64, (1, 1, 3)), random_coords(1500, side=14)
    features, runs = torch.randn(len(coords), 64), []
    for seed in "01":
        monkeypatch.setenv("GRIDKIT_EMULATOR_SEED", seed)
        runs.append(step(layer, coords, features, "cuda", torch.float16))
    assert all(map(torch.equal, *runs))


@pytest.mark.parametrize(
    ("width_in", "width_out", "terms"),
    [(8, 16, 8), (3, 32, 8), (16, 48, 16), (48, 48, 48), (96, 96, 96), (32, 192, 32)],
)
def test_no_width_pays_for_more_than_it_has(emulator, monkeypatch, width_in, width_out, terms):
    """Where all of 8 offsets exist for 128 rows. An instruction does 16 by 16 by 8 products."""
    monkeypatch.setattr(conv_plans, "EMULATED", tiles.Gpu(1))
    table, order = torch.zeros(8, 128, dtype=torch.int32), torch.arange(128, dtype=torch.int32)
    features, weight = torch.ones(1, width_in).half(), torch.ones(8, width_in, width_out).half()
    operands = features, weight, None, table, order, None, None, None
    _, issued = products(emulator, lambda: torch.ops.gridkit.sparse_conv(*operands))
    assert issued * 2048 == 8 * 128 * terms * width_out


def test_a_plan_prints_its_choices():
    layer = tiles.Layer(columns=500_000, offsets=27, group_in=96, group_out=96, groups=1)
    plan = tiles.forward(layer, tiles.Gpu(132, has_wgmma=True))
    assert str(plan) == "Forward(width=96, shares=1, shared_rows=0, tf32=False, wgmma=True)"
