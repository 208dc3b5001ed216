"""GRNet takes a point for padding if its x, y and z add up to 0."""

import pytest
import torch

from gridkit.reference.grid import corner_grids
from tests.support.helpers import assert_agree

# The first is padding, and still sets three sides of the loss's box, which leaves out the origin.
PRED = torch.tensor([[[0.875, -0.625, -0.25], [0.55, 0.1, 0.2], [0.6, 0.3, 0.45]]])
GT = torch.tensor([[[0.7, 0.2, 0.1], [0.65, 0.15, 0.3]]])


def test_gridding(library, real_device):
    layer, points = library("extensions.gridding").Gridding(16), PRED.to(real_device)
    assert_agree(layer(points), layer(points[:, 1:]))
    assert layer(points).sum().item() == pytest.approx(2)
    assert layer(points.half()).sum().item() == pytest.approx(3, abs=0.01)


def test_the_loss_keeps_the_box_around_the_padding(library, real_device):
    extension, pred = library("extensions.gridding_loss"), PRED.clone().requires_grad_()
    # A second cloud in the batch sets the same box, and leaves the first one's grids alone.
    batch = torch.cat([pred[:, 1:], pred[:, :2]]), GT.expand(2, -1, -1)
    wanted = {scale: [sums[:1] for sums in corner_grids(*batch, scale)] for scale in (8, 16)}
    clouds = pred.to(real_device), GT.to(real_device)
    assert_agree(torch.cat(extension.GriddingDistance(16)(*clouds)), torch.cat(wanted[16]))
    found = extension.GriddingLoss([8, 16], [1, 3])(*clouds)
    loss = torch.sub(*wanted[8]).abs().mean() + 3 * torch.sub(*wanted[16]).abs().mean()
    assert_agree(found, loss)
    assert_agree(torch.autograd.grad(found, pred)[0], torch.autograd.grad(loss, pred)[0])


def test_chamfer_ignores_padding_only_for_one_cloud(library):
    loss = library("extensions.chamfer_dist").ChamferDistance(ignore_zeros=True)
    a, b = torch.tensor([[[1.0, -1, 0], [1, -1, 1]]]), torch.tensor([[[1.0, -1, 2]]])
    assert loss(a, b) == 1 + 1
    with pytest.warns(UserWarning, match="batch of one"):
        assert loss(a.expand(2, 2, 3), b.expand(2, 1, 3)) == 2.5 + 1
