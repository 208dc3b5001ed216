"""Voxels, pooling and normalisation."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from gridkit import sparse
from gridkit.reference import sparse as twins
from gridkit.selftest.sparse_samples import pooling
from gridkit.testing._layouts import strided
from gridkit.testing._runs import deterministic, evaluate
from tests.sparse.networks import random_coords, random_tensor, three_sites, values
from tests.support.helpers import assert_agree


def cells(x, size, device):
    return sparse.voxelize(torch.tensor(x, device=device)[:, None], size)[0].coords[:, 1].tolist()


def test_cells_round_down_and_come_from_a_true_division(backend):
    assert cells([-0.5, 0.5], 1, backend) == [-1, 0]
    below = np.nextafter(np.float32(52), np.float32(0))
    assert cells([float(below)], 0.1, backend) == [int(below / np.float32(0.1))] == [519]


def test_float64_points_give_a_float64_mean(device):
    points = torch.tensor([[1e8 + 0.1], [1e8 + 0.2], [1e8 + 1]], dtype=torch.float64, device=device)
    x, rows = sparse.voxelize(points, 1, points.new_tensor([[2], [4], [9]]))
    assert (values(x), x.dtype, rows.tolist()) == ([3, 9], torch.float64, [0, 0, 1])


def test_without_features_a_sum_counts_the_points():
    x, _ = sparse.voxelize(torch.tensor([[0.1, 0], [0.1, 3], [0.2, 1]]), (1, 2), reduce="sum")
    assert (values(x), x.batch_size) == ([2, 1], 1)


@pytest.mark.parametrize("how", ["mean", "sum", "max", "first"])
@pytest.mark.parametrize(("count", "size"), [(0, 1), (700, 0.4), (1500, 9)])
def test_voxelize_against_the_twin(backend, dtype, how, count, size):
    points, batch = torch.randn(count, 2), torch.randint(2, (count,))
    inputs = points, torch.randn(count, 3).to(dtype).requires_grad_(), batch

    def native(points, features, batch):
        x, rows = sparse.voxelize(points, size, features, batch=batch, reduce=how)
        _, coords, expected = twins.voxelize(*inputs[:1], size, *inputs[1:], how)
        assert (x.coords.tolist(), rows.tolist()) == (coords.tolist(), expected.tolist())
        return x.features

    twin = evaluate(lambda points, *rest: twins.voxelize(points, size, *rest, how)[0], inputs)
    assert_agree(evaluate(native, inputs, backend, strided), twin)


def test_10000_features_in_one_voxel_give_the_same_bits(device, monkeypatch):
    points, features, sums = (
        torch.rand(10_000, 3).to(device),
        torch.randn(10_000, 1).to(device),
        set(),
    )
    for run in range(20):
        monkeypatch.setenv("GRIDKIT_EMULATOR_SEED", str(run))
        with deterministic():
            sums.add(sparse.voxelize(points, 1, features, reduce="sum")[0].features.item())
    assert len(sums) == 1


def test_nearest_reads_each_points_cell_at_any_stride(device):
    points = torch.randn(300, 3, device=device)
    x, rows = sparse.voxelize(points, 0.3, points)
    assert torch.equal(sparse.devoxelize(x, points, 0.3), x.features[rows])
    coarse = sparse.MaxPool(2)(x)
    coarse = coarse.with_features(coarse.coords.float())
    assert torch.equal(sparse.devoxelize(coarse, points, 0.3)[:, 1:].int(), x.coords[rows, 1:] // 2)
    assert not sparse.devoxelize(x, points + 100, 0.3).any()


def test_trilinear_without_normalising_is_grid_sample(device):
    volume = torch.randn(1, 2, 4, 4, 4, dtype=torch.float64) * (torch.rand(4, 4, 4) < 0.5)
    inputs = volume.requires_grad_(), (torch.rand(99, 3, dtype=torch.float64) * 5).requires_grad_()

    def native(volume, points):
        x = sparse.SparseTensor.from_dense(volume)
        return sparse.devoxelize(x, points, 1.25, mode="trilinear", normalize=False)

    def dense(volume, points):
        where = (points / 2.5 - 1).flip(1)[None, None, None]
        return functional.grid_sample(volume * (volume != 0), where, align_corners=False)[
            0, :, 0, 0
        ].T

    assert_agree(evaluate(native, inputs, device), evaluate(dense, inputs))


def test_trilinear_keeps_a_constant_field_constant(device):
    points = torch.randn(300, 3, device=device)
    coarse = sparse.MaxPool(2)(sparse.voxelize(points, 0.1)[0])
    found = sparse.devoxelize(coarse, points, 0.1, mode="trilinear")
    assert_agree(found, torch.ones(300, 1))


@pytest.mark.parametrize(
    ("kind", "how"), [(sparse.MaxPool, "max"), (sparse.AvgPool, "mean"), (sparse.SumPool, "sum")]
)
@pytest.mark.parametrize("window", [{"stride": 2}, {"stride": 1}, {"stride": 3, "expand": True}])
def test_local_pooling_against_the_twin(backend, dtype, kind, how, window):
    case = pooling(kind(3, axes=2, **window), how, random_coords(90, 2, side=9, low=-4), dtype)
    assert_agree(
        evaluate(case.native, case.inputs, backend, strided), evaluate(case.twin, case.inputs)
    )


def test_a_maximum_may_be_negative_infinite_or_nan(backend):
    x = three_sites(backend)
    x = x.with_features(
        x.features.new_tensor([[-2, 1, -np.inf], [-1, np.nan, -np.inf], [-4, 0, -np.inf]])
    )
    for found in (sparse.MaxPool(2)(x).features[0], sparse.GlobalMaxPool()(x)[0]):
        assert str(found.tolist()) == "[-1.0, nan, -inf]"


@pytest.mark.parametrize(
    ("layer", "how"),
    [
        (sparse.GlobalMaxPool(), "max"),
        (sparse.GlobalAvgPool(), "mean"),
        (sparse.GlobalSumPool(), "sum"),
    ],
)
def test_global_pooling_against_the_twin(device, dtype, layer, how):
    coords = random_coords(1500, side=20) * torch.tensor([2, 1, 1, 1])
    inputs = torch.randn(len(coords), 5).to(dtype).requires_grad_(), coords
    found = evaluate(lambda *x: layer(sparse.SparseTensor(*x)), inputs, device)
    assert_agree(found, evaluate(lambda f, c: twins.reduce(f, c[:, 0], 3, how), inputs))


def per_cloud(features, items):
    out = torch.zeros_like(features)
    for item in items.unique():
        out[items == item] = functional.instance_norm(features[items == item].T[None])[0].T
    return out


@pytest.mark.parametrize(
    ("kind", "plain"),
    [
        (sparse.BatchNorm, lambda f, _: functional.batch_norm(f, None, None, training=True)),
        (sparse.InstanceNorm, per_cloud),
        (sparse.LayerNorm, lambda f, _: functional.layer_norm(f, [5])),
    ],
)
def test_normalisation(device, kind, plain):
    coords, layer = random_coords(200), kind(5).to(device, torch.float64)
    weight, bias = layer.parameters()
    weight.data.fill_(2), bias.data.fill_(3)
    inputs = (torch.randn(len(coords), 5, dtype=torch.float64) + 9).requires_grad_(), coords
    found = evaluate(lambda *x: layer(sparse.SparseTensor(*x)).features, inputs, device)
    assert_agree(found, evaluate(lambda f, c: plain(f, c[:, 0]) * 2 + 3, inputs))
    assert layer(random_tensor(0, 5, device, torch.float64)).features.shape == (0, 5)


@pytest.mark.parametrize(
    "layer",
    [
        sparse.BatchNorm(4),
        sparse.InstanceNorm(4),
        sparse.LayerNorm(4),
        sparse.AvgPool(2),
        sparse.MaxPool(2),
    ],
    ids=str,
)
@pytest.mark.parametrize("given", [torch.float32, torch.float16, torch.bfloat16])
def test_the_dtype_is_kept_under_autocast_in_train_and_eval(real_device, layer, given):
    x = random_tensor(50, 4, real_device, given)
    with torch.autocast(real_device.type, torch.float16 if given == torch.float32 else given):
        assert {layer.to(real_device).train(mode)(x).dtype for mode in (True, False)} == {given}
