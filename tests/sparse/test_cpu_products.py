"""The CPU's ways to multiply less: see "Products on the CPU" in docs/kernels.md."""

import ctypes
import math
from pathlib import Path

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


@pytest.mark.parametrize("rows", [1, 17, 33, 700])
@pytest.mark.parametrize(
    ("channels", "groups"), [((16, 1), 1), ((18, 17), 3), ((33, 70), 1), ((130, 34), 2)]
)
def test_bfloat16_sums_are_exact_where_no_matrix_is_full(backend, rows, channels, groups):
    """Small whole numbers leave nothing to round but the result."""
    layer = sparse.Conv1d(*(c * groups for c in channels), 3, groups=groups, bias=False)
    layer.weight.data.random_(-3, 4)
    coords = torch.tensor([[0, x + x // 5] for x in range(rows)])
    features, gradient = (torch.randint(-3, 4, [rows, c * groups]) for c in channels)

    def results(dtype):
        x = features.to(dtype).requires_grad_()
        out = layer.to(dtype)(sparse.SparseTensor(x, coords)).features
        return out, *torch.autograd.grad(out, [x, layer.weight], gradient.to(dtype))

    for found, exact in zip(results(torch.bfloat16), results(torch.float64), strict=True):
        assert torch.equal(found, exact.bfloat16())


def test_a_bfloat16_nan_stays_in_its_rows_and_its_group(backend):
    layer = sparse.Conv1d(36, 36, 3, groups=2).bfloat16()
    features = torch.ones(41, 36).bfloat16()
    features[40, 18] = math.nan
    out = layer(sparse.SparseTensor(features, torch.tensor([[0, x] for x in range(41)]))).features
    out.sum().backward()
    expected = torch.zeros(41, 36, dtype=torch.bool)
    expected[39:, 18:] = True
    assert torch.equal(out.isnan(), expected)
    expected = torch.zeros(3, 18, 36, dtype=torch.bool)
    expected[1:, 0, 18:] = True
    assert torch.equal(layer.weight.grad.isnan(), expected)


def has_bfloat16_products():
    processor = Path("/proc/cpuinfo").read_text()
    if "amx_bf16" in processor:
        arch_prctl, request_permission, amx_data = 158, 0x1023, 18
        return ctypes.CDLL(None).syscall(arch_prctl, request_permission, amx_data) == 0
    return "AuthenticAMD" in processor and "avx512_bf16" in processor


def test_bfloat16_instructions_are_used_where_the_processor_has_them(backend, request):
    """Only they take a subnormal factor for zero."""
    layer = sparse.Conv1d(32, 32, 3, bias=False).bfloat16()
    layer.weight.data.fill_(2.0**100)
    features = torch.full([3, 32], 2.0**-130).bfloat16()
    out = layer(sparse.SparseTensor(features, torch.tensor([[0, 0], [0, 1], [0, 2]]))).features
    out.backward(torch.full_like(out, 2.0**100))
    used = request.node.callspec.params["backend"] == "avx512" and has_bfloat16_products()
    assert (out == 0).unique().tolist() == (layer.weight.grad == 0).unique().tolist() == [used]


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
