"""cross_check around operators whose results have another form on a GPU."""

import pytest
import torch

from gridkit import sparse
from gridkit.sparse._ops import maps
from gridkit.testing import CrossCheckError, cross_check
from tests.sparse.networks import random_tensor
from tests.support.every_operator import run_everything


def test_every_operator_is_compared_and_passes(real_device):
    with cross_check() as counts:
        run_everything(real_device)
    assert counts.checked > 100
    assert not [name for name in counts.unchecked if name.startswith("gridkit::")]


def lose_a_pair(table, order):
    table.view(-1)[table.argmax()] = -1


def swap_two_rows(table, order):
    order[:2] = order[:2].flip(0)


def repeat_a_row(table, order):
    order[0] = order[1]


@pytest.mark.gpu
@pytest.mark.parametrize("damage", [lose_a_pair, swap_two_rows, repeat_a_row])
@pytest.mark.parametrize("operator", ["sparse_neighbors", "sparse_parent_map", "sparse_invert"])
def test_a_wrong_map_is_found(monkeypatch, tmp_path, damage, operator):
    x, sound = random_tensor(40, 2, "cuda"), maps._build
    layer = sparse.SumPool(2 if operator == "sparse_parent_map" else 3, 2)
    if operator == "sparse_invert":
        with torch.no_grad():  # This caches the map, and leaves its inverse to be built.
            layer(x)

    def damaged(*args, **given):
        made = sound(*args, **given)
        if made.table.is_cuda:
            damage(*made)
        return made

    monkeypatch.setattr(maps, "_build", damaged)
    with pytest.raises(CrossCheckError, match=operator), cross_check(tmp_path):
        layer(x)
