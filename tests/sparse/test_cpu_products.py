"""The CPU's ways to multiply less: see "Products on the CPU" in docs/kernels.md."""

import math

import pytest
import torch

from gridkit import sparse
from gridkit.selftest.sparse_samples import convolution
from gridkit.testing._runs import evaluate
from tests.sparse.networks import random_coords
from tests.support.helpers import assert_agree

pytestmark = pytest.mark.parametrize("backend", ["portable", "avx2", "avx512"], indirect=True)


def rectified(channels, groups=1, dtype=torch.float32):
    """A layer on some 500 rows, in which three of four features are zero."""
    layer = sparse.Conv1d(*(c * groups for c in channels), 3, groups=groups, bias=True)
    case = convolution(layer, random_coords(700, 1, side=500), dtype)
    features = case.inputs[1].data
    features[torch.rand(features.shape) < 0.75] = 0
    features[:3], features[3:6] = 0, 1
    return case


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"], indirect=True)
@pytest.mark.parametrize(
    ("channels", "groups"), [((32, 64), 1), ((80, 48), 2), ((144, 112), 1), ((66, 50), 1)]
)
def test_features_with_many_zeros_against_the_twin(backend, dtype, channels, groups):
    case = rectified(channels, groups, dtype)
    assert_agree(evaluate(case.native, case.inputs, backend), evaluate(case.twin, case.inputs))


def test_wide_tiles_of_many_rows(backend):
    case = convolution(sparse.Conv1d(32, 128, 3), random_coords(3000, 1, side=2000), torch.float32)
    case.inputs[1].data.relu_()
    assert_agree(evaluate(case.native, case.inputs, backend), evaluate(case.twin, case.inputs))


def test_a_row_has_the_same_bits_whether_or_not_zeros_are_skipped(backend):
    layer, coords = sparse.Conv1d(144, 64, 3), torch.tensor([[0, x] for x in range(600)])
    features = torch.randn(600, 144).relu()
    few_zeros = torch.cat([features[:20], torch.randn(580, 144)])
    one, other = (layer(sparse.SparseTensor(f, coords)).features for f in (features, few_zeros))
    assert torch.equal(one[:19], other[:19])


@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_zero_times_what_is_not_finite_is_still_nan(backend, value):
    layer, coords = sparse.Conv1d(64, 64, 3), torch.tensor([[0, x] for x in range(300)])
    x, gradient = sparse.SparseTensor(torch.zeros(300, 64), coords), torch.ones(300, 64)
    gradient[100, 7] = value
    layer(x).features.backward(gradient)
    assert torch.equal(layer.weight.grad.isnan(), (torch.arange(64) == 7).expand(3, 64, 64))
    layer.weight.data[1, 40, 9] = value
    assert torch.equal(layer(x).features.isnan(), (torch.arange(64) == 9).expand(300, 64))


def test_a_nan_among_zeros_is_not_skipped(backend):
    layer, coords = sparse.Conv1d(64, 64, 3), torch.tensor([[0, x] for x in range(300)])
    features = torch.zeros(300, 64)
    features[100, 63] = math.nan
    out = layer(sparse.SparseTensor(features, coords)).features
    out.sum().backward()
    assert out.isnan().all(1).nonzero().flatten().tolist() == [99, 100, 101]
    assert torch.equal(layer.weight.grad.isnan().all(2), (torch.arange(64) == 63).expand(3, 64))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"], indirect=True)
def test_the_bits_do_not_depend_on_the_threads(backend, dtype):
    case, before, results = rectified((80, 64), dtype=dtype), torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            out = case.native(*case.inputs)
            results.append([out, *torch.autograd.grad(out, case.inputs[1:3], out.detach())])
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *results))
