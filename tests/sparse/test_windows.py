"""No window skips inputs by accident."""

import itertools
import pickle

import pytest
import torch

from gridkit import sparse
from tests.sparse.networks import ones, random_tensor

CENTRED = list(itertools.product((-1, 0, 1), repeat=3))


def cube():
    coords = torch.cartesian_prod(torch.tensor([0]), *[torch.arange(6)] * 3)
    return sparse.SparseTensor(torch.ones(216, 1), coords)


@pytest.mark.parametrize(
    "make",
    [
        lambda: sparse.Conv3d(1, 1, 3, stride=3),
        lambda: sparse.Conv2d(1, 1, 5, stride=4),
        lambda: sparse.Conv3d(1, 1, 3, stride=(1, 1, 3), region="cross"),
        lambda: sparse.Conv1d(1, 1, 3, stride=2, dilation=3),
        lambda: sparse.MaxPool(3),
        lambda: sparse.AvgPool(3, 3),
        lambda: setattr(sparse.Conv3d(1, 1, 3), "stride", 3),
        lambda: sparse.Unpool(3)(sparse.SumPool(3, expand=True, padding=0)(cube())),
        lambda: sparse.ConvTranspose3d(1, 1, 3, 3)(sparse.SumPool(3, allow_skips=True)(cube())),
    ],
)
def test_it_is_refused_with_the_explicit_forms(make):
    with pytest.raises(ValueError, match=r"padding=0.*allow_skips=True"):
        make()


@pytest.mark.parametrize(
    ("down", "up"),
    [
        ({"kernel_size": 3, "expand": True, "padding": 0}, {"kernel_size": 3, "padding": 0}),
        ({"kernel_size": 3, "expand": True}, {"kernel_size": 3}),
        ({"kernel_size": 2}, {"kernel_size": 2}),
    ],
)
def test_the_other_forms_read_and_reach_every_site(down, up):
    coarse = sparse.SumPool(**down)(cube())
    assert coarse.features.sum() == 216
    assert sparse.Unpool(**up)(coarse).features.all()


def test_skips_that_are_meant_stay_as_they_were():
    x = random_tensor(100, 1)
    layer = ones(sparse.Conv3d(1, 1, 3, 3, allow_skips=True))
    expected = ones(sparse.Conv3d(1, 1, stride=3, offsets=CENTRED))(x).features
    assert torch.equal(layer(x).features, expected)
    assert sparse.SumPool(1, 2)(cube()).features.sum() == 27

    # As a model of an earlier release is pickled.
    net = sparse.Sequential(layer, sparse.Unpool(3, allow_skips=True))
    expected = net(x).features
    for each in net:
        del each._may_skip, each._would_skip
    assert torch.equal(pickle.loads(pickle.dumps(net))(x).features, expected)
