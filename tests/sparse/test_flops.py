"""torch's FlopCounterMode counts a convolution's pairs."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.flop_counter import FlopCounterMode

from gridkit import sparse
from tests.sparse.networks import random_tensor, three_sites


def counted(work):
    with FlopCounterMode(display=False) as counter:
        result = work()
    return result, counter.get_total_flops()


def pairs_between(fine, coarse, layer):
    sites = set(map(tuple, fine.coords.tolist()))
    wanted = coarse.coords.cpu().long().repeat(len(layer.offsets), 1, 1)
    wanted[..., 1:] = wanted[..., 1:] * torch.tensor(layer.stride) + layer.offsets[:, None]
    return sum(tuple(cell) in sites for cell in wanted.flatten(0, 1).tolist())


@pytest.mark.parametrize("count", [0, 3, 90])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (sparse.Conv3d, {"kernel_size": 1}),
        (sparse.Conv3d, {"kernel_size": 3, "bias": True}),
        (sparse.Conv3d, {"kernel_size": 3, "region": "cross", "groups": 4}),
        (sparse.Conv3d, {"kernel_size": 3, "stride": 2, "expand": True, "groups": 2}),
        (sparse.ConvTranspose3d, {"kernel_size": 2, "generative": True}),
    ],
)
def test_each_pass_counts_the_pairs_that_exist(device, kind, options, count):
    x, layer = random_tensor(count, 4, device), kind(4, 8, device=device, **options)
    y, forward = counted(lambda: layer(x))
    pairs = pairs_between(*((x, y) if kind is sparse.Conv3d else (y, x)), layer)
    assert forward == 2 * pairs * 4 * 8 // layer.groups
    assert counted(y.features.sum().backward)[1] == 2 * forward


def test_a_frozen_weight_costs_no_gradient():
    x, layer = three_sites(), sparse.Conv3d(1, 2, 3).requires_grad_(False)
    y = layer(x.with_features(x.features.requires_grad_()))
    assert counted(y.features.sum().backward)[1] == 2 * 5 * 2


@pytest.mark.parametrize("without_values", [FakeTensorMode, lambda: torch.device("meta")])
def test_without_values_full_windows_are_counted(without_values):
    with without_values():
        features, weight = (torch.empty(s, requires_grad=True) for s in ([9, 4], [27, 4, 8]))
        table, order = torch.empty(27, 9, dtype=torch.int32), torch.empty(9, dtype=torch.int32)
        maps = table, order, table, order
        y, forward = counted(
            lambda: torch.ops.gridkit.sparse_conv(features, weight, None, *maps, None)
        )
        assert forward == 2 * 27 * 9 * 4 * 8
        assert counted(y.sum().backward)[1] == 2 * forward
