"""Tracing keeps the checks, and fixes no size that should vary."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import gridkit
from gridkit import sparse
from tests.sparse.networks import COORDS, three_sites
from tests.support.helpers import INDUCTOR, assert_agree

traces = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11 to trace")
pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace"
)
MADE_BEFORE = three_sites()


@pytest.fixture(autouse=True)
def _new_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


@pytest.mark.parametrize(
    "function",
    [
        lambda p: sparse.voxelize(p, 0.1)[1],
        lambda p: sparse.SparseTensor(p[:3], COORDS).features,
        lambda p: sparse.MaxPool(2)(MADE_BEFORE.with_features(p[:3])).features,
        lambda p: sparse.SparseTensor.from_dense(p[None]).dense(),
        lambda p: gridkit.gridding_loss(p[None], p[None] / 2, 8),
        lambda p: gridkit.gridding(p[None], p.shape[0]),
        lambda p: gridkit.splat(p[None], p[None], [p.shape[0]] * 3),
    ],
)
def test_jit_trace_is_refused_where_it_would_fix_a_size(function):
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace.*\n.*torch\.export"):
        torch.jit.trace(function, torch.rand(9, 3))


def test_jit_trace_of_the_other_grid_operators_serves_other_sizes(real_device):
    def function(points, grid):
        return (
            gridkit.gridding(points, 4),
            gridkit.splat(points, points, 4),
            gridkit.gridding_reverse(grid[:, 0]),
            gridkit.cubic_feature_sampling(points, grid),
            gridkit.chamfer_distance(points, points[:, 1:] / 2),
        )

    def inputs(clouds, points, side):
        made = torch.rand(clouds, points, 3), torch.rand(clouds, 2, side, side, side)
        return tuple(tensor.to(real_device) for tensor in made)

    traced, larger = torch.jit.trace(function, inputs(1, 5, 2)), inputs(3, 70, 6)
    for found, expected in zip(traced(*larger), function(*larger), strict=True):
        assert_agree(found, expected)


@traces
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
@pytest.mark.parametrize("form", [float, torch.tensor])
def test_one_graph_serves_every_voxel_size(real_device, backend, form):
    def function(points, size):
        x, rows = sparse.voxelize(points, size, points)
        return x.features[rows] + sparse.devoxelize(x, points, size, mode="trilinear")

    counter, points = CompileCounterWithBackend(backend), torch.rand(60, 3).to(real_device)
    traced = compiled(function, counter)
    for number in range(10):
        size = form(0.1 + number / 37)
        assert_agree(traced(points, size), function(points, size))
    assert counter.frame_count == 1
    with pytest.raises(ValueError, match="voxel_size above 0"):
        traced(points, form(-0.5))


@traces
def test_compiled_devoxelize_still_asks_for_the_batch(real_device):
    @compiled
    def function(points, batch):
        return sparse.devoxelize(sparse.voxelize(points, 0.5, batch=batch)[0], points, 0.5)

    points, batch = torch.rand(8, 3).to(real_device), torch.arange(8).to(real_device)
    assert function(points, batch * 0).tolist() == [[1]] * 8
    with pytest.raises(ValueError, match="expected `batch` for a tensor of 8 clouds"):
        function(points, batch)


@traces
def test_compiled_batch_normalisation_still_refuses_one_row_and_other_channels():
    def run(layer):
        net = sparse.Sequential(sparse.SumPool(4), layer)
        return compiled(lambda f: net(sparse.SparseTensor(f, COORDS)).features)(torch.ones(3, 1))

    with pytest.raises(ValueError, match="more than 1 value per channel"):
        run(sparse.BatchNorm(1))
    with pytest.raises(Exception, match=r"expected features of shape \[N, 5\]"):
        run(nn.BatchNorm1d(5).eval())


@traces
def test_plain_compile_makes_one_graph():
    net = sparse.Sequential(sparse.Conv3d(3, 8, 2, 2), sparse.ConvTranspose3d(8, 3, 2, 2))

    def function(points):
        return net(sparse.voxelize(points, 0.4, points)[0]).features

    counter, points = CompileCounterWithBackend("eager"), torch.randn(500, 3)
    assert_agree(torch.compile(function, backend=counter)(points), function(points))
    assert counter.frame_count == 1


def test_after_a_graph_break_the_kernels_python_is_not_traced():
    @torch.compiler.disable(recursive=False)
    def untraced(points):
        return torch.ops.gridkit.gridding(points, 4, False)

    counter, points = CompileCounterWithBackend("eager"), torch.rand(1, 9, 3)
    expected = gridkit.gridding(points, 4)
    found = torch.compile(lambda points: untraced(points), backend=counter)(points)
    assert torch.equal(found, expected) and counter.frame_count == 0


@traces
def test_plain_compile_breaks_its_graph_where_a_program_asks_for_a_size():
    down, norm = sparse.Conv3d(3, 4, 2, 2), nn.BatchNorm1d(4)

    def function(points):
        x = down(sparse.voxelize(points, 0.4, points)[0])
        return norm(x.features) if len(x.coords) > 5 else x.features

    traced = torch.compile(function, backend="aot_eager")
    for points in (torch.randn(200, 3), torch.rand(9, 3) / 2):
        assert_agree(traced(points), function(points))


@pytest.mark.parametrize(
    "function",
    [
        lambda p: sparse.MaxPool(2)(sparse.voxelize(p, 0.1, p)[0]).features,
        lambda p: sparse.GlobalSumPool()(sparse.SparseTensor(p[:3], COORDS)),
    ],
)
def test_make_fx_is_refused_where_it_would_fix_a_size(function):
    with pytest.raises(RuntimeError, match=r"make_fx.*\n.*torch\.export"):
        make_fx(function)(torch.rand(9, 3))


class _FirstCloudOnly(nn.Module):
    def forward(self, x):
        return sparse.prune(x, x.coords[:, 0] == 0)


@traces
def test_a_last_cloud_that_is_empty_survives_being_taken_apart():
    x = sparse.SparseTensor(torch.ones(3, 1), COORDS + torch.tensor([[0], [0], [2]]))
    pruned, exported = _FirstCloudOnly()(x), torch.export.export(_FirstCloudOnly(), (x,)).module()
    for back in (pytree.tree_map(torch.clone, pruned), exported(x)):
        assert sparse.GlobalSumPool()(back).tolist() == [[2], [0], [0]]


def test_with_the_same_coordinates_so_do_the_earlier_levels():
    leaves, spec = pytree.tree_flatten(sparse.MaxPool(2)(MADE_BEFORE))
    assert sparse.Unpool(2)(pytree.tree_unflatten(leaves, spec)).coords is MADE_BEFORE.coords
    assert pytree.treespec_loads(pytree.treespec_dumps(spec)) == spec
