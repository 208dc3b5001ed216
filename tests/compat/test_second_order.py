import torch
from torch import nn
from torch.autograd import gradgradcheck

from tests.sparse.networks import random_tensor


def test_the_drop_ins_have_second_derivatives(spconv, me):
    x = random_tensor(30, 2, dtype=torch.float64, side=4)
    first = spconv.SparseSequential(
        spconv.SubMConv3d(2, 3, 3),
        spconv.SparseConv3d(3, 3, 3, 2, padding=1, indice_key="down"),
        spconv.SparseInverseConv3d(3, 2, 3, indice_key="down"),
        spconv.SparseMaxPool3d(2),
    ).double()
    second = nn.Sequential(
        me.MinkowskiConvolution(2, 3, 3, 2, dimension=3),
        me.MinkowskiInstanceNorm(3),
        me.MinkowskiConvolutionTranspose(3, 2, 2, 2, dimension=3),
        me.MinkowskiMaxPooling(2, 2, dimension=3),
    ).double()
    for function in (
        lambda f: first(spconv.SparseConvTensor(f, x.coords, [4] * 3, 2)).features.sin(),
        lambda f: second(me.SparseTensor(f, x.coords)).F.sin(),
    ):
        assert gradgradcheck(function, x.features, fast_mode=True)
