"""Models that torch.onnx.export wrote, in ONNX Runtime. An export is slow, so each serves many."""

import functools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import gridkit
from gridkit import sparse
from tests.sparse.networks import UNet, random_coords
from tests.support.every_operator import recorded_calls
from tests.support.onnx_models import Calls, Exported, assert_same, export, needs_onnx
from tests.support.samples import python_blocks

pytestmark = needs_onnx
LIMIT = 2**30


def parts(x):
    return x.features, x.coords


class FromPoints(nn.Module):
    def __init__(self):
        super().__init__()
        self.unet, self.down = UNet(), sparse.Conv3d(2, 4, 2, 2)
        self.group_norm = sparse.GroupNorm(2, 4)
        for name, tensor in [*self.named_parameters(), *self.named_buffers()]:
            if tensor.dim() == 1:  # Or the norms would change nothing.
                nn.init.uniform_(tensor, 0.5 if "var" in name else -1, 1)

    def forward(self, points, batch):
        x, rows = sparse.voxelize(points, 0.1, points.sin(), batch=batch)
        scores = self.unet(x)
        coarse = self.down(scores)
        read = functools.partial(sparse.devoxelize, coarse, points + 0.1, 0.1, batch=batch)
        merged = functools.partial(sparse.voxelize, points, [0.1, 0.3, 0.2], points, batch=batch)
        pools = sparse.GlobalAvgPool(), sparse.GlobalMaxPool(), sparse.GlobalSumPool()
        return {
            "voxels": (*parts(x), rows),
            "scores": scores.features[rows],
            "normalised": parts(self.group_norm(coarse)),
            "nearest": read(),
            "trilinear": [read(mode="trilinear", normalize=each) for each in (True, False)],
            "merged": [merged(reduce=how)[0].features for how in ("sum", "max", "first")],
            "pooled": [pool(x.with_features(x.features.cos())) for pool in pools],
        }


def cloud(count, scale=0.4, centre=0.0, items=(0, 1)):
    batch = torch.tensor(items)[torch.randint(len(items), (count,))]
    return torch.randn(count, 3) * scale + centre, batch


@pytest.fixture(scope="module")
def from_points():
    torch.manual_seed(0)
    return Exported(FromPoints(), *cloud(50))


CLOUDS = {
    "no point": lambda: cloud(0),
    "one point": lambda: cloud(1),
    "one voxel": lambda: cloud(3000, 0.001, 0.05, [0]),
    "some": lambda: cloud(700),
    "an empty cloud between two": lambda: cloud(700, items=[0, 2]),
    "far below the origin": lambda: cloud(700, centre=-3e4),
    "on the cells' borders": lambda: (
        torch.arange(-1500.0, 1500).view(-1, 3) * 0.1,
        cloud(1000)[1],
    ),
    "enough for threads to race": lambda: cloud(100_000, 1.0),
}


@pytest.mark.parametrize("case", CLOUDS)
def test_from_points_to_scores(from_points, case):
    from_points.check(*CLOUDS[case]())


def test_only_standard_operators_are_used(from_points):
    import onnx

    model = from_points.program.model_proto
    onnx.checker.check_model(model, full_check=True)
    assert [opset.domain for opset in model.opset_import] == [""]
    assert not model.functions


ALONE = """
import sys, numpy, onnxruntime
results = onnxruntime.InferenceSession("net.onnx").run(None, dict(numpy.load("inputs.npz")))
numpy.savez("results.npz", *results)
assert not {"torch", "gridkit", "onnx"} & set(sys.modules)
"""


def test_the_file_runs_without_gridkit_and_torch(from_points, tmp_path):
    points, batch = cloud(400)
    from_points.program.save(tmp_path / "net.onnx")
    np.savez(tmp_path / "inputs.npz", points=points, batch=batch)
    subprocess.run([sys.executable, "-c", ALONE], cwd=tmp_path, check=True)
    assert_same(list(np.load(tmp_path / "results.npz").values()), from_points.model(points, batch))


@pytest.mark.parametrize(
    ("coordinate", "item", "words"),
    [
        (math.nan, 0, "finite points"),
        (-math.inf, 0, "finite points"),
        (1e6, 0, "within 4,194,304 cells"),
        (0.0, -1, "batch indices"),
        (0.0, 2**32, "batch indices"),
    ],
)
def test_points_that_gridkit_refuses_fail_by_name(from_points, coordinate, item, words):
    points, batch = cloud(30)
    points[7, 1], batch[7] = coordinate, item
    from_points.check_refusal(words, points, batch)


class FromSites(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                sparse.Conv3d(4, 6, 3, dilation=2, groups=2, bias=True),
                sparse.Conv3d(4, 4, 3, groups=4, region="cross"),
                sparse.Conv3d(4, 3, 2),
                sparse.Conv3d(4, 3, 3, 2),
                sparse.Conv3d(4, 3, 3, (2, 3, 1), expand=True),
                sparse.Conv3d(4, 3, 3, 3, expand=True),
                sparse.Sequential(sparse.AvgPool(3, 2), sparse.ConvTranspose3d(4, 2, 3, 2)),
                sparse.Sequential(sparse.SumPool(2), sparse.Unpool(2)),
                sparse.MaxPool(3, 1),
            ]
        )
        self.generative = sparse.ConvTranspose3d(4, 2, 2, 2, generative=True)

    def forward(self, features, coords):
        x = sparse.SparseTensor(features, coords)
        kept = sparse.prune(x, features[:, 0] > 0)
        halved = torch.cat([coords[:, :1], coords[:, 1:] >> 1], 1)
        coarse = sparse.SparseTensor(features, halved, stride=2, duplicates="mean")
        flipped = sparse.SparseTensor(features.flip(0), coords.flip(0))
        return {
            "layers": [parts(layer(x)) for layer in self.layers],
            "generated": parts(self.generative(coarse)),
            "on a target": self.layers[0](kept, x).features,
            "union": parts(kept + flipped),
            "side by side": sparse.cat([x, flipped]).features,
        }


def sites(coords):
    return torch.randn(len(coords), 4), coords


@pytest.fixture(scope="module")
def from_sites():
    torch.manual_seed(0)
    return Exported(FromSites(), *sites(random_coords(40)))


def in_all_corners():
    """No int64 could number the cells of their box."""
    corners = torch.cartesian_prod(torch.tensor([0, 7]), *[torch.tensor([-1, 1]) * (LIMIT - 9)] * 3)
    return (corners[:, None] + random_coords(30, side=4, items=1)).flatten(0, 1)


SITES = {
    "none": lambda: random_coords(0),
    "one": lambda: random_coords(1),
    "around the origin": lambda: random_coords(900, side=12, low=-6),
    "in all corners of the range": in_all_corners,
    "without neighbours": lambda: random_coords(900, side=16) * 2**26,
    "enough for threads to race": lambda: random_coords(50_000, side=50),
}


@pytest.mark.parametrize("case", SITES)
def test_every_kind_of_layer(from_sites, case):
    from_sites.check(*sites(SITES[case]()))


def test_a_nan_reaches_the_same_rows(from_sites):
    features, coords = sites(random_coords(500, side=12))
    features[::50, 1], features[7::50, 2] = math.nan, -math.inf
    from_sites.check(features, coords)


@pytest.mark.parametrize(
    ("site", "words"),
    [
        ([0, 1, 1, 1], "found a repeat"),
        ([-1, 0, 0, 0], "batch indices"),
        ([0, 2**32 + 5, 0, 0], "SparseTensor expected coordinates from"),
        ([0, 0, 0, LIMIT], "expected to reach coordinates from"),
    ],
)
def test_sites_that_gridkit_refuses_fail_by_name(from_sites, site, words):
    from_sites.check_refusal(words, *sites(torch.tensor([[0, 1, 1, 1], [0, 2, 2, 2], site])))


def test_inputs_of_different_lengths_fail_by_name(from_points):
    def forward(layers, features, coords):
        return layers[0](sparse.SparseTensor(features, coords)).features

    features, coords = sites(random_coords(40))
    strided = Exported(Calls(forward, sparse.Conv3d(4, 2, 2, 2)), features, coords)
    strided.check_refusal("one number of rows", features, coords[:9])
    points, batch = cloud(30)
    from_points.check_refusal("one number of rows", points, batch[:1])


def test_a_shape_confines_the_sites_and_dense_fills_it():
    def forward(layers, features, coords):
        x = sparse.SparseTensor(features, coords, shape=(9, 7), batch_size=3)
        again = sparse.SparseTensor.from_dense(x.dense())
        free = sparse.SparseTensor(features, coords).dense()
        return [layer(x).dense() for layer in layers], parts(again), x.dense((8, 9), (0, -1)), free

    layers = [sparse.Conv2d(4, 2, size, 2, expand=True) for size in (2, 3)]
    exported = Exported(Calls(forward, *layers), *sites(random_coords(20, axes=2)))
    for count in (0, 1, 60):
        exported.check(*sites(random_coords(count, axes=2, side=7)))
    exported.check_refusal("SparseTensor expected sites in", *sites(torch.tensor([[0, 0, 7]])))
    exported.check_refusal("below the batch_size", *sites(torch.tensor([[3, 0, 0]])))
    exported.check_refusal("dense expected sites in", *sites(torch.tensor([[0, 8, 0]])))


@pytest.mark.parametrize(
    ("layer", "axes", "dtype"),
    [(sparse.Conv1d, 1, torch.float16), (sparse.Conv4d, 4, torch.float64)],
)
def test_other_axes_and_dtypes(layer, axes, dtype):
    def forward(layers, points):
        x, _ = sparse.voxelize(points, [0.1] * axes, points)
        y = layers[0](x)
        return parts(y), sparse.devoxelize(y, points, [0.1] * axes, mode="trilinear")

    model = Calls(forward, layer(axes, 2, 3)).to(dtype)
    exported = Exported(model, torch.randn(20, axes).to(dtype))
    exported.check((torch.randint(-3, 3, (500, axes)).double() * 0.1).to(dtype))


def test_labels_are_voted_for():
    labels, rows = torch.randint(-2, 3, (900,)) * 2**60, torch.randint(-1, 300, (900,))
    model = Calls(lambda _, *given: sparse.voxel_labels(*given, ignore_index=0))
    exported = Exported(model, labels[:9], rows[:9])
    for count in (0, 1, 900):
        exported.check(labels[:count], rows[:count])


@pytest.mark.parametrize("options", [{"opset_version": 18}, {"optimize": False}])
def test_an_exported_program_with_a_sparse_input_is_taken(options):
    layers = sparse.Conv3d(4, 4, 3), sparse.MaxPool(2), sparse.InstanceNorm(4)
    model, rows = sparse.Sequential(*layers).eval(), {0: torch.export.Dim("rows")}
    example = sparse.SparseTensor(*sites(random_coords(40)), batch_size=2)
    program = torch.export.export(model, (example,), dynamic_shapes=([rows, rows],))
    features, coords = sites(random_coords(200).int())
    found = Exported(program, **options).run(features, coords)
    assert_same(found, model(sparse.SparseTensor(features, coords, batch_size=2)))


def test_importing_the_layers_imports_no_onnx_package():
    code = "import sys, gridkit.sparse; assert not [m for m in sys.modules if m.startswith('onnx')]"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_sites_that_a_model_keeps_bring_the_maps_of_an_eager_call():
    def forward(layers, features, coords):
        return layers[0](layers[0](sparse.SparseTensor(features, coords), target)).features

    target = sparse.SparseTensor(*sites(random_coords(150)))
    model, given = Calls(forward, sparse.Conv3d(4, 4, 3)), sites(random_coords(200))
    model(*given)
    Exported(model, *sites(random_coords(40))).check(*given)


def test_torchs_own_operators_are_exact_in_a_sparse_model():
    def forward(_, points, batch):
        x, rows = sparse.voxelize(points, 0.5, points, batch=batch, batch_size=2)
        large = (rows - 50) * (2**40 + 1)
        ordered, order = large.sort(stable=True)
        pairs = x.features.new_zeros(x.features.shape[0], 2)
        return {
            "clouds": [parts(each) for each in x.unbatch()],
            "sums": torch.zeros_like(x.features).index_add(0, rows, points.round()),
            "counts": pairs.index_put((rows, batch), pairs.new_ones(()), accumulate=True),
            "quotients": [large.div(-7, rounding_mode=mode) for mode in ("floor", "trunc")],
            "guarded": points.relu() / (points.relu() + 1e-8),
            "lowered": 1 / (points * 0 - 1e-9),
            "any": [(rows < 0).any(), (rows > 0).any(), (points > 2).any(0), points.any((0, -1))],
            "means": [points.mean(), points.mean(0), points.mean(-1, True, dtype=torch.float64)],
            "voxel means": [
                torch.full_like(values, 7).scatter_reduce(
                    0, index, values, "mean", include_self=own
                )
                for values, index in [(points, rows[:, None].expand(-1, 2)), (rows - 50, rows // 3)]
                for own in (False, True)
            ],
            "pillars": x.coords[:, :3].unique(dim=0, return_inverse=True, return_counts=True),
            "sorted": (ordered, order, *points.round().sort(stable=True, descending=True)),
            "places": [torch.searchsorted(ordered, large, right=each) for each in (False, True)],
            "distinct": rows.int().unique(return_inverse=True, return_counts=True),
        }

    exported = Exported(Calls(forward), *cloud(50))
    for count in (0, 1, 200_000):
        exported.check(*cloud(count, 1.0))


def test_other_models_keep_torchs_translations():
    model = Calls(lambda _, values, rows: values.index_add(0, rows, values)).eval()
    program = export(model, torch.randn(5, 2), torch.arange(5))
    assert "ScatterND" in {node.op_type for node in program.model.graph}


def normalised(layers, points):
    return layers[0](sparse.voxelize(points, 0.1, points)[0]).features


def test_a_batch_norm_without_running_statistics_uses_those_of_the_rows():
    model = Calls(normalised, sparse.BatchNorm(3, track_running_stats=False))
    exported = Exported(model, torch.rand(20, 3))
    exported.check(torch.rand(500, 3))
    exported.check_refusal("more than 1 row", torch.rand(1, 3))


def with_changed_sites(layers, points):
    x = layers[0](sparse.voxelize(points, 0.1, points)[0])
    x.coords[:, 1] += 1
    return layers[0](x).features


def test_what_cannot_be_exported_is_named():
    points = torch.rand(20, 3)
    with pytest.raises(torch.onnx.OnnxExporterError, match="found them changed in place"):
        export(Calls(with_changed_sites, sparse.Conv3d(3, 3, 3)).eval(), points)
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"training mode(.|\n)*model\.eval"):
        export(Calls(normalised, sparse.BatchNorm(3)), points)
    with pytest.raises(torch.onnx.OnnxExporterError, match="Give the tensor a batch_size"):
        export(Calls(lambda _, p, b: sparse.voxelize(p, 1, batch=b)[0].unbatch()).eval(), *cloud(9))
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"gridkit\.gridding"):
        export(Calls(lambda _, points: gridkit.gridding(points[None], 4)).eval(), points)


def test_the_legacy_exporter_is_refused_with_advice(tmp_path):
    model = Calls(lambda _, points: sparse.voxelize(points, 0.1)[0].features)
    with pytest.raises(RuntimeError, match=r"sparse_voxels(.|\n)*dynamo=True"):
        torch.onnx.export(model, (torch.rand(20, 3),), tmp_path / "net.onnx", dynamo=False)


def is_traced_for_inference(name):
    is_eager_only = name in ("sparse_batch_norm", "sparse_pairs", "sparse_mark")
    return name.startswith("sparse_") and "gradient" not in name and not is_eager_only


def test_every_forward_operator_gives_what_its_kernel_does():
    """On the last arguments that a program gave it, which here are constants of the graph."""
    calls = {}
    for operator, args in recorded_calls("cpu"):
        name = operator.name().removeprefix("gridkit::")
        if is_traced_for_inference(name) and name != "sparse_unchanged":
            named = zip(operator._schema.arguments, args, strict=False)
            args = [False if own.name in ("packs", "updates") else arg for own, arg in named]
            calls[name] = operator, tree_map_only(torch.Tensor, lambda t: t.detach().clone(), args)

    def forward(_, unused):
        results = (operator(*args) for operator, args in calls.values())
        return [each[0] if isinstance(each, tuple) else each for each in results], unused + 1

    Exported(Calls(forward), torch.ones(2)).check(torch.ones(3))


def test_the_manuals_example_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(python_blocks("onnx.md")), names)
    assert_same([names["scores"]], names["model"](torch.from_numpy(names["points"])))
