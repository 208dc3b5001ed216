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
    """Two cells take turns."""
    spot = torch.tensor(SPOT)
    return torch.stack([spot, -spot]).repeat(COUNT // 2, 1)[None]


def gridding(points):
    return gridkit.gridding(points, 8, "drop")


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


@pytest.mark.parametrize("scatter", [gridding, splat, sampling_gradient])
def test_a_scatter_keeps_its_mass_when_the_atomics_land_late(emulator, monkeypatch, scatter):
    monkeypatch.setenv("GRIDKIT_EMULATOR_ADDS", "late")
    points = crowd()
    assert_close(scatter(points), scatter(points[:, :2]).double() * (COUNT // 2))


@pytest.mark.parametrize("scatter", [gridding, splat, sampling_gradient])
def test_a_crowd_among_dropped_points_keeps_its_mass(real_device, scatter):
    spots = torch.rand(24, 1, 3, device=real_device) * 1.6 - 0.8
    is_member = torch.rand(24, 60_000, 1, device=real_device) < 0.2
    expected = scatter(spots).flatten(1).double() * is_member.sum(1)
    found = scatter(torch.where(is_member, spots, 9)).flatten(1)
    assert_close(found, expected.cpu())


def test_the_sampling_gradient_keeps_its_mass_in_a_tile_of_channels():
    points = crowd()
    expected = sampling_gradient(points[:, :2], 5).double() * (COUNT // 2)
    assert_close(sampling_gradient(points, 5), expected)


def test_the_gridding_loss_keeps_its_mass(device):
    points, other = crowd().to(device), torch.zeros(1, 1, 3, device=device)
    expected = gridkit.gridding_loss(points[:, :2], other, 8).cpu().double() * (COUNT // 2)
    assert_close(gridkit.gridding_loss(points, other, 8), expected)


@pytest.mark.parametrize("count", [16_000, COUNT])
def test_one_point_may_be_the_nearest_of_very_many(real_device, count):
    points = crowd()[:, :count].abs().to(real_device)
    point = torch.zeros(1, 1, 3, device=real_device, requires_grad=True)
    gridkit.chamfer_distance(points, point).backward()
    assert_close(point.grad, -4 * points[:, :1].cpu().double())


def scatters(points, values, scale=9, neighborhood=1):
    features = values.new_zeros(*values.shape[::2], scale, scale, scale, requires_grad=True)
    samples = gridkit.cubic_feature_sampling(points, features, neighborhood)
    (gradient,) = torch.autograd.grad(samples, features, values[:, :, None].expand_as(samples))
    grid = gridkit.splat(points, values, (scale, scale + 1, scale + 2))
    return gridkit.gridding(points, scale, "drop"), grid, gradient


@pytest.mark.parametrize(("channels", "scale", "reach"), [(1, 9, 1), (6, 2, 2), (19, 4, 1)])
def test_crowds_return_to_their_own_cloud_and_channel(backend, channels, scale, reach):
    """Half of the points crowd the grid's corners, and the others lie anywhere."""
    points, values = torch.rand(2, 3100, 3) * 2.2 - 1.1, torch.randn(2, 3100, channels)
    points[:, ::2] = points[:, ::2].sign() * (1 - torch.rand(2, 1550, 3) / 20)
    points[0, ::8] = 1
    found = scatters(points.to(backend), values.to(backend), scale, reach)
    # A cloud of 1,024 points is never counted.
    pieces = zip(points.to(backend).split(1024, 1), values.to(backend).split(1024, 1), strict=True)
    parts = [scatters(*piece, scale, reach) for piece in pieces]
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
