import ast
import copy
import importlib
import itertools
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import gridkit.compat
from tests.support.helpers import ROOT, assert_agree, python

with np.load(Path(__file__).parent / "golden" / "flexgemm_cuda.npz") as file:
    REAL = {name: torch.from_numpy(array) for name, array in file.items()}
SHAPE = torch.Size(REAL["shape"].tolist())
CASES = [name.removesuffix("/out") for name in REAL if name.endswith("/out")]


@pytest.fixture
def ops(library):
    return library("flex_gemm.ops", libraries="flexgemm")


def cloud(device="cpu", dtype=torch.float32):
    feats = REAL["features"].to(device, dtype, copy=True).requires_grad_()
    return feats, REAL["coords"].to(device, copy=True), SHAPE


def weights(size=(3, 3, 3), device="cpu", dtype=torch.float32):
    """A weight and a bias."""
    shapes = (3, *size, SHAPE[1]), (3,)
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def dense(feats, coords, shape=SHAPE):
    cells = feats.new_zeros(shape[0], *shape[2:], feats.shape[1])
    return cells.index_put(coords.long().unbind(1), feats).movedim(-1, 1)


def at(cells, coords):
    return cells.movedim(1, -1)[coords.long().unbind(1)]


def with_gradients(out, *leaves):
    grads = torch.autograd.grad(out.double().sin().sum(), leaves)
    return {str(place): value.detach().cpu() for place, value in enumerate([out, *grads])}


@pytest.mark.parametrize("name", CASES)
def test_recorded(ops, device, name):
    real = {key.removeprefix(f"{name}/"): value.to(device) for key, value in REAL.items()}
    listed = re.findall(r"(stride|padding|dilation)=(\(.*?\))", name)
    options = {key: ast.literal_eval(value) for key, value in listed}
    given = cloud(device)
    if name.startswith("grid_sample_3d"):
        out = ops.grid_sample.grid_sample_3d(*given, real["grid"], name.split()[1])
    elif name.startswith("submanifold"):
        convolve = ops.spconv.sparse_submanifold_conv3d
        out, _ = convolve(*given, real["weight"], real["bias"], **options)
    else:
        out, coords, _ = ops.spconv.sparse_conv3d(*given, real["weight"], real["bias"], **options)
        torch.testing.assert_close(coords, real["out_coords"])
    assert_agree(out.detach(), real["out"])


@pytest.mark.parametrize("kind", ["submanifold", "strided", "onto given sites"])
def test_values_and_gradients_are_a_dense_convolutions(ops, device, kind):
    feats, coords, _ = given = cloud(device, torch.float64)
    weight, bias = weights((3, 1, 5), device, torch.float64)
    window = {"stride": (2, 1, 3), "padding": (1, 0, 2), "dilation": (2, 1, 1)}
    if kind == "submanifold":
        window |= {"stride": (1, 1, 1), "padding": (2, 0, 2)}
        out, _ = ops.spconv.SubMConv3dFunction.apply(*given, None, weight, bias, (2, 1, 1))
        sites = coords
    else:
        wanted = None if kind == "strided" else coords.new_tensor([[1, 3, 2, 1], [0, 0, 5, 2]])
        apply = ops.spconv.SparseConv3dFunction.apply
        out, sites, _ = apply(*given, None, weight, bias, wanted, *window.values())
        assert wanted is None or sites is wanted
    cells = dense(feats.cpu(), coords.cpu())
    expected = functional.conv3d(cells, weight.cpu().movedim(-1, 1), bias.cpu(), **window)
    leaves = feats, weight, bias
    assert_agree(with_gradients(out, *leaves), with_gradients(at(expected, sites.cpu()), *leaves))


def every_result(ops, given, weight, bias):
    grid = REAL["grid"].to(weight.device)
    return [
        ops.spconv.sparse_submanifold_conv3d(*given, weight, bias)[0],
        ops.spconv.sparse_conv3d(*given, weight, bias, stride=(2, 2, 2))[0],
        ops.grid_sample.grid_sample_3d(*given, grid),
        ops.grid_sample.grid_sample_3d(*given, grid, "nearest"),
    ]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bits_are_the_rounded_result_of_32(ops, device, dtype):
    (feats, *rest), (weight, bias) = cloud(device, dtype), weights(device=device, dtype=dtype)
    found = every_result(ops, (feats, *rest), weight, bias.float())
    expected = every_result(ops, (feats.float(), *rest), weight.float(), bias.float())
    for narrow, wide in zip(found, expected, strict=True):
        torch.testing.assert_close(narrow, wide.to(dtype))
        assert torch.autograd.grad(narrow.sum(), feats)[0].isfinite().all()


def test_autocast_narrows_the_convolutions_alone(ops, real_device):
    given, (weight, bias) = cloud(real_device), weights(device=real_device)
    with torch.autocast(real_device.type, torch.bfloat16):
        found = every_result(ops, given, weight, bias)
    narrow = given[0].bfloat16(), *given[1:]
    expected = every_result(ops, narrow, weight.bfloat16(), bias.bfloat16())[:2]
    torch.testing.assert_close(found, expected + every_result(ops, given, weight, bias)[2:])
    assert torch.autograd.grad(found[0].sum(), weight)[0].dtype == torch.float32


def test_no_sites_and_no_points(ops, device):
    (feats, coords, _), (weight, bias) = cloud(device), weights(device=device)
    found = every_result(ops, (feats[:0], coords[:0], SHAPE), weight, bias)
    assert [list(out.shape) for out in found] == [[0, 3], [0, 3], [2, 150, 4], [2, 150, 4]]
    grads = torch.autograd.grad(sum(out.sum() for out in found), [feats, weight, bias])
    assert not any(values.any() for values in [*found, *grads])
    for mode in ("nearest", "trilinear"):
        out = ops.grid_sample.grid_sample_3d(feats, coords, SHAPE, feats.new_zeros(2, 0, 3), mode)
        assert out.shape == (2, 0, 4)


def test_a_window_may_overhang_a_small_grid_by_less_than_its_stride(ops):
    given = torch.ones(1, 1), torch.ones(1, 4).int(), (2, 1, 2, 2, 2), torch.ones(1, 3, 3, 3, 1)
    out, coords, _ = ops.spconv.sparse_conv3d(*given, stride=(2, 2, 2))
    assert out.tolist() == [[1]] and coords.tolist() == [[1, 0, 0, 0]]
    with pytest.raises(ValueError, match="has room for"):
        ops.spconv.sparse_conv3d(*given)


def convolution(ops, kind):
    """It returns the features first, and the cache last."""
    if kind == "submanifold":
        return ops.spconv.sparse_submanifold_conv3d
    return lambda *args, **options: ops.spconv.sparse_conv3d(*args, stride=(2, 2, 2), **options)


KINDS = pytest.mark.parametrize("kind", ["submanifold", "strided"])


@KINDS
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_cache_from_inference_serves_equal_coordinates_in_training(ops, device, kind, mode):
    convolve, (feats, coords, _) = convolution(ops, kind), cloud(device)
    weight, bias = weights(device=device)
    with mode():
        *_, cache = convolve(feats, coords.clone(), SHAPE, weight, bias)
    expected = with_gradients(convolve(feats, coords, SHAPE, weight, bias)[0], feats, weight)
    for known, same in itertools.product([cache, copy.deepcopy(cache)], [coords, coords.long()]):
        out, *_, returned = convolve(feats, same, SHAPE, weight, bias, known)
        assert returned is known
        torch.testing.assert_close(with_gradients(out, feats, weight), expected, rtol=0, atol=0)


@KINDS
def test_a_cache_serves_a_moved_cloud(ops, kind):
    convolve, (feats, coords, _), (weight, _) = convolution(ops, kind), cloud(), weights()
    shape, step = (2, 4, 40, 40, 40), coords.new_tensor([0, 4, 4, 4])
    out, *_, cache = convolve(feats, coords + step, shape, weight)
    assert torch.equal(convolve(feats, coords + 2 * step, shape, weight, None, cache)[0], out)


@KINDS
def test_a_cache_for_other_pairs_is_refused(ops, device, kind):
    convolve, (feats, coords, _) = convolution(ops, kind), cloud(device)
    weight, flat = (weights(size, device)[0] for size in [(3, 3, 1), (1, 3, 3)])
    *_, cache = convolve(feats, coords, SHAPE, weight)
    for given, options in [
        ((feats, coords.flip(0), SHAPE, weight), {}),
        ((feats[:50], coords[:50], SHAPE, weight), {}),
        ((feats, coords, SHAPE, flat), {}),
        ((feats, coords, SHAPE, weight), {"dilation": (2, 1, 1)}),
    ]:
        with pytest.raises(ValueError, match=r"(?s)expected a neighbor_cache for.*=None"):
            convolve(*given, neighbor_cache=cache, **options)
    coords.copy_(coords.flip(0))
    for stale in (cache, copy.deepcopy(cache)):
        with pytest.raises(ValueError, match="found one for other coordinates"):
            convolve(feats, coords, SHAPE, weight, None, stale)


def test_changes_through_numpy_and_to_the_output_sites_are_seen(ops):
    convolve, (feats, coords, _), (weight, _) = convolution(ops, "strided"), cloud(), weights()
    array = coords.numpy()
    out, sites, cache = convolve(feats, coords, SHAPE, weight)
    assert torch.equal(convolve(feats, coords, SHAPE, weight, None, cache, sites)[0], out)
    before = sites.clone()
    sites.copy_(sites.flip(0))
    with pytest.raises(ValueError, match="other coordinates"):
        convolve(feats, coords, SHAPE, weight, None, cache, sites)
    assert torch.equal(convolve(feats, coords, SHAPE, weight, None, cache)[1], before)
    with pytest.raises(ValueError, match="other coordinates"):
        convolve(feats, coords, (2, 4, 40, 40, 40), weight, None, cache)
    array[:] = array[::-1].copy()
    with pytest.raises(ValueError, match="other coordinates"):
        convolve(feats, coords, SHAPE, weight, None, cache)


def test_a_cache_costs_no_wait_and_may_come_from_another_device(ops, simulated):
    convolve = ops.spconv.sparse_submanifold_conv3d
    weight, _ = weights()
    out, cache = convolve(*cloud(), weight)
    given = *cloud("cuda"), weight.cuda()
    moved, cache = convolve(*given, None, cache)
    assert_agree(moved.detach().cpu(), out.detach())
    waits = simulated.waits()
    assert convolve(*given, None, cache)[1] is cache and simulated.waits() == waits


def test_the_neighbor_map(ops):
    coords = torch.tensor([[0, 0, 0, 1], [0, 0, 0, 0]], dtype=torch.int32)
    given = torch.ones(2, 1), coords, (1, 1, 1, 1, 2), torch.ones(1, 1, 1, 3, 1)
    _, cache = ops.spconv.sparse_submanifold_conv3d(*given)
    assert cache["neighbor_map"].tolist() == [[1, 0, 2**32 - 1], [2**32 - 1, 1, 0]]


class Block(torch.nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.conv, self.down = ops.spconv.sparse_submanifold_conv3d, ops.spconv.sparse_conv3d
        self.sample, self.choose = ops.grid_sample.grid_sample_3d, ops.spconv.set_algorithm
        self.weight = torch.nn.Parameter(torch.randn(4, 3, 3, 3, 4) / 10)

    def forward(self, feats, coords, grid):
        self.choose("implicit_gemm")
        feats, cache = self.conv(feats, coords, SHAPE, self.weight)
        feats, _ = self.conv(feats, coords, SHAPE, self.weight, None, cache)
        feats, coords, _ = self.down(feats, coords, SHAPE, self.weight, stride=(2, 2, 2))
        feats, _ = self.conv(feats, coords, SHAPE, self.weight)
        given = feats, coords, SHAPE, grid / 2
        return self.sample(*given) + self.sample(*given, "nearest")


@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs sizes that depend on values")
def test_an_exported_block_takes_other_clouds(ops):
    block, (feats, coords, _), grid = Block(ops), cloud(), REAL["grid"]
    rows = {0: torch.export.Dim("rows")}
    program = torch.export.export(block, (feats, coords, grid), dynamic_shapes=(rows, rows, None))
    other = feats[30:].detach(), coords[30:], grid
    torch.testing.assert_close(program.module()(*other), block(*other))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(ops, reentrant):
    block, (feats, coords, _) = Block(ops), cloud()
    given = feats, coords, REAL["grid"]
    expected = torch.autograd.grad(block(*given).sum(), [feats, block.weight])
    checkpoint(block, *given, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close((feats.grad, block.weight.grad), expected)


def test_sampling_is_torchs_over_the_corners_that_exist(ops, device):
    feats, coords, _ = given = cloud(device, torch.float64)
    grid = REAL["grid"].to(device, torch.float64).requires_grad_()
    cells = dense(functional.pad(feats.cpu(), (0, 1), value=1), coords.cpu())
    points = (2 * grid.cpu() / torch.tensor(SHAPE[2:]) - 1).flip(-1)[:, None, None]
    sums = functional.grid_sample(cells, points, align_corners=False)[:, :, 0, 0].mT
    expected = with_gradients(sums[..., :-1] / sums[..., -1:].clamp(min=1e-12), feats, grid)
    found = with_gradients(ops.grid_sample.grid_sample_3d_torch(*given, grid), feats, grid)
    torch.testing.assert_close(found, expected)
    out = ops.grid_sample.GridSample3dFunction.apply(*given, grid)
    grads = torch.autograd.grad(out.sin().sum(), [feats, grid], allow_unused=True)
    assert grads[1] is None
    torch.testing.assert_close(grads[0].cpu(), expected["1"])


@pytest.mark.parametrize(
    ("mode", "point", "expected"),
    [
        ("nearest", [-0.9, 0.9, 0], 1),
        ("nearest", [-1, 0, 0], 0),
        ("trilinear", [-0.4, 1.4, 0.5], 1),
        ("trilinear", [-0.6, 0.5, 0.5], 0),
        ("trilinear", [1.5 - 2**-15] * 3, 2**-45 / 1e-12),
        *[
            (mode, [far, 0.5, 0.5], 0)
            for mode in ("nearest", "trilinear")
            for far in (1e30, -torch.inf, torch.nan)
        ],
    ],
)
def test_the_edges_of_a_cell(ops, device, mode, point, expected):
    feats = torch.ones(1, 1, device=device, requires_grad=True)
    given = feats, feats.new_zeros(1, 4).int(), (1, 1, 1, 1, 1), feats.new_tensor([[point]])
    out = ops.grid_sample.grid_sample_3d(*given, mode)
    assert out.item() == pytest.approx(expected)
    assert torch.autograd.grad(out.sum(), feats)[0].item() == pytest.approx(expected)


@pytest.mark.parametrize("mode", ["z_order", "hilbert"])
@pytest.mark.parametrize(
    ("clouds", "side", "dtype"),
    [(3, 1, torch.int32), (4, 1000, torch.int32), (5, 1024, torch.int64), (2, 2**21, torch.int64)],
)
def test_codes_decode(ops, real_device, mode, clouds, side, dtype):
    shape = clouds, 1, side, side, side
    coords = torch.cat([torch.randint(clouds, (99, 1)), torch.randint(side, (99, 3))], 1)
    coords = coords.to(real_device, torch.int32)
    codes = ops.serialize.encode_seq(coords, shape, mode)
    assert codes.dtype == dtype
    assert torch.equal(ops.serialize.decode_seq(codes, shape, mode), coords)


def test_the_curves_are_flexgemms(ops):
    """The numbers are from its C++ code."""
    shape, coords = (2, 1, 8, 5, 3), torch.tensor([[0, 1, 0, 0], [1, 7, 4, 2], [0, 2, 3, 1]])
    assert ops.serialize.encode_seq(coords, shape).tolist() == [4, 940, 51]
    assert ops.serialize.encode_seq(coords, shape, "hilbert").tolist() == [1, 821, 22]
    walk = ops.serialize.decode_seq(torch.arange(512), shape, "hilbert")
    assert (walk.diff(dim=0).abs().sum(1) == 1).all()


@pytest.mark.parametrize("mode", ["Z_ORDER", "HILBERT"])
def test_new_rows_follow_the_serialization_mode(ops, mode):
    given = *cloud(), *weights()
    out, coords, _ = ops.spconv.sparse_conv3d(*given, stride=(2, 2, 2))
    ops.spconv.SERIALIZATION_MODE = getattr(ops.spconv.SerializationMode, mode)
    order = ops.serialize.encode_seq(coords, SHAPE, mode.lower()).argsort()
    found = ops.spconv.sparse_conv3d(*given, stride=(2, 2, 2))[:2]
    torch.testing.assert_close(found, (out[order], coords[order]))


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"coords": torch.zeros(214, 4).int()}, ValueError, "distinct coords"),
        ({"coords": REAL["coords"][:, 1:]}, ValueError, r"coords of shape \[N, 4\]"),
        ({"feats": torch.ones(5, 4)}, ValueError, "one row for each of 214"),
        ({"shape": SHAPE[2:]}, ValueError, "five integers"),
        ({"shape": (2, 4, 3, 3, 3)}, ValueError, "outside the shape"),
        ({"weight": torch.ones(3, 2, 2, 2, 4)}, ValueError, "out_coords=coords"),
        ({"weight": torch.ones(3, 3, 3, 3, 5)}, ValueError, "numbers of channels differ"),
        ({"neighbor_cache": (1, 1, 1)}, TypeError, "that a convolution returned"),
    ],
)
def test_bad_arguments(ops, change, kind, message):
    given = dict(zip(["feats", "coords", "shape", "weight"], [*cloud(), *weights()], strict=False))
    with pytest.raises(kind, match=message):
        ops.spconv.sparse_submanifold_conv3d(**given | change)


@pytest.mark.parametrize(
    ("statement", "instead"),
    [
        ("flex_gemm.kernels.cuda.hashmap_lookup_3d", "grid_sample_3d"),
        ("flex_gemm.kernels.cuda.hilbert_encode", "encode_seq"),
        ("import flex_gemm.utils.autotuner", "triton.autotune"),
        ("flex_gemm.ops.spconv.SubMConv3dFunction._compute_neighbor_cache", "apply"),
        (
            "from flex_gemm.ops.spconv.sparse_conv3d import *; SparseConv3dNeighborCache(a=1)",
            "None",
        ),
    ],
)
def test_what_is_not_supported_names_another_way(ops, statement, instead):
    kinds = AttributeError, ImportError, NotImplementedError
    with pytest.raises(kinds, match=f"(?s)not supported.*{instead}"):
        exec(statement, {"flex_gemm": sys.modules["flex_gemm"]})


def test_the_settings_are_kept_in_their_modules(ops):
    ops.spconv.set_algorithm(ops.spconv.Algorithm.EXPLICIT_GEMM)
    ops.spconv.set_hashmap_ratio(3.0)
    assert (ops.spconv.ALGORITHM, ops.spconv.HASHMAP_RATIO) == ("explicit_gemm", 3.0)
    assert ops.grid_sample.HASHMAP_RATIO == 2.0
    with pytest.raises(ValueError, match="found 'fastest'"):
        ops.spconv.set_algorithm("fastest")


def test_an_installed_flexgemm_is_left_alone_even_if_it_is_imported(library, tmp_path, monkeypatch):
    (tmp_path / "flex_gemm").mkdir()
    for name in ("__init__", "ops"):
        (tmp_path / "flex_gemm" / f"{name}.py").write_text("IS_REAL = True")
    gridkit.compat.install()
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.import_module("flex_gemm").IS_REAL and library("flex_gemm.ops").IS_REAL
    with pytest.raises(gridkit.GridkitError, match="flex_gemm is already imported"):
        gridkit.compat.install("flex_gemm")


@pytest.mark.parametrize(
    ("is_installed", "flags", "is_ours"),
    [(False, [], True), (True, [], False), (True, ["--libraries", "spconv,FlexGEMM"], True)],
)
def test_the_command_replaces_it_if_it_is_absent_or_named(tmp_path, is_installed, flags, is_ours):
    if is_installed:
        (tmp_path / "flex_gemm.py").touch()
    script = "import importlib.util as u; print(u.find_spec('flex_gemm').origin)"
    (tmp_path / "probe.py").write_text(script)
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = python("-m", "gridkit.compat", *flags, tmp_path / "probe.py", env=env)
    assert done.returncode == 0 and (done.stdout == "gridkit.compat\n") == is_ours, done.stderr
