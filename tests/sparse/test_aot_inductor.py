"""Networks in packages of AOTInductor, which calls operators in a way of its own."""

import pytest
import torch
from torch import nn

from gridkit import sparse
from tests.support.every_operator import recorded_calls
from tests.support.helpers import assert_agree


def test_an_empty_list_may_arrive_as_none():
    tried = set()
    for operator, args in recorded_calls("cpu"):
        emptied = [None if isinstance(arg, list) and not arg else arg for arg in args]
        if any(new is not old for new, old in zip(emptied, args, strict=True)):
            torch.testing.assert_close(operator(*emptied), operator(*args), rtol=0, atol=0)
            tried.add(operator.name())
    assert tried == {"gridkit::sparse_neighbors", "gridkit::sparse_conv_input_gradient"}


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.there_and_back = sparse.Sequential(
            sparse.Conv3d(3, 4, 3, bias=True),
            sparse.Conv3d(4, 4, 2, 2),
            sparse.MaxPool(2),
            sparse.ConvTranspose3d(4, 4, 2, 2),
            sparse.ConvTranspose3d(4, 4, 2, 2),
        )
        self.expanding = sparse.Conv3d(4, 2, 3, 2, expand=True)

    def forward(self, points):
        fine = self.there_and_back(sparse.voxelize(points, 0.25, points)[0])
        coarse = self.expanding(fine)
        return {
            "features": coarse.features,
            "coords": coarse.coords,
            "at points": sparse.devoxelize(fine, points, 0.25),
            "pooled": sparse.GlobalMaxPool()(coarse),
        }


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11 to trace")
@torch.no_grad()
def test_a_package_runs_every_kind_of_layer_on_clouds_of_other_sizes(tmp_path):
    net, rows = Network().eval(), {0: torch.export.Dim("rows", min=2)}
    program = torch.export.export(net, (torch.randn(300, 3),), dynamic_shapes=(rows,))
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "net.pt2"))
    packaged = torch._inductor.aoti_load_package(path)
    for count in (40, 2000):
        points = torch.randn(count, 3)
        assert_agree(packaged(points), net(points))
