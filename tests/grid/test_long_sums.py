"""Very many float32 points in one cell. A plain running sum of these is off by 0.1% or more."""

import contextlib

import pytest
import torch

import gridkit
from gridkit.testing._runs import deterministic
from tests.support.helpers import assert_agree

COUNT = 300_000
SPOT = [0.11, 0.23, -0.37]


def crowd():
    """Two cells take turns, so that a spill at regular places would miss one of them."""
    spot = torch.tensor(SPOT)
    return torch.stack([spot, -spot]).repeat(COUNT // 2, 1)[None]


def gridding(points):
    return gridkit.gridding(points, 8)


def splat(points):
    return gridkit.splat(points, torch.full_like(points[..., :1], 0.7), 8)


def sampling_gradient(points, channels=1):
    features = points.new_zeros(len(points), channels, 8, 8, 8, requires_grad=True)
    samples = gridkit.cubic_feature_sampling(points, features)
    return torch.autograd.grad(samples, features, torch.full_like(samples, 0.7))[0]


def assert_close(found, expected):
    torch.testing.assert_close(found.cpu().double(), expected, rtol=5e-5, atol=0)


@pytest.mark.parametrize("scatter", [gridding, splat, sampling_gradient])
@pytest.mark.parametrize("fixed_order", [False, True])
def test_a_scatter_keeps_its_mass(device, scatter, fixed_order):
    points = crowd().to(device)
    expected = scatter(points[:, :2]).cpu().double() * (COUNT // 2)
    with deterministic() if fixed_order else contextlib.nullcontext():
        assert_close(scatter(points), expected)


def test_the_sampling_gradient_keeps_its_mass_in_a_tile_of_channels():
    points = crowd()
    expected = sampling_gradient(points[:, :2], 5).double() * (COUNT // 2)
    assert_close(sampling_gradient(points, 5), expected)


def test_the_gridding_loss_keeps_its_mass(device):
    points, other = crowd().to(device), torch.zeros(1, 1, 3, device=device)
    expected = gridkit.gridding_loss(points[:, :2], other, 8).cpu().double() * (COUNT // 2)
    assert_close(gridkit.gridding_loss(points, other, 8), expected)


def test_one_point_may_be_the_nearest_of_very_many(real_device):
    points = crowd().abs().to(real_device)
    point = torch.zeros(1, 1, 3, device=real_device, requires_grad=True)
    gridkit.chamfer_distance(points, point).backward()
    assert_close(point.grad, -4 * points[:, :1].cpu().double())


def scatters(points, values):
    features = values.new_zeros(*values.shape[::2], 9, 9, 9, requires_grad=True)
    samples = gridkit.cubic_feature_sampling(points, features)
    (gradient,) = torch.autograd.grad(samples, features, values[:, :, None].expand_as(samples))
    return gridkit.gridding(points, 9, "drop"), gridkit.splat(points, values, 9), gradient


@pytest.mark.parametrize("channels", [1, 6, 19])
def test_spills_return_to_their_own_cloud_and_channel(backend, channels):
    points, values = torch.rand(2, 3100, 3) * 2.2 - 1.1, torch.randn(2, 3100, channels)
    found = scatters(points.to(backend), values.to(backend))
    # The first 1,024 points of a cloud never spill.
    pieces = zip(points.to(backend).split(1024, 1), values.to(backend).split(1024, 1), strict=True)
    parts = [scatters(*piece) for piece in pieces]
    for whole, *own_parts in zip(found, *parts, strict=True):
        assert_agree(whole, sum(own_parts))


def test_spills_do_not_depend_on_the_threads_or_the_batch():
    points, values = torch.randn(2, 40_000, 3) / 4, torch.randn(2, 40_000, 5)
    before = torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = scatters(points, values)
        torch.set_num_threads(7)
        found = scatters(points[1:], values[1:])
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(one, other[1:]) for one, other in zip(found, expected, strict=True))
