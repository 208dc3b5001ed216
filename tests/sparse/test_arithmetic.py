"""Operators on sparse tensors, `detach` and `unbatch`."""

import operator
import pickle

import numpy as np
import pytest
import torch

from gridkit import sparse
from tests.sparse.networks import random_tensor, three_sites, values
from tests.support.helpers import assert_agree

OPERATORS = operator.add, operator.sub, operator.mul, operator.truediv
traces = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11 to trace")
X = random_tensor(9, 2)


def reversed_rows(x):
    return sparse.SparseTensor(x.features.flip(0), x.coords.flip(0))


@pytest.mark.parametrize("count", [0, 20])
def test_on_the_same_sites_it_is_torchs_on_the_features(real_device, dtype, count):
    x = random_tensor(count, 2, real_device, dtype)
    own = x.features
    other = torch.rand_like(own) + 1
    plain = [2, 0.5, np.float32(1.5), torch.tensor(3.0), other, other[:, :1], other.sum(0) + 1]
    for operation in OPERATORS:
        for y in (x.with_features(other), reversed_rows(x.with_features(other))):
            assert torch.equal(operation(x, y).features, operation(own, other))
            assert operation(x, y).coords is x.coords
        for value in plain:
            number = float(value) if isinstance(value, np.floating) else value
            assert torch.equal(operation(x, value).features, operation(own, number))
            assert torch.equal(operation(value, x).features, operation(number, own))
            assert operation(value, x).dtype == dtype
    assert torch.equal((-x).features, -own)
    assert torch.equal(sum([x, x]).features, 2 * own)


@pytest.mark.parametrize("operation", OPERATORS[:3])
@pytest.mark.parametrize("counts", [(30, 20), (0, 20), (20, 0)])
def test_a_missing_site_counts_as_zeros(real_device, dtype, operation, counts):
    parts = [random_tensor(count, 2, real_device, dtype, side=3) for count in counts]
    x, y = (sparse.SparseTensor(t.features, t.coords, shape=3, batch_size=2) for t in parts)
    out = operation(x, y)
    found, expected = out.dense(), operation(x.dense(), y.dense())
    assert torch.equal(found, expected)
    assert out.coords.tolist() == (x + y).coords.tolist()
    gradients = [
        torch.autograd.grad(t.square().sum(), (x.features, y.features)) for t in (found, expected)
    ]
    assert all(map(torch.equal, *gradients))


def test_one_channel_or_a_mask_gates_all_channels():
    gate = X.with_features(X.features[:, :1].sigmoid())
    for out in (X * gate, gate * X, X * reversed_rows(gate)):
        assert torch.equal(out.features, X.features * gate.features)
    assert torch.equal((X * (X.features > 0)).features, X.features.relu())


def test_autocast_allows_two_dtypes(real_device):
    x, y = three_sites(real_device), three_sites(real_device, torch.bfloat16)
    with torch.autocast(real_device.type, torch.bfloat16):
        results = x * y, y * x.features, y / x, y - x
    assert [values(out) for out in results] == [[1, 4, 16], [1, 4, 16], [1, 1, 1], [0, 0, 0]]
    assert {out.dtype for out in results} == {torch.float32}


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: X / sparse.prune(X, X.features[:, 0] > 9), ValueError, "division: .* same sites"),
        (lambda: X * three_sites(stride=2), ValueError, "multiplication: expected one stride"),
        (lambda: X - X.with_features(X.features[:, :1]), ValueError, r"subtraction: .*\[N, 2\]"),
        (lambda: X * sparse.cat([X, X]), ValueError, r"\[N, 2\]"),
        (lambda: X * X.features[:, 0], ValueError, r"t\[:, None\]"),
        (lambda: X * sparse.GlobalAvgPool()(X), ValueError, r"t.float\(\)\[x.coords\[:, 0\]\]"),
        (lambda: X * torch.ones(2, device="meta"), ValueError, "one device"),
        (lambda: X * X.features.double(), TypeError, "one dtype"),
        (lambda: X * torch.tensor(1j), TypeError, "real numbers"),
        (lambda: np.ones(2) * X, TypeError, "torch.as_tensor"),
        (lambda: X - "1", TypeError, "unsupported operand"),
    ],
)
def test_wrong_operands(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_detach_keeps_the_memory_the_sites_and_the_way_back():
    coarse = sparse.MaxPool(2)(X)
    cut = coarse.detach()
    assert coarse.features.requires_grad and not cut.features.requires_grad
    assert cut.features.data_ptr() == coarse.features.data_ptr()
    assert sparse.Unpool(2)(cut).coords is X.coords


def test_unbatch_gives_each_cloud_with_its_levels_and_its_gradient(real_device, dtype):
    given = random_tensor(60, 2, real_device, dtype, items=3)
    given = sparse.SparseTensor(given.features, given.coords, shape=6, batch_size=4)
    x = sparse.MaxPool(2)(sparse.prune(given, given.coords[:, 0] != 1))
    clouds, up = x.unbatch(), sparse.Unpool(2)
    assert [len(cloud.coords) > 0 for cloud in clouds] == [True, False, True, False]
    for item, cloud in enumerate(clouds):
        assert (cloud.batch_size, cloud.stride, cloud.shape) == (1, x.stride, x.shape)
        assert torch.equal(cloud.features, x.features[x.coords[:, 0] == item])
        assert torch.equal(up(cloud).dense()[0], up(x).dense()[item])
    assert torch.equal(sparse.collate(clouds).dense(), x.dense())
    (gradient,) = torch.autograd.grad(clouds[2].features.relu_().sum(), x.features)
    assert torch.equal(gradient > 0, (x.coords[:, :1] == 2) & (x.features > 0))


def test_unbatch_of_no_clouds_and_the_size_of_a_saved_cloud():
    assert random_tensor(0, 2).unbatch() == []
    x = random_tensor(2000, 8, items=50).detach()
    assert len(pickle.dumps(x.unbatch()[0])) < len(pickle.dumps(x)) / 10


@traces
def test_one_compiled_graph_serves_any_sites(real_device):
    def function(features, coords):
        x = sparse.SparseTensor(features, coords, batch_size=2)
        y = sparse.prune(x, features[:, 0] > 0)
        y = (1 - y * 3) - x * y.detach()
        y = -y / (2 + x * x)
        return y.unbatch()[1].features

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for count in (40, 70):
        x = random_tensor(count, 3, real_device)
        inputs = x.features, x.coords
        with torch._dynamo.config.patch(error_on_recompile=count != 40):
            found, expected = compiled(*inputs), function(*inputs)
        assert_agree(found, expected)
        assert_agree(*(torch.autograd.grad(t.sum(), x.features)[0] for t in (found, expected)))


@traces
def test_plain_compile_breaks_its_graph_for_a_plain_operand_and_uncounted_clouds():
    def function(x, scale):
        return torch.cat([cloud.features for cloud in (x * scale).unbatch()])

    torch.compiler.reset()
    inputs = random_tensor(20, 2, items=3), torch.rand(2)
    assert torch.equal(torch.compile(function, backend="eager")(*inputs), function(*inputs))
