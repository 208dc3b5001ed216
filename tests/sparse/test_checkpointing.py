"""Checkpointing gives the right gradients, or raises."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gridkit import sparse
from tests.sparse.networks import random_tensor

pytestmark = pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")


def reentrant(function, *args):
    return checkpoint(function, *args, use_reentrant=True)


@pytest.fixture
def block():
    return sparse.Sequential(sparse.Conv3d(2, 2, 3), nn.ReLU(inplace=True))


@pytest.mark.parametrize(
    "run",
    [
        lambda block, x: reentrant(block, x).features,
        lambda block, x: reentrant(lambda x: block(x).features, x),
        lambda block, x: reentrant(lambda both: block(both["x"]), {"x": x}).features,
        lambda block, x: reentrant(lambda f: block(x.with_features(f)), x.features).features,
        lambda block, x: reentrant(lambda x, _: block(x), x, x.features.sum()).features,
    ],
    ids=["sparse", "sparse_in", "nested", "sparse_out", "beside_a_tensor"],
)
def test_the_reentrant_form_raises_where_it_would_lose_gradients(block, run):
    x = random_tensor(30, 2)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        (x.features + run(block, x)).sum().backward()


@pytest.mark.parametrize(
    "run",
    [
        lambda block, x: checkpoint(block, x, use_reentrant=False).features,
        lambda block, x: reentrant(lambda f: block(x.with_features(f)).features, x.features),
        lambda block, x: reentrant(lambda f: block(x.with_features(f)).features[:, :2], x.features),
    ],
    ids=["not_reentrant", "features", "a_view"],
)
def test_the_advised_forms_give_the_gradients(real_device, block, run):
    x, block = random_tensor(30, 2, real_device), block.to(real_device)
    expected = torch.autograd.grad(block(x).features.sum(), [x.features, block[0].weight])
    run(block, x).sum().backward()
    assert torch.equal(x.features.grad, expected[0])
    assert torch.equal(block[0].weight.grad, expected[1])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_validation_may_use_the_reentrant_form(block, mode):
    with mode():
        x = block(random_tensor(30, 2))
        found = reentrant(block, x).features
        assert torch.equal(found, block(x).features) and not found.requires_grad
