import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from gridkit.sparse import SyncBatchNorm
from tests.support.helpers import assert_agree


def cloud(spconv, shape=(9, 8, 7), channels=3, device="cpu"):
    cells = torch.randn(2, *shape, channels) * (torch.rand(2, *shape, 1) < 0.3)
    return spconv.SparseConvTensor.from_dense(cells.to(device))


def line(spconv, xs, values):
    indices = torch.tensor([[0, x] for x in xs], dtype=torch.int32)
    return spconv.SparseConvTensor(torch.tensor(values)[:, None], indices, np.array([8]), 1)


def summing(layer):
    nn.init.ones_(layer.weight)
    return layer


def unet(spconv):
    return spconv.SparseSequential(
        OrderedDict(
            stem=spconv.SubMConv3d(3, 8, 5, padding=1, bias=False, indice_key="stem"),
            norm=nn.BatchNorm1d(8),
            down=spconv.SparseConv3d(8, 16, 3, 2, (0, 1, 1), indice_key="down"),
            act=nn.ReLU(),
            middle=spconv.SparseSequential(spconv.SubMConv3d(16, 16, 3, indice_key="stem")),
            up=spconv.SparseInverseConv3d(16, 8, 3, indice_key="down"),
        ),
        head=spconv.SubMConv3d(8, 2, 1, padding=1),
    )


@pytest.mark.parametrize("version", ["2", "1.2"])
@pytest.mark.parametrize("groups", [2, 4])
@pytest.mark.parametrize(("size", "stride"), [(3, 2), (3, 1), (1, 1)])
def test_groups_are_as_in_torch(library, device, version, groups, size, stride):
    spconv = library("spconv.pytorch" if version == "2" else "spconv", spconv_version=version)
    x = cloud(spconv, channels=4, device=device)
    x.features.requires_grad_()
    layer = spconv.SparseConv3d(4, 8, size, stride, size // 2, groups=groups, bias=False).to(device)
    weight = layer.weight.movedim(-1, 1) if version == "2" else layer.weight.permute(4, 3, 0, 1, 2)
    found = layer(x).dense().cpu()
    wanted = functional.conv3d(x.dense().cpu(), weight.cpu(), None, stride, size // 2, 1, groups)
    assert_agree(found, wanted)
    given = x.features, layer.weight
    gradients = [torch.autograd.grad(out.square().sum(), given) for out in (found, wanted)]
    for pair in zip(*gradients, strict=True):
        assert_agree(*pair)


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("window", [(3, 2, 1, 1), (2, 1, 0, 2), (1, 2, 0, 1), (3, 1, 2, 1)])
def test_a_convolution_is_the_dense_one(spconv, device, axes, window):
    x = cloud(spconv, (9, 8, 7)[:axes], device=device)
    layer = getattr(spconv, f"SparseConv{axes}d")(3, 4, *window, bias=False).to(device)
    dense = getattr(functional, f"conv{axes}d")
    wanted = dense(x.dense().cpu(), layer.weight.movedim(-1, 1).cpu(), None, *window[1:])
    assert_agree(layer(x).dense(), wanted)


def test_a_transposed_convolution_is_the_dense_one_for_each_output_padding(spconv):
    x = cloud(spconv, (6, 5))
    for more in (0, 1):
        layer = spconv.SparseConvTranspose2d(3, 4, 3, 2, 1, bias=False, output_padding=more)
        weight = layer.weight.movedim(-1, 0)
        assert_agree(
            layer(x).dense(), functional.conv_transpose2d(x.dense(), weight, None, 2, 1, more)
        )


def test_a_network_trains_and_survives_copying(spconv, device):
    x, network = cloud(spconv, device=device), unet(spconv).to(device)
    out = network(x)
    assert torch.equal(out.indices, x.indices) and out.spatial_shape == [9, 8, 7]
    out.features.square().sum().backward()
    assert all(p.grad.any() for p in network.parameters())
    assert network.state_dict()["middle.0.weight"].shape == (16, 3, 3, 3, 16)
    for clone in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert_agree(clone(network)(clone(x)).features, out.features)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast(spconv, real_device, mode):
    network = unet(spconv).to(real_device)
    with mode(), torch.autocast(real_device.type, torch.bfloat16):
        assert network(cloud(spconv, device=real_device)).features.dtype == torch.bfloat16


def test_an_empty_tensor_gives_gradients_of_zero(spconv):
    network = unet(spconv)
    out = network(spconv.SparseConvTensor(torch.ones(0, 3), torch.ones(0, 4).int(), [9, 8, 7], 1))
    out.features.sum().backward()
    assert out.features.shape == (0, 2)
    assert not any(p.grad.any() for p in network.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_indices_may_be_assigned_or_changed_in_place(spconv, mode):
    layer = summing(spconv.SubMConv1d(1, 1, 3, bias=False, indice_key="same"))
    with mode():
        x = layer(line(spconv, [0, 1, 3], [1.0, 2, 4]))
        assert x.features.flatten().tolist() == [3, 3, 4]
        x.indices[:, 1] *= 2
        assert layer(x).features.flatten().tolist() == [3, 3, 4]
        x = x.replace_feature(x.features[1:])
        x.indices = torch.tensor([[0, 4], [0, 5]], dtype=torch.int32)
        assert layer(x).features.flatten().tolist() == [7, 7]


def test_repeated_indices_are_an_error_that_names_the_way_out(spconv):
    with pytest.raises(ValueError, match=r"(?s)row 2, \(0, 0\), repeats row 0.*duplicates="):
        spconv.SubMConv1d(1, 1, 3)(line(spconv, [0, 1, 0], [1.0, 2, 5]))


@pytest.mark.parametrize(("how", "total"), [("mean", 5), ("sum", 8), ("max", 7), ("first", 3)])
def test_repeated_indices_keep_their_rows(library, how, total):
    spconv = library("spconv.pytorch", duplicates=how)
    x = line(spconv, [0, 1, 0], [1.0, 2, 5])
    down = summing(spconv.SparseConv1d(1, 1, 2, 2, bias=False, indice_key=0))
    up = summing(spconv.SparseInverseConv1d(1, 1, 2, 0, bias=False))
    for out in (summing(spconv.SubMConv1d(1, 1, 3, bias=False))(x), up(down(x))):
        assert out.features.flatten().tolist() == [total] * 3
        assert torch.equal(out.indices, x.indices)


def test_pools_and_tables(spconv):
    x = line(spconv, [0, 1, 3], [-1.0, -2, 4])
    assert spconv.SparseMaxPool1d(2)(x).features.flatten().tolist() == [0, 4]  # As in spconv.
    assert spconv.SparseAvgPool1d(2)(x).features.flatten().tolist() == [-1.5, 4]
    assert spconv.SparseGlobalMaxPool()(x).tolist() == [[4]]
    both = spconv.ConcatTable().add(spconv.Identity()).add(spconv.SparseReLU())
    assert spconv.JoinTable()(both(x)).features.tolist() == [[-1, 0], [-2, 0], [4, 4]]
    added = spconv.SparseSequential(both, spconv.AddTable(), spconv.ToDense())(x)
    assert added.tolist() == [[[-1, -2, 0, 8, 0, 0, 0, 0]]]


def test_the_voxeliser_fills_with_the_mean_and_drops_what_is_not_finite(spconv):
    points = torch.tensor([[0.25], [torch.nan], [0.75], [9]])
    found = spconv.utils.PointToVoxel([1], [0, 4], 1, 5, 3).generate_voxel_with_id(
        points, True, True
    )
    assert found[0].flatten().tolist() == [0.25, 0.75, 0.5]
    back = spconv.utils.gather_features_by_pc_voxel_id(torch.tensor([7]), found[3], -1)
    assert back.tolist() == [7, -1, 7, -1]


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda s, x: s.SubMConv3d(4, 6, 3, groups=4), ValueError, "groups that divide 4 and 6"),
        (lambda s, x: s.SubMConv3d(4, 4, 3, act_type=1), NotImplementedError, "activation"),
        (
            lambda s, x: s.SparseConv3d(4, 4, 3, record_voxel_count=True),
            NotImplementedError,
            "hook",
        ),
        (lambda s, x: s.SubMConv3d(4, 4, 2), ValueError, "odd kernel_size"),
        (lambda s, x: s.SparseInverseConv3d(3, 3, 2, "k")(x), ValueError, "same key"),
        (lambda s, x: s.SubMConv2d(3, 3, 3)(x), ValueError, "3d layer"),
        (lambda s, x: s.SubMConv3d(5, 3, 3)(x), ValueError, r"\[N, 5\]"),
        (lambda s, x: s.SparseConv3d(3, 3, 11)(x), ValueError, "output shape"),
        (lambda s, x: x + cloud(s), ValueError, "same indices"),
        (lambda s, x: line(s, [8], [1.0]).dense(), ValueError, "outside the shape"),
    ],
)
def test_errors(spconv, call, kind, words):
    with pytest.raises(kind, match=words):
        call(spconv, cloud(spconv))


@pytest.mark.parametrize(("kind", "wanted"), [("Conv", [3, 3, 4]), ("ConvTranspose", [2, 4, 8])])
def test_a_copy_can_still_be_inverted(spconv, kind, wanted):
    layer = summing(getattr(spconv, f"Sparse{kind}1d")(1, 1, 2, 2, bias=False, indice_key="k"))
    inverse = summing(spconv.SparseInverseConv1d(1, 1, 2, "k", bias=False))
    with torch.no_grad():
        there = layer(line(spconv, [0, 1, 3], [1.0, 2, 4]))
    for clone in (there, copy.deepcopy(there), pickle.loads(pickle.dumps(there))):
        assert inverse(clone).features.flatten().tolist() == wanted


def test_labels_in_a_shape_of_floats_can_be_made_dense(spconv):
    x = spconv.SparseConvTensor(torch.tensor([[7]]), torch.tensor([[0, 1]]), np.array([3.0]), 1)
    assert x.dense().tolist() == [[[0, 7, 0]]]


def test_its_batch_normalisation_can_be_synchronised(spconv):
    x, network = cloud(spconv), spconv.SparseSequential(spconv.SparseBatchNorm(3))
    expected = network(x).features
    assert isinstance(SyncBatchNorm.convert_sync_batchnorm(network)[0], spconv.SparseSyncBatchNorm)
    assert torch.equal(network(x).features, expected)
