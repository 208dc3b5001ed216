"""What the operators make of wrong tables and shapes. tests/emulator tries many more."""

import pytest
import torch

from gridkit import sparse
from tests.sparse.networks import random_tensor, three_sites

ops = torch.ops.gridkit


def cube_map(x):
    return sparse.Conv3d(1, 1, 3)._link(x._sites, x._sites).map()


def through(features, weight, table, order):
    gradient = features.new_ones(len(order), weight.shape[2])
    return (
        ops.sparse_conv(features, weight, None, table, order, None, None, None),
        ops.sparse_conv_weight_gradient(features, gradient, table, order, 1),
        ops.sparse_pool_sum(features, table, order, None, None),
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("plain", [False, True])
@torch.no_grad()
def test_an_entry_beyond_the_rows_counts_as_absent(backend, plain, dtype):
    x = random_tensor(70, 3, backend, side=4)
    rows, found = len(x.coords), cube_map(x)
    found = ops.sparse_invert(*found, rows, False) if plain else found
    # Small integers, whose sums are exact in any order.
    features = torch.randint(3, (rows, 3)).to(backend, dtype)
    weight = torch.randint(3, (27, 3, 2)).to(backend, dtype)
    zeroed = torch.cat([features[:20], features[20:] * 0])
    expected = through(zeroed, weight, *found)
    torch.testing.assert_close(through(features[:20], weight, *found), expected, rtol=0, atol=0)


def test_an_order_out_of_range_stands_for_its_own_column(backend):
    features = three_sites(backend).features
    table, order = torch.tensor([[2, 0, 1], [-7, 1, 3]], dtype=torch.int32).to(backend)
    pooled = ops.sparse_pool_sum(features, table[None], order, None, None)
    assert pooled.flatten().tolist() == [4, 1, 2]


def test_an_inverse_with_too_few_rows_leaves_the_others_out(backend):
    table, order = torch.tensor([[2, 0, 1], [0, 1, 2]], dtype=torch.int32).to(backend)
    inverse, columns = ops.sparse_invert(table[None], order, 2, False)
    assert inverse[0, columns.argsort()].tolist() == [1, 2]


def test_sources_and_targets_out_of_range_are_skipped(backend):
    values = three_sites(backend).features.requires_grad_()
    source, target = torch.tensor([[0, 3, 2, 1], [0, 0, 1, 2]]).to(backend)
    assert ops.sparse_sum_rows(values, source, target, None, 2).flatten().tolist() == [1, 4]
    largest = ops.sparse_max_rows(values, torch.tensor([-1, 0, 1]).to(backend), 1)[0]
    largest.sum().backward()
    assert (largest.item(), values.grad.flatten().tolist()) == (2, [0, 1, 0])


def test_a_refusal_names_the_kernel_what_it_expected_and_what_it_found(device):
    x = three_sites(device)
    weight = torch.ones(8, 1, 2, device=device)
    message = r"conv_forward: expected a weight for each offset.* weight \[8, 1, 2\] torch.float32"
    with pytest.raises(ValueError, match=message):
        ops.sparse_conv(x.features, weight, None, *cube_map(x), None, None, None)


def test_the_cuda_code_refuses_a_packed_map(request):
    x = three_sites()
    packed = cube_map(x)
    request.getfixturevalue("emulator")
    with pytest.raises(ValueError, match="only the CPU reads packed maps"):
        ops.sparse_pool_sum(x.features, *packed, None, None)
