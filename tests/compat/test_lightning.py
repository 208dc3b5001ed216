"""Lightning's precisions convert a batch, and Fabric's an output too, by walking through it."""

import copy
import dataclasses

import pytest
import torch

from gridkit import sparse
from tests.sparse.networks import random_tensor


def converted(value, dtype):
    """As Lightning does: a dataclass is copied but for its fields, which are then assigned."""
    if isinstance(value, torch.Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if not dataclasses.is_dataclass(value):
        return value
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    made = copy.deepcopy(value, {id(spared): spared for spared in fields.values()})
    for name, field in fields.items():
        setattr(made, name, converted(field, dtype))
    return made


@pytest.fixture(params=["gridkit", "spconv", "MinkowskiEngine", "torchsparse"])
def network(request, library):
    """A tensor, a strided layer, and the layer that needs its level to come back."""
    x = random_tensor(80, 2).detach()
    parts = x.features, x.coords
    if request.param == "gridkit":
        return x, sparse.Conv3d(2, 2, 2, 2), sparse.ConvTranspose3d(2, 2, 2, 2)
    top = library(request.param, torchsparse_version="2.1")
    if request.param == "spconv":
        down = top.pytorch.SparseConv3d(2, 2, 2, 2, indice_key="a")
        up = top.pytorch.SparseInverseConv3d(2, 2, 2, indice_key="a")
        return top.pytorch.SparseConvTensor(*parts, [6] * 3, 2), down, up
    if request.param == "MinkowskiEngine":
        kinds = top.MinkowskiConvolution, top.MinkowskiConvolutionTranspose
        return top.SparseTensor(*parts), *(kind(2, 2, 2, 2, dimension=3) for kind in kinds)
    layers = (top.nn.Conv3d(2, 2, 2, 2, transposed=back) for back in (False, True))
    return top.SparseTensor(*parts), *layers


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_an_input_and_an_output_are_converted_with_their_levels_and_graph(network, dtype):
    x, down, up = network
    down.to(dtype)
    y = down(converted(x, dtype))
    assert y._held.dtype == dtype and x._held.dtype == torch.float32

    found = up(converted(y, torch.float32))._held
    assert torch.equal(found, up(y._holding(y._held.float()))._held) and len(found) == len(x._held)
    assert torch.autograd.grad(found.sum(), next(down.parameters()))[0].any()


def test_any_other_deep_copy_shares_nothing(network):
    x, down, _ = network
    first, second = copy.deepcopy([x, x])
    assert first is second and first._held.data_ptr() != x._held.data_ptr()
    assert torch.equal(down(first)._held, down(x)._held)
