"""Models on the drop-ins, exported to ONNX."""

import pytest
import torch

from tests.compat.models import MODELS, cloud, make
from tests.support.onnx_models import Calls, Exported, assert_same, needs_onnx

pytestmark = [needs_onnx, pytest.mark.slow]


@pytest.mark.parametrize("name", MODELS)
def test_one_file_serves_every_cloud(library, name):
    exported = Exported(make(name, library), *cloud(0.03))
    for given in (cloud(0.3, seed=1), cloud(0.01, seed=2), [t[:1] for t in cloud(0.1)], cloud(0)):
        exported.check(*given)


def test_a_program_that_dynamo_traced_is_taken(library):
    model, rows = make("spconv_unet", library), {0: torch.export.Dim("rows")}
    program = torch.export.export(model, cloud(0.03), dynamic_shapes=(rows, rows), strict=True)
    given = cloud(0.1, seed=1)
    assert_same(Exported(program).run(*given), model(*given))


def test_a_check_of_a_drop_in_fails_by_name(me):
    def forward(layers, features, coords):
        return layers[0](me.SparseTensor(features, coords, tensor_stride=2)).F

    features, coords = cloud(0.03)
    model = Calls(forward, me.MinkowskiConvolution(3, 2, 3, dimension=3))
    exported = Exported(model, features, coords * 2)
    exported.check_refusal("multiples of the tensor_stride", features, coords)
