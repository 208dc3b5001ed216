"""The lists of pairs that a GPU keeps with a map."""

import weakref

import torch

from gridkit import sparse
from gridkit.sparse._ops import pairs
from tests.sparse.networks import random_tensor


def test_they_are_made_once_in_the_backward_pass_and_go_with_the_map(emulator, monkeypatch):
    made, make = [], pairs.sparse_pairs

    def watched(*arguments):
        made.append(weakref.ref(result := make(*arguments)))
        return result

    monkeypatch.setattr(pairs, "sparse_pairs", watched)
    network = sparse.Sequential(sparse.Conv3d(2, 4, 3), sparse.Conv3d(4, 4, 3, groups=4))
    x = random_tensor(30, 2)
    loss = network(x).features.sum()
    assert made == []
    loss.backward()
    network(x).features.sum().backward()
    assert len(made) == 1 and made[0]() is not None
    del x, loss
    assert made[0]() is None


def test_a_table_that_has_changed_is_listed_again(emulator):
    table, order = torch.tensor([[0, 1]], dtype=torch.int32), torch.arange(2, dtype=torch.int32)
    features, weight = torch.tensor([[1.0, 0], [10, 0]]), torch.ones(1, 2, 1, requires_grad=True)

    def gradient(order):
        out = torch.ops.gridkit.sparse_conv(features, weight, None, table, order, None, None, None)
        return torch.autograd.grad(out, weight, torch.tensor([[1.0], [2.0]]))[0][0, 0].item()

    assert [gradient(order), gradient(order.flip(0))] == [21, 12]
    gradient(order)
    table[0, 0] = -1
    assert gradient(order) == 20


def test_they_follow_the_output_rows_whatever_the_order_of_the_columns(device):
    table = torch.randint(-500, 500, (3, 9000), dtype=torch.int32).clamp(min=-1)
    order = torch.randperm(9000, dtype=torch.int32)
    lists = pairs.sparse_pairs(table.to(device), order.to(device)).cpu()
    for sources, listed in zip(table[:, order.argsort()], lists, strict=True):
        targets = (sources >= 0).nonzero()[:, 0]
        assert listed[0, 0] == len(targets) and (listed[2 + len(targets) :] == -1).all()
        assert torch.equal(listed[2:][: len(targets)], torch.stack([sources[targets], targets], 1))
