"""Whole networks as citizens of torch."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.func import functional_call

from gridkit import sparse
from gridkit.build import loader
from gridkit.native import binaries
from gridkit.sparse._batch_norm import with_own_kernels
from gridkit.testing._runs import deterministic
from tests.sparse.networks import (
    COORDS,
    UNet,
    ones,
    random_coords,
    random_tensor,
    three_sites,
    values,
)
from tests.support.helpers import INDUCTOR, assert_agree
from tests.support.streams import captured, filled_late, without_synchronising

traces = pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11 to trace")
COMPILERS = ["aot_eager", INDUCTOR]


class Segmenter(nn.Module):
    """From points to points, so that every site and map is made inside."""

    def __init__(self):
        super().__init__()
        self.net = UNet()

    def forward(self, points, batch):
        x, rows = sparse.voxelize(points, 0.25, points, batch=batch)
        out = self.net(x)
        smooth = sparse.devoxelize(out, points, 0.25, batch=batch, mode="trilinear")
        return out.features[rows] + smooth + sparse.GlobalMaxPool()(out)[batch]


class Completer(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = sparse.Conv3d(3, 4, 3, 2, expand=True)
        self.up = sparse.ConvTranspose3d(4, 3, 2, 2, generative=True)
        self.context = sparse.Sequential(
            sparse.AvgPool(2), sparse.GroupNorm(1, 3), sparse.Unpool(2)
        )

    def forward(self, features, coords):
        x = sparse.SparseTensor(features, coords, shape=8, batch_size=2)
        grown = self.up(self.down(x))
        grown = grown * self.context(grown)
        return (sparse.prune(grown, grown.features[:, 0] > 0) + x).dense()


def cloud(count, device="cpu"):
    return torch.randn(count, 3, dtype=torch.float64).to(device), torch.randint(2, (count,)).to(
        device
    )


def voxels(count, device="cpu"):
    coords = random_coords(count, side=8).to(device)
    return torch.randn(len(coords), 3, dtype=torch.float64).to(device), coords


def step(function, module, *inputs):
    out = function(*inputs)
    out = out.features if isinstance(out, sparse.SparseTensor) else out
    gradients = torch.autograd.grad(out.sin().sum(), list(module.parameters()))
    return {"out": out, "gradients": torch.cat([gradient.flatten() for gradient in gradients])}


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize(("kind", "make"), [(Segmenter, cloud), (Completer, voxels)])
@traces
def test_one_graph_serves_clouds_of_any_size(real_device, compiler, kind, make):
    torch.compiler.reset()
    net = kind().to(real_device, torch.float64)
    compiled = torch.compile(net, fullgraph=True, dynamic=True, backend=compiler)
    for count in (300, 170, 411):
        inputs = make(count, real_device)
        with torch._dynamo.config.patch(error_on_recompile=count != 300):
            assert_agree(step(compiled, net, *inputs), step(net, net, *inputs))


@traces
def test_sparse_tensors_go_in_and_out_of_a_compiled_network(real_device):
    torch.compiler.reset()
    net = UNet().to(real_device, torch.float64)
    compiled = torch.compile(net, fullgraph=True, backend="aot_eager")
    for number, count in enumerate((300, 170, 411, 99)):
        inputs = voxels(count, real_device)
        with torch._dynamo.config.patch(error_on_recompile=number > 1):
            found = step(compiled, net, sparse.SparseTensor(*inputs))
        assert_agree(found, step(net, net, sparse.SparseTensor(*inputs)))


@pytest.mark.parametrize("compiler", COMPILERS)
def test_compiled_on_three_sites_and_then_on_two(real_device, compiler):
    torch.compiler.reset()
    layer = torch.compile(
        ones(sparse.Conv3d(1, 1, 3), real_device), fullgraph=True, backend=compiler
    )
    x = three_sites(real_device)
    assert values(layer(x)) == values(layer(x)) == [3, 3, 4]
    assert values(layer(sparse.SparseTensor(x.features[:2], x.coords[:2]))) == [3, 3]


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}]
)
@traces
def test_compiled_batch_normalisation_keeps_torchs_statistics(options):
    torch.compiler.reset()
    eager = sparse.Sequential(sparse.SumPool(2), sparse.BatchNorm(3, **options)).double()
    compiled = torch.compile(other := copy.deepcopy(eager), fullgraph=True, backend="aot_eager")
    for count, training in ((50, True), (0, True), (70, True), (60, False)):
        inputs = voxels(count)
        eager.train(training), other.train(training)
        assert_agree(*(net(sparse.SparseTensor(*inputs)).features for net in (compiled, eager)))
    assert_agree(other.state_dict(), eager.state_dict())


def test_compiled_code_still_refuses_duplicates():
    build = torch.compile(
        lambda *x: sparse.SparseTensor(*x).coords, fullgraph=True, backend="aot_eager"
    )
    with pytest.raises(ValueError, match="repeats row"):
        build(torch.ones(2, 1), COORDS[[0, 0]])


@pytest.mark.parametrize(("kind", "make"), [(Segmenter, cloud), (Completer, voxels)])
@traces
def test_an_exported_program_is_saved_and_runs_on_other_sizes(real_device, kind, make):
    net, rows = kind().to(real_device, torch.float64).eval(), {0: torch.export.Dim("rows", min=2)}
    program = torch.export.export(net, make(300, real_device), dynamic_shapes=(rows, rows))
    torch.export.save(program, file := io.BytesIO())
    inputs = make(123, real_device)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert_agree(loaded(*inputs), net(*inputs))


@traces
def test_export_takes_and_returns_sparse_tensors():
    net, rows = UNet().double().eval(), {0: torch.export.Dim("rows", min=2)}
    example, x = (sparse.SparseTensor(*voxels(count)) for count in (300, 123))
    found = torch.export.export(net, (example,), dynamic_shapes=([rows, rows],)).module()(x)
    assert_agree(found.features, net(x).features)
    assert torch.equal(found.coords, x.coords)


@traces
def test_export_leaves_no_fake_tensor_in_a_real_cache():
    x = three_sites()

    class Captures(nn.Module):
        def forward(self, features):
            return sparse.GlobalSumPool()(sparse.SumPool(2)(x.with_features(features)))

    assert torch.export.export(Captures(), (x.features,)).module()(x.features).tolist() == [[7]]
    assert Captures()(x.features).tolist() == [[7]]


@traces
def test_nested_and_synchronised_batch_normalisation_export():
    net = sparse.Sequential(sparse.SumPool(2), nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    net = nn.SyncBatchNorm.convert_sync_batchnorm(net).double().eval()
    x = sparse.SparseTensor(*voxels(50))
    assert_agree(torch.export.export(net, (x,)).module()(x).features, net(x).features)


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "gridkit":
            self.calls.setdefault(operator, args)
        return operator(*args, **(kwargs or {}))


def test_opcheck_on_every_operator(real_device):
    with Recorder() as recorder:
        for kind, make in ((Segmenter, cloud), (Completer, voxels)):
            net = kind().to(real_device, torch.float64)
            step(net, net, *make(60, real_device))
        sparse.voxel_labels(*COORDS.to(real_device).T[:2])
        sparse.cat([three_sites(real_device), three_sites(real_device)])
        sparse.devoxelize(three_sites(real_device), torch.ones(2, 3, device=real_device), 1)
        torch.ops.gridkit.sparse_rows_for_statistics(torch.ones(2, 3, device=real_device))
        torch.ops.gridkit.sparse_unchanged(*[COORDS.to(real_device)] * 2)
        rows = torch.randn(5, 3, device=real_device)
        torch.ops.gridkit.sparse_unless(rows, rows.isnan().any(), "expected numbers")
        with_own_kernels(nn.BatchNorm1d(3, device=real_device), rows, True).sum().backward()
        three_sites(real_device)._sites.in_row_order()
        sites = COORDS.to(real_device)
        torch.ops.gridkit.sparse_pairs(sites.int(), sites[0].argsort().int())
        merged = sparse.SparseTensor(
            rows[:3].requires_grad_(), sites // 9, batch_size=2, duplicates="mean"
        )
        sparse.GroupNorm(1, 3, device=real_device)(merged).features.sum().backward()
        with torch.no_grad():
            block = sparse.Sequential(sparse.Conv3d(1, 2, 3), sparse.BatchNorm(2))
            block.to(real_device).eval()(three_sites(real_device))
    # The fake shape of sparse_mark is a message to the tracer, and never the real one.
    names = set(torch._C._dispatch_get_all_op_names()) - {"gridkit::sparse_mark"}
    assert {o.name() for o in recorder.calls} == {
        n for n in names if n.startswith("gridkit::sparse_")
    }
    for operator, args in recorder.calls.items():
        constant = "norm_gradients", "quantize", "only_cloud", "statistics", "with_tail"
        constant += "voxels", "corners"
        differentiable = not any(word in operator.name() for word in constant)
        leaves = [
            a.detach().requires_grad_(differentiable and a.is_floating_point())
            if isinstance(a, torch.Tensor)
            else a
            for a in args
        ]
        for place, argument in enumerate(operator._schema.arguments):
            if (
                argument.alias_info and argument.alias_info.is_write
            ):  # Running statistics have no gradient.
                leaves[place] = args[place]
        assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "layer",
    [
        sparse.Conv2d(2, 3, 3, bias=True),
        sparse.Conv2d(2, 2, 3, 2, groups=2),
        sparse.ConvTranspose2d(2, 1, 2, generative=True),
        sparse.MaxPool(3, 2, axes=2),
        sparse.AvgPool(3, 1, axes=2),
        sparse.InstanceNorm(2),
    ],
    ids=str,
)
def test_gradcheck(device, layer):
    x = random_tensor(8, 2, device, torch.float64, axes=2, side=3)
    parameters = dict(copy.deepcopy(layer).to(device, torch.float64).named_parameters())

    def function(features, *tensors):
        return functional_call(
            layer, dict(zip(parameters, tensors, strict=True)), x.with_features(features)
        ).features

    assert torch.autograd.gradcheck(function, (x.features, *parameters.values()))


def test_gradcheck_from_points_to_points(device):
    def function(points, features):
        x, _ = sparse.voxelize(points, 0.5, features, reduce="max")
        return sparse.devoxelize(x, points, 0.5, mode="trilinear") + sparse.devoxelize(
            x, points, 0.5
        )

    inputs = torch.rand(2, 9, 2, dtype=torch.float64).to(device)
    assert torch.autograd.gradcheck(function, [x.clone().requires_grad_() for x in inputs])


def test_a_network_gives_the_cpus_answer_and_repeats_its_bits(device, monkeypatch):
    net, inputs, runs = UNet().double(), voxels(250), []
    with monkeypatch.context() as patch:
        patch.setattr(binaries, "cpu", lambda: loader.load("portable"))
        expected = step(net, net, sparse.SparseTensor(*inputs))
    for seed in range(2):
        monkeypatch.setenv("GRIDKIT_EMULATOR_SEED", str(seed))
        runs.append(step(net.to(device), net, sparse.SparseTensor(*inputs).to(device)))
    assert_agree(runs[0], expected)
    assert all(torch.equal(runs[0][key], runs[1][key]) for key in expected)


def test_bits_do_not_depend_on_the_number_of_threads():
    net = sparse.Sequential(
        sparse.Conv3d(5, 20, 3), sparse.Conv3d(20, 7, 2, 2), sparse.GlobalAvgPool()
    )
    x, before, runs = random_tensor(30_000, 5, side=40), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            with deterministic():
                runs.append(step(net, net, sparse.SparseTensor(x.features, x.coords)))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(run[key], runs[0][key]) for run in runs for key in run)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
class TestStreams:
    @pytest.fixture
    def convolve(self, dtype):
        x, layer = three_sites("cuda", dtype), ones(sparse.Conv3d(1, 2, 3, dtype=dtype), "cuda")
        return lambda features: layer(x.with_features(features)).features[:, 0]

    def test_features_filled_late(self, convolve, dtype):
        assert filled_late(convolve, [three_sites("cuda", dtype).features]).tolist() == [3, 3, 4]

    def test_coordinates_filled_late(self, dtype):
        x, layer = three_sites("cuda", dtype), ones(sparse.Conv3d(1, 1, 3, dtype=dtype), "cuda")
        out = filled_late(lambda *parts: layer(sparse.SparseTensor(*parts)), [x.features, x.coords])
        assert values(out) == [3, 3, 4]

    def test_cuda_graph_with_a_cached_map(self, convolve, dtype):
        features = three_sites("cuda", dtype).features
        assert captured(convolve, [features * 0], [features]).tolist() == [3, 3, 4]

    def test_no_host_synchronisation_with_a_cached_map(self, convolve, dtype):
        features = three_sites("cuda", dtype).features.requires_grad_()
        convolve(features).sum().backward()
        assert without_synchronising(convolve, [features]).tolist() == [3, 3, 4]

    def test_the_tensors_device_is_used_and_the_current_one_kept(self, dtype):
        last = torch.device("cuda", torch.cuda.device_count() - 1)
        out = ones(sparse.Conv3d(1, 1, 3, dtype=dtype), last)(three_sites(last, dtype))
        assert (values(out), torch.cuda.current_device()) == ([3, 3, 4], 0)
