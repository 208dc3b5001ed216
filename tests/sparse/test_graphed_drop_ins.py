"""sparse.graphed on the MinkowskiEngine and TorchSparse drop-ins."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from gridkit import sparse
from gridkit.compat import _minkowski, _torchsparse
from tests.sparse.test_graphed import assert_replays, cloud, trained, voxels

pytestmark = pytest.mark.gpu


def cells(points):
    """With a batch index, and with repeats."""
    return nn.functional.pad(points * 4 + 8, (1, 0))


@pytest.fixture
def me():
    return SimpleNamespace(**_minkowski.modules()["MinkowskiEngine"])


@pytest.mark.parametrize("repeats", [False, True])
def test_minkowski_down_and_up(me, repeats):
    down = me.MinkowskiConvolution(3, 4, 2, 2, dimension=3)
    up = me.MinkowskiConvolutionTranspose(4, 3, 2, 2, dimension=3)
    network = trained(nn.Sequential(down, me.MinkowskiBatchNorm(4), me.MinkowskiReLU(), up)).cuda()

    def run(points):
        given = voxels(points)
        parts = (points, cells(points).int()) if repeats else (given.features, given.coords)
        x = me.SparseTensor(*parts)
        y = me.cat(x, network(x) + x)
        return y.F[x.inverse_mapping], y.C, len(y)

    assert_replays(run)


def test_minkowski_from_points_to_points(me):
    layer = trained(me.MinkowskiConvolution(3, 4, 3, dimension=3)).cuda()

    def run(points):
        field = me.TensorField(points, cells(points))
        return layer(field.sparse()).slice(field).F

    assert_replays(run)


def test_torchsparse_down_and_up(monkeypatch):
    monkeypatch.setattr("gridkit.compat._settings.torchsparse_version", "2.1")
    modules = _torchsparse.modules()
    make, conv = modules["torchsparse"]["SparseTensor"], modules["torchsparse.nn"]["Conv3d"]
    down = trained(nn.Sequential(conv(3, 4, 3), conv(4, 4, 2, 2))).cuda()
    up = trained(conv(4, 2, 2, 2, transposed=True)).cuda()

    def run(points):
        x = voxels(points + 2)
        y = down(make(x.features, x.coords))
        return y.F, y.C, up(y).F

    assert_replays(run)


def test_a_layer_that_no_graph_can_run_names_its_drop_in(me):
    pool = me.MinkowskiGlobalAvgPooling()
    fast = sparse.graphed(lambda points: pool(me.SparseTensor(points, cells(points).int())).F)
    assert fast(cloud(90)).shape == torch.Size([1, 3])
    with pytest.raises(RuntimeError, match="inside the MinkowskiEngine drop-in"):
        fast(cloud(100))
