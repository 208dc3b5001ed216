"""What programs that wrap spconv 2 reach for: private fields, pairs, sums and cumm."""

import importlib.util
import sys
import types

import numpy as np
import pytest
import torch

from tests.compat.test_spconv import cloud, line, summing
from tests.support.helpers import assert_agree

COPIED = "benchmark", "benchmark_record", "thrust_allocator", "_timer", "force_algo", "int8_scale"


def rewrapped(spconv, x, features):
    sizes = x.spatial_shape, x.batch_size
    made = spconv.SparseConvTensor(x.features, x.indices, *sizes, x.grid, None, x.indice_dict)
    made._features = features
    for name in COPIED:
        setattr(made, name, getattr(x, name))
    return made


def test_the_private_field_is_the_features(spconv):
    x = line(spconv, [0, 1, 3], [1.0, -2, 4])
    layer = summing(spconv.SubMConv1d(1, 1, 3, bias=False))
    assert layer(rewrapped(spconv, x, x._features.relu())).features.flatten().tolist() == [1, 1, 4]
    heads = rewrapped(spconv, x, torch.ones(3, 2, 1))
    assert heads.features.shape == (3, 2, 1) and heads.benchmark_record == {}
    with pytest.raises(ValueError, match=r"\[N, C\]"):
        layer(heads)


def test_a_new_tensor_keeps_the_maps_of_its_keys_while_they_hold(spconv):
    layer = summing(spconv.SubMConv1d(1, 1, 3, bias=False, indice_key="k"))
    x = layer(line(spconv, [0, 1, 3], [1.0, 2, 4]))
    assert layer(rewrapped(spconv, x, x.features))._level is x._level
    x.indices[:, 1] *= 2
    assert layer(rewrapped(spconv, x, x.features)).features.flatten().tolist() == [3, 3, 4]


@pytest.mark.parametrize("kind", ["SparseConv3d", "SparseConvTranspose3d", "SubMConv3d"])
def test_the_pairs_give_the_layers_result(spconv, device, kind):
    x = cloud(spconv, (5, 4, 6), device=device)
    layer = getattr(spconv, kind)(3, 2, 3, 2, 1, bias=False, indice_key="k").to(device)
    out = layer(x)
    entry = out.indice_dict["k"]
    pairs, features, weight = entry.indice_pairs.cpu(), x.features.cpu(), layer.weight.cpu()
    assert (pairs.dtype, pairs.shape) == (torch.int32, (2, 27, len(features)))
    counts, wanted = (pairs[0] >= 0).sum(1), torch.zeros(out.features.shape)
    for k, count in enumerate(counts):
        assert (pairs[:, k, count:] == -1).all()
        sources, targets = pairs[:, k, :count]
        wanted[targets] += features[sources] @ weight.flatten(1, 3)[:, k].T
    assert_agree(out.features, wanted)
    if entry.is_subm:
        counts[13:] = 0
    assert entry.indice_pair_num.tolist() == counts.tolist()
    assert entry.indices is x.indices and entry.out_indices is out.indices
    assert (entry.spatial_shape, entry.out_spatial_shape) == ([5, 4, 6], out.spatial_shape)
    settings = entry.ksize, entry.stride, entry.padding, entry.dilation
    assert settings == ([3] * 3, [2] * 3, [1] * 3, [1] * 3) and not x.indice_dict


def test_a_submanifold_key_neither_hides_a_strided_one_nor_can_be_undone(spconv):
    x, same = cloud(spconv), spconv.SubMConv3d(3, 3, 3, indice_key="k")
    down, up = spconv.SparseConv3d(3, 3, 3, 2, indice_key="k"), spconv.SparseInverseConv3d
    assert up(3, 3, 3, "k")(same(down(same(x)))).indices is x.indices
    with pytest.raises(ValueError, match="same key"):
        up(3, 3, 3, "k")(same(x))


def test_a_sum_on_the_union_of_sites(spconv, device):
    a, b = cloud(spconv, device=device), cloud(spconv, device=device)
    a = spconv.SubMConv3d(3, 3, 3, indice_key="k").to(device)(a)
    b.features.requires_grad_()
    out = spconv.functional.sparse_add(a, b)
    assert_agree(out.dense(), a.dense() + b.dense())
    assert out.indices.tolist() == sorted(out.indices.tolist()) and not out.indice_dict
    out.features.sum().backward()
    assert (b.features.grad == 1).all()
    twice = spconv.tables.AddTableMisaligned()([a, a])
    assert_agree(twice.dense(), 2 * a.dense())
    assert list(twice.indice_dict) == ["k"]


def test_a_sum_of_nothing_or_of_other_sizes(spconv):
    empty = spconv.SparseConvTensor(torch.ones(0, 3), torch.ones(0, 4).int(), [9, 8, 7], 2)
    assert spconv.functional.sparse_add_hash_based(empty, empty).features.shape == (0, 3)
    with pytest.raises(ValueError, match="one batch_size, spatial_shape and number of channels"):
        spconv.functional.sparse_add(empty, cloud(spconv, (9, 8, 6)))


def test_scatter_nd(spconv):
    found = spconv.core.scatter_nd(torch.tensor([[2], [0]]), torch.ones(2, 1), [3, 1])
    assert found.tolist() == [[1], [0], [1]]


@pytest.fixture
def no_cumm():
    if importlib.util.find_spec("cumm") is not None:
        pytest.skip("the real cumm is installed")


def test_the_voxeliser_for_cumms_tensors(no_cumm, library):
    tv, utils = library("cumm.tensorview"), library("spconv.utils")
    voxeliser = utils.Point2VoxelCPU3d([1, 1, 1], [0, 0, 0, 4, 2, 1], 3, 5, 2)
    points = np.array([[2.5, 0.5, 0.5], [0.5, 1.5, 0.5], [2.75, 0.5, 0.5], [9, 0, 0]], np.float32)
    voxels, coordinates, counts = voxeliser.point_to_voxel(tv.from_numpy(points))
    assert voxels.numpy()[..., 0].tolist() == [[2.5, 2.75], [0.5, 0]]
    assert coordinates.numpy().tolist() == [[0, 0, 2], [0, 1, 0]]
    assert counts.numpy_view().tolist() == [2, 1]
    filled = voxeliser.point_to_voxel_empty_mean(tv.from_numpy(points))[0]
    assert filled.numpy()[1, :, 0].tolist() == [0.5, 0.5]
    with pytest.raises(TypeError, match="from_numpy"):
        voxeliser.point_to_voxel(points)
    with pytest.raises(ImportError, match="install cumm itself"):
        library("cumm.gemm")


@pytest.mark.parametrize("is_imported", [False, True])
def test_the_real_cumm_is_left_alone(library, tmp_path, monkeypatch, is_imported):
    (tmp_path / "cumm").mkdir()
    for name in ["__init__", "tensorview", "gemm"]:
        (tmp_path / "cumm" / f"{name}.py").write_text("REAL = True")
    monkeypatch.syspath_prepend(tmp_path)
    if is_imported:
        importlib.import_module("cumm")
    assert library("spconv").__spec__.origin == "gridkit.compat"
    assert library("cumm.tensorview").REAL and library("cumm.gemm").REAL
    assert importlib.util.find_spec("cumm.missing") is None


def test_a_programs_own_stand_in_for_cumm_is_left_alone(library):
    own = sys.modules["cumm"] = types.ModuleType("cumm")
    assert library("cumm") is own


@pytest.mark.parametrize("options", [{"spconv_version": "1.2"}, {"libraries": "grnet"}])
def test_only_spconv_2_brings_cumm(no_cumm, library, options):
    with pytest.raises(ModuleNotFoundError, match="No module named 'cumm'"):
        library("cumm", **options)
    assert importlib.util.find_spec("cumm") is None
