"""TorchSparse's tensors, data functions, point-voxel functions and layers without neighbours."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from gridkit.compat._torchsparse import tensor_cache


@pytest.fixture(params=["1.4", "2.1"])
def ts(library, request):
    return library("torchsparse", torchsparse_version=request.param)


def is_first(ts):
    return ts.__version__ == "1.4.0"


def with_batch(ts, xyz, items):
    columns = [xyz, items[:, None].to(xyz.dtype)]
    return torch.cat(columns if is_first(ts) else columns[::-1], 1)


def fnv(ts, row):
    value = 14695981039346656037
    for word in row:
        value = (value ^ (word % 2**32)) * 1099511628211 % 2**64
    if is_first(ts):
        return (value >> 60) ^ (value % 2**60)
    return (value + 2**63) % 2**64 - 2**63


def test_hashes_and_queries(ts, real_device):
    functions = ts.nn.functional
    xyz, items = torch.randint(-(2**30), 2**30, (9, 3)).int(), torch.arange(9) % 2
    coords, offsets = with_batch(ts, xyz, items), ts.nn.utils.get_kernel_offsets(2, 4)
    hashes = functions.sphash(coords.to(real_device))
    assert hashes.tolist() == [fnv(ts, row) for row in coords.tolist()]
    moved = functions.sphash(coords.to(real_device), offsets.to(real_device))
    expected = [with_batch(ts, xyz + offset, items).tolist() for offset in offsets]
    assert moved.tolist() == [[fnv(ts, row) for row in rows] for rows in expected]
    found = functions.sphashquery(moved, torch.cat([hashes[2:], hashes[2:]]))
    assert found.tolist() == [[-1, -1, *range(7)]] + [[-1] * 9] * 7
    assert functions.sphashquery(hashes, hashes[:0]).tolist() == [-1] * 9


def test_the_order_of_offsets(ts):
    offsets = ts.nn.utils.get_kernel_offsets
    assert offsets(3)[:2].tolist() == [[-1, -1, -1], [0, -1, -1]]
    assert offsets((4, 1, 2), 2, 3)[:3].tolist() == [[-6, 0, 0], [-6, 0, 6], [0, 0, 0]]


def test_points_to_voxels(ts, real_device):
    functions = ts.nn.functional
    rows = torch.tensor([2, 0, -1, 2], device=real_device)
    feats = torch.tensor([[1.0], [2], [4], [8]], device=real_device, requires_grad=True)
    counts = functions.spcount(rows.int(), 4)
    assert counts.dtype == torch.int32 and counts.tolist() == [1, 0, 2, 0]
    means = functions.spvoxelize(feats, rows, counts)
    assert means.flatten().tolist() == [2, 0, 4.5, 0]
    assert torch.autograd.grad(means.sum(), feats)[0].flatten().tolist() == [0.5, 1, 0, 0.5]
    large = functions.spvoxelize(torch.full_like(feats, 60000).half(), rows, counts)
    assert large.dtype == torch.float16 and large[2].item() == 60000
    assert functions.spvoxelize(feats[:0], rows[:0], functions.spcount(rows[:0], 0)).shape == (0, 1)
    with pytest.raises(ValueError, match=r"indices below the number .* for 2 voxels"):
        functions.spvoxelize(feats, rows, counts[:2])


def interpolate(ts, feats, sites, points, scale):
    """As the models do."""
    functions, items = ts.nn.functional, points.new_zeros(len(points)).int()
    corners = with_batch(ts, (points / scale).floor().int() * scale, items)
    offsets = ts.nn.utils.get_kernel_offsets(2, scale, device=points.device)
    known = functions.sphash(with_batch(ts, sites, sites.new_zeros(len(sites))))
    rows = functions.sphashquery(functions.sphash(corners, offsets), known)
    if is_first(ts):
        weights = functions.calc_ti_weights(with_batch(ts, points, items), rows, scale).T
    else:
        weights = functions.devoxelize.calc_ti_weights(points, rows.T, scale)
    return functions.spdevoxelize(feats, rows.T, weights)


def test_voxels_to_points(ts, real_device):
    sites = torch.cartesian_prod(*[torch.tensor([-2, 0, 2])] * 3).int().to(real_device)
    points = (torch.rand(20, 3, dtype=torch.float64) * 4 - 2).to(real_device)
    feats = sites.double().requires_grad_()
    out = interpolate(ts, feats, sites, points, 2)
    assert_close(out, points)  # Interpolation reproduces a linear function.
    shares = (1 - (points[:, None] - sites).abs() / 2).clamp(min=0).prod(2)
    assert_close(torch.autograd.grad(out, feats, points)[0], shares.T @ points)
    # One corner takes the whole weight, and a point with none gets zeros.
    alone = interpolate(ts, feats[:1], sites[:1], points.new_tensor([[-1] * 3, [1] * 3]), 2)
    assert_close(alone, points.new_tensor([[-2] * 3, [0] * 3]))
    assert interpolate(ts, feats.half(), sites, points, 2).dtype == torch.float16
    assert interpolate(ts, feats, sites, points[:0], 2).shape == (0, 3)
    assert not interpolate(ts, feats[:0], sites[:0], points, 2).any()


def test_the_hash_table(library, real_device):
    table = library("torchsparse.backend", torchsparse_version="2.1").GPUHashTable
    sites = torch.tensor([[2, 4, 7, 1], [2, 4, 6, 1], [3, 4, 6, 0]], device=real_device).int()
    storage = sites.new_zeros(6, dtype=torch.int64), sites.new_zeros(6)
    table(*storage).insert_coords(sites)
    twos = sites.new_tensor([2, 2, 2])
    found = table(*storage).lookup_coords(sites.new_tensor([[1, 2, 3, 1]]), twos, twos, np.int64(8))
    assert found.shape == (128, 8) and found[0].tolist() == [2, 1, 0, 0, 0, 0, 0, 0]
    small, keys = table(3), torch.tensor([7, 9], device=real_device)
    small.insert_vals(keys)
    assert small.lookup_vals(keys + 2)[:2].tolist() == [2, 0]
    with pytest.raises(ValueError, match="at most 3 keys"):
        small.insert_vals(keys + 1)


def test_quantising(ts):
    quantize = ts.utils.quantize.sparse_quantize
    points = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
    given, size = points.copy(), (0.5, 1, 2)
    cells, firsts, inverse = np.unique(np.floor(points / size), True, True, axis=0)
    found = quantize(points, size, return_index=True, return_inverse=True)
    assert found[0].dtype == np.int32 and (points == given).all()
    assert found[0].tolist() == (cells - cells.min(0) if is_first(ts) else cells).tolist()
    assert found[1].tolist() == firsts.tolist() and found[2].tolist() == inverse.ravel().tolist()
    assert quantize(points[:0]).shape == (0, 3)
    points[5, 1] = np.nan
    for arguments, message in [((points,), "in row 5"), ((given, 0), "above 0"), ((size,), "N, 3")]:
        with pytest.raises(ValueError, match=message):
            quantize(*arguments)


def test_collation(ts):
    def sample(rows):
        labels = ts.SparseTensor(np.arange(rows)[::-1], np.full((rows, 3), 7, np.int32))
        return {"inner": {"labels": labels}, "pose": np.eye(2), "name": str(rows)}

    collate = ts.utils.collate.sparse_collate_fn
    batch = pickle.loads(pickle.dumps(collate([sample(2), sample(0), sample(1)])))
    labels = batch["inner"]["labels"]
    assert type(labels) is ts.SparseTensor and labels.F.tolist() == [1, 0, 0]
    assert_close(labels.C, with_batch(ts, torch.full((3, 3), 7).int(), torch.tensor([0, 0, 2])))
    assert batch["pose"].shape == (3, 2, 2) and batch["name"] == ["2", "0", "1"]
    assert collate([(1, 2), (3, 4)]) == [(1, 2), (3, 4)]
    with pytest.raises(ValueError, match=r"with \(2, 2, 2\) in item 1"):
        ts.utils.collate.sparse_collate([labels, ts.SparseTensor(labels.F, labels.C, 2)])


def test_tensors_change_in_place_and_share_their_caches(ts):
    feats = torch.ones(2, 1, requires_grad=True)
    x = ts.SparseTensor(coords=torch.zeros(2, 4).int(), feats=feats)
    x.s = [1, 2, 4]
    for y, value in [(x + x, [2]), (ts.cat([x, x]), [1, 1]), (ts.nn.LeakyReLU()(x), [1])]:
        assert y.F[0].tolist() == value and y.C is x.coords and y.stride == (1, 2, 4)
        assert y.kmaps is x.kmaps if is_first(ts) else y._caches is x._caches
    assert x.detach() is x and x.to("cpu") is x and not x.feats.requires_grad
    with pytest.raises(TypeError, match=r"x\.F = x\.F\.to\(torch\.float16\)"):
        x.to(torch.float16)
    z = ts.PointTensor(feats, x.C.float())
    total = z + z
    assert total.F.tolist() == [[2], [2]] and total.idx_query is z.idx_query
    assert total.additional_features is z.additional_features
    assert z.additional_features == {"idx_query": {}, "counts": {}}


def test_the_global_cache(library, monkeypatch):
    ts = library("torchsparse", torchsparse_version="2.1")
    caches = ts.utils.tensor_cache
    for name in ("_mode", "_global_cache"):
        monkeypatch.setattr(tensor_cache, name, getattr(tensor_cache, name))
    assert ts.SparseTensor(0, 0)._caches is not ts.SparseTensor(0, 0)._caches
    caches.set_tensor_cache_mode(caches.TensorCacheMode.GLOBAL_TENSOR_CACHE)
    shared = ts.SparseTensor(0, 0)._caches
    assert ts.SparseTensor(0, 0)._caches is shared
    caches.clear_global_tensor_cache()
    assert ts.SparseTensor(0, 0)._caches is not shared


def test_norms_pools_and_cropping(ts, real_device):
    items = torch.arange(12, device=real_device) % 2
    feats = torch.randn(12, 4).to(real_device).requires_grad_()
    xyz = torch.arange(12, device=real_device)[:, None].expand(12, 3).int()
    x, clouds = ts.SparseTensor(feats, with_batch(ts, xyz, items)), feats.view(6, 2, 4)
    norm = ts.nn.GroupNorm(2, 4).to(real_device)
    norm.load_state_dict({"weight": torch.randn(4), "bias": torch.randn(4)})
    expected = nn.GroupNorm.forward(norm, clouds.permute(1, 2, 0)).permute(2, 0, 1).flatten(0, 1)
    assert_close(norm(x).F, expected)
    assert_close(*(torch.autograd.grad(y, feats, feats.detach()) for y in (norm(x).F, expected)))
    assert_close(ts.nn.GlobalAvgPool()(x), clouds.mean(0))
    assert_close(ts.nn.GlobalMaxPool()(x), clouds.amax(0))
    batch_norm, plain = ts.nn.BatchNorm(4).to(real_device), nn.BatchNorm1d(4).to(real_device)
    assert isinstance(batch_norm, nn.BatchNorm1d)
    assert_close(batch_norm(x).F, plain(feats))
    assert_close(batch_norm.state_dict(), plain.state_dict())
    assert_close(ts.nn.SparseCrop((0, 3, 0), (99, 99, 7))(x).F, feats[3:7])


def test_advice_for_what_is_missing(ts):
    x = ts.SparseTensor(torch.ones(2, 1), torch.tensor([[0, 1, 1, 0], [0, 1, 2, 0]]).int())
    names = {"x": x, "grid": torch.zeros(3, 3, 3, 3, 1), "F": ts.nn.functional, "coords": x.C}
    names["offsets"] = ts.nn.utils.get_kernel_offsets(3)
    for owner, name, code, expected in [
        (ts.nn, "ToBEVReduction", "grid.index_put_(tuple(x.C.long().T), x.F, accumulate=True)", 2),
        (
            ts.nn.functional,
            "build_kernel_map",
            "F.sphashquery(F.sphash(coords, offsets), F.sphash(coords))",
            4,
        ),
    ]:
        with pytest.raises(AttributeError, match="not supported") as caught:
            getattr(owner, name)
        assert code in str(caught.value)
        result = eval(code, names)
        assert (result >= (1 if result.is_floating_point() else 0)).sum() == expected
    with pytest.raises(AttributeError, match="change torchsparse_version"):
        getattr(x, "_caches" if is_first(ts) else "cmaps")


@pytest.mark.parametrize(
    ("older", "module", "name"),
    [
        ("utils.kernel_region", "nn.utils", "get_kernel_offsets"),
        ("sparse_tensor", "tensor", "SparseTensor"),
        ("point_tensor", "tensor", "PointTensor"),
        ("utils.helpers", "utils.collate", "sparse_collate_fn"),
    ],
)
def test_modules_of_older_versions_name_their_successors(library, ts, older, module, name):
    with pytest.raises(ImportError, match=f"(?s)not supported.*Use torchsparse.{module}"):
        library(f"torchsparse.{older}")
    assert callable(getattr(library(f"torchsparse.{module}"), name))
