import pytest
import torch

from gridkit import sparse
from gridkit.sparse import Conv3d, ConvTranspose3d, SparseTensor
from tests.sparse.networks import COORDS, three_sites

X, FEATURES, POINTS = three_sites(), torch.ones(3, 1), torch.zeros(3, 3)


def changed(row, column, value):
    coords = COORDS.clone()
    coords[row, column] = value
    return coords


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: SparseTensor(FEATURES[:2], COORDS), r"each of 3 coordinates, found \[2, 1\]"),
        (lambda: SparseTensor(FEATURES[:, 0], COORDS), r"\[N, C\], found \[3\]"),
        (lambda: SparseTensor(FEATURES, COORDS[:, :1]), "D from 1 to 4"),
        (lambda: SparseTensor(FEATURES, COORDS.repeat(1, 2)), "D from 1 to 4"),
        (lambda: SparseTensor(FEATURES, changed(1, 0, -1)), "row 1, .* batch index"),
        (lambda: SparseTensor(FEATURES, changed(2, 0, 2), batch_size=2), "row 2, .* 0 to 1"),
        (lambda: SparseTensor(FEATURES, changed(1, 2, 2**32)), r"2\^30, but row 1"),
        (lambda: SparseTensor(FEATURES, changed(1, 2, -(2**63))), r"2\^30, but row 1"),
        (lambda: SparseTensor(FEATURES, COORDS, shape=3), "row 2, .* outside the shape"),
        (lambda: SparseTensor(FEATURES, COORDS, duplicates="last"), "found 'last'"),
        (lambda: SparseTensor(FEATURES.to("meta"), COORDS), "one device"),
        (lambda: Conv3d(1, 1, 3)(SparseTensor(FEATURES, COORDS[:, 1:])), "batch column missing"),
        (lambda: Conv3d(2, 1, 3)(X), r"\[N, 2\], found \[3, 1\]"),
        (lambda: Conv3d(4, 6, 3, groups=4), "divide 4 and 6"),
        (lambda: Conv3d(1, 1), "kernel_size"),
        (lambda: Conv3d(1, 1, 0), "kernel_size from 1"),
        (lambda: Conv3d(1, 1, 1000), "at most 65,536 offsets"),
        (lambda: Conv3d(1, 1, 2, region="cross"), "odd sizes"),
        (lambda: Conv3d(1, 1, 3, region="ball"), "found 'ball'"),
        (lambda: Conv3d(1, 1, offsets=[[0, 0]]), r"\[K, 3\]"),
        (lambda: Conv3d(1, 1, offsets=[[0, 0, 1]] * 2), "row 1 of the offsets"),
        (lambda: Conv3d(1, 1, 3, padding=1), "expand=True"),
        (lambda: Conv3d(1, 1, 7, expand=True, padding=0)(three_sites(shape=4)), "gives"),
        (lambda: Conv3d(1, 1, 2, 2)(X, X), r"target of stride \(2, 2, 2\)"),
        (lambda: ConvTranspose3d(1, 1, 2, 2)(X), "multiple of"),
        (lambda: ConvTranspose3d(1, 1, 2, 2)(three_sites(stride=2)), "generative=True"),
        (
            lambda: ConvTranspose3d(1, 1, 2, 2, generative=True)(
                SparseTensor(FEATURES, changed(2, 1, 2**29), stride=2)
            ),
            "row 2, .* leads to a site beyond",
        ),
        (lambda: X.with_features(FEATURES[:1]), "each of 3 sites"),
        (lambda: X + three_sites(stride=2), "one stride"),
        (lambda: X + X.with_features(POINTS), r"\[N, 1\]"),
        (lambda: sparse.prune(X, torch.ones(2).bool()), "each of 3 sites"),
        (lambda: sparse.collate([X, X.to(torch.float64)]), "sample 1 has"),
        (lambda: sparse.InstanceNorm(2)(X), r"\[N, 2\]"),
        (lambda: sparse.voxelize(POINTS, 0), "above 0"),
        (lambda: sparse.voxelize(POINTS, (1, 1)), "3 of them"),
        (lambda: sparse.voxelize(POINTS[None], 1), r"\[N, D\]"),
        (lambda: sparse.voxelize(changed(1, 1, 1)[:, 1:] / 0, 1), "finite .* row 0"),
        (lambda: sparse.voxelize(COORDS[:, 1:] * 1e9, 1), "row 2"),
        (lambda: sparse.voxelize(POINTS, 1, batch=torch.tensor([0, -1, 0])), "-1 for point 1"),
        (lambda: sparse.devoxelize(three_sites(batch_size=2), POINTS, 1), "2 clouds"),
        (
            lambda: sparse.voxelize(POINTS, 1, batch_size=0),
            "voxelize: .* of 0, found 0 for point 0",
        ),
        (lambda: sparse.MaxPool(2)(SparseTensor(FEATURES, COORDS[:, :3])), "axes=2"),
        (lambda: sparse.devoxelize(X, POINTS, 1, mode="cubic"), "found 'cubic'"),
    ],
)
def test_wrong_values(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Conv3d(1, 1, 3, stride=1.5), "stride to be an integer, found 1.5"),
        (lambda: Conv3d(1, 1, 3, stride=torch.tensor(2.0)), "stride to be an integer"),
        (lambda: Conv3d(1, 1, 3)(X.to(torch.float16)), "torch.float16 .* torch.float32"),
        (lambda: Conv3d(1, 1, 1)(X.to(torch.float64)), "torch.float64 .* torch.float32"),
        (lambda: sparse.BatchNorm(1)(X.to(torch.float64)), "torch.float64 .* torch.float32"),
        (lambda: X + X.to(torch.float64), "torch.float32 .* torch.float64"),
        (lambda: sparse.cat([X, X.to(torch.float16)]), "torch.float32 .* torch.float16"),
        (lambda: Conv3d(1, 1, 3)(FEATURES), "expected a SparseTensor, found Tensor"),
        (lambda: SparseTensor(FEATURES, COORDS.float()), "use voxelize"),
        (lambda: SparseTensor(COORDS, FEATURES), "coords as integers"),
        (lambda: sparse.prune(X, torch.ones(3)), "boolean"),
    ],
)
def test_wrong_types(call, words):
    with pytest.raises(TypeError, match=words):
        call()


def test_a_dense_form_that_cannot_be_allocated():
    with pytest.raises(torch.OutOfMemoryError, match="GiB"):
        SparseTensor(FEATURES, COORDS * 100_000).dense()


def test_dense_names_the_origin_that_negative_sites_need():
    x = SparseTensor(torch.ones(2, 1), torch.tensor([[0, -3, 5], [0, 2, -1]]))
    with pytest.raises(ValueError, match=r"start at \(-3, -1\).*`origin`"):
        x.dense()
    assert x.dense(origin=(-3, -1)).shape == (1, 1, 6, 7)


def test_common_slips_get_advice_that_fits():
    voxels = sparse.voxelize(torch.rand(9, 3), 0.1, torch.rand(9, 3))
    with pytest.raises(ValueError, match="numbers of channels differ"):
        sparse.Conv3d(4, 8, 3)(voxels[0])
    with pytest.raises(TypeError, match="x, rows = "):
        sparse.Conv3d(3, 8, 3)(voxels)
    with pytest.raises(TypeError, match="x, rows = "):
        sparse.voxel_labels(torch.zeros(9, dtype=torch.long), voxels[0])
