"""spconv 1.2. The expected values come from torch's dense layers, or are worked out by hand."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import gridkit
from tests.compat.test_spconv import cloud, line, summing
from tests.support.helpers import assert_agree


@pytest.fixture
def spconv(library):
    return library("spconv", spconv_version="1.2")


def at_sites(cells, x):
    return cells.movedim(1, -1)[tuple(x.indices.cpu().long().T)]


def unet(spconv):
    return spconv.SparseSequential(
        spconv.SubMConv3d(3, 4, (1, 3, 3), indice_key="fine", use_hash=True),
        spconv.SparseConv3d(4, 4, 3, 2, 1, indice_key="down", algo=spconv.ConvAlgo.Batch),
        nn.Tanh(),
        spconv.SparseInverseConv3d(4, 4, 3, "down"),
        spconv.SubMConv3d(4, 4, 3, indice_key="fine"),
        spconv.SubMConv3d(4, 2, 1),
    )


def test_the_weight_has_the_channels_last(spconv, device):
    x = cloud(spconv, device=device)
    down = spconv.SparseConv3d(3, 4, (3, 2, 1), 2, (1, 0, 0), bias=False).to(device)
    up = spconv.SparseConvTranspose3d(3, 4, 2, 2, bias=False).to(device)
    assert down.weight.shape == (3, 2, 1, 3, 4)
    cells, weight = x.dense().cpu(), down.weight.permute(4, 3, 0, 1, 2).cpu()
    assert_agree(down(x).dense(), functional.conv3d(cells, weight, None, 2, (1, 0, 0)))
    weight = up.weight.permute(3, 4, 0, 1, 2).cpu()
    assert_agree(up(x).dense(), functional.conv_transpose3d(cells, weight, None, 2))


@pytest.mark.parametrize("size", [(3, 1, 3), (3, 3, 3)])
def test_a_shared_key_gives_the_first_layers_window(spconv, device, size):
    x = cloud(spconv, device=device)
    spconv.SubMConv3d(3, 3, (1, 3, 3), indice_key="k").to(device)(x)  # Its input gets the key too.
    layer = spconv.SubMConv3d(3, 4, size, bias=False, indice_key="k").to(device)
    weight = layer.weight.detach().cpu().clone().requires_grad_()
    as_first = weight.flatten(0, 2)[:9].view(1, 3, 3, 3, 4).permute(4, 3, 0, 1, 2)
    wanted = at_sites(functional.conv3d(x.dense().cpu(), as_first, padding=(0, 1, 1)), x)
    found = layer(x).features
    assert_agree(found, wanted)
    found.square().sum().backward()
    wanted.square().sum().backward()
    assert_agree(layer.weight.grad, weight.grad)


def test_a_shared_key_gives_the_first_layers_output_sites(spconv):
    x = line(spconv, [0, 1, 3], [1.0, 2, 4])
    spconv.SparseConv1d(1, 1, 2, 2, indice_key="k")(x)
    out = summing(spconv.SparseConv1d(1, 1, 2, 1, bias=False, indice_key="k"))(x)
    assert out.dense().tolist() == [[[3, 4, 0, 0, 0, 0, 0]]]


def test_a_dilated_submanifold_window_is_off_centre(spconv):
    layer = spconv.SubMConv1d(1, 1, 3, dilation=2, bias=False)
    layer.weight.data = torch.tensor([1.0, 10, 100]).view(3, 1, 1)
    # The offsets are -1, 0 and 3.
    out = layer(line(spconv, [0, 1, 2, 3], [1.0, 2, 3, 4]))
    assert out.features.flatten().tolist() == [410, 21, 32, 43]


def test_a_kernel_of_one_ignores_its_stride(spconv):
    x, layer = cloud(spconv), spconv.SparseConv3d(3, 4, 1, stride=2, padding=1)
    out = layer(x)
    assert out.indices is x.indices and out.spatial_shape == [9, 8, 7]
    assert_agree(out.features, x.features @ layer.weight[0, 0, 0] + layer.bias)


def test_an_inverse_layer_returns_to_the_rows_of_its_key(library):
    spconv = library("spconv", spconv_version="1.2", duplicates="sum")
    down = summing(spconv.SparseConv1d(1, 1, 2, 2, bias=False, indice_key="k"))
    up = spconv.SparseInverseConv1d(1, 1, 2, "k", bias=False)
    up.weight.data = torch.tensor([1.0, 10]).view(2, 1, 1)
    x = line(spconv, [3, 0, 1, 0], [4.0, 1, 2, 5])
    out = up(down(x))
    assert out.features.flatten().tolist() == [40, 8, 80, 8] and torch.equal(out.indices, x.indices)


def test_the_maximum_starts_from_zero(spconv):
    out = spconv.SparseMaxPool1d(2)(line(spconv, [0, 1, 3], [-1.0, -2, 4]))
    assert out.features.flatten().tolist() == [0, 4]


def test_a_sequence_writes_to_the_tensor_that_it_is_given(spconv):
    x = line(spconv, [0, 1], [-1.0, 2])
    layers = spconv.SparseSequential(nn.ReLU(), spconv.SubMConv1d(1, 1, 3))
    layers(x)
    assert x.features.flatten().tolist() == [0, 2] and layers.sparity_dict == {"1": 0.25}


def test_an_entry_is_spconvs_tuple(spconv):
    x = line(spconv, [0, 1, 3], [1.0, 2, 4])
    out = spconv.SubMConv1d(1, 1, 3, indice_key="k")(x)
    out_indices, indices, pairs, counts, shape = x.find_indice_pair("k")
    assert out.indice_dict is x.indice_dict and out_indices is indices is x.indice_dict["k"][1]
    assert pairs[0].tolist() == [[0, -1, -1], [0, 1, 2], [1, -1, -1]]
    assert pairs[1].tolist() == [[1, -1, -1], [0, 1, 2], [0, -1, -1]]
    assert (counts.tolist(), shape) == ([1, 3, 1], [8])
    alone = spconv.ops.get_indice_pairs(x.indices, 1, [8], subm=True)
    assert all(map(torch.equal, alone, (out_indices, pairs, counts)))


def test_a_network_trains_and_survives_copying(spconv, device):
    x, network = cloud(spconv, device=device), unet(spconv).to(device)
    out = network(x)
    out.features.square().sum().backward()
    assert all(p.grad.any() for p in network.parameters())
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
    assert out.features.shape == (0, 2) and out.indice_dict["down"][2].shape == (2, 27, 0)
    assert not any(p.grad.any() for p in network.parameters())


@pytest.mark.parametrize(
    ("first", "size", "words"),
    [
        (lambda s: s.SubMConv3d(3, 3, 3, indice_key="k"), (1, 3, 3), "as large as"),
        (lambda s: s.SparseConv3d(3, 3, 3, 2, indice_key="k"), 3, "rows"),
    ],
)
def test_a_key_whose_pairs_do_not_fit_is_an_error(spconv, first, size, words):
    x = first(spconv)(cloud(spconv))
    with pytest.raises(ValueError, match=f"(?s){words}.*its own key"):
        spconv.SubMConv3d(3, 3, size, indice_key="k")(x)
    assert spconv.SubMConv3d(3, 3, size, indice_key="own")(x).indices is x.indices
    with pytest.raises(ValueError, match="same key"):
        spconv.SparseInverseConv3d(3, 3, 3, "unknown")(x)


def test_programs_that_probe_find_version_1(library, spconv):
    with pytest.raises(ImportError, match='spconv_version="2"'):
        library("spconv.pytorch")
    with pytest.raises(gridkit.GridkitError, match=r"already imported as 1\.2"):
        library("spconv", spconv_version=2)
    assert isinstance(spconv.SubMConv2d(1, 1, 3), library("spconv.conv").SparseConvolution)


@pytest.mark.parametrize(
    "statement",
    [
        "import spconv; spconv.SubMConv3d",
        "from spconv.modules import SparseModule",
        "import spconv; spconv.utils.VoxelGenerator",
    ],
)
def test_version_2_names_the_option_for_a_program_of_version_1(library, statement):
    library("spconv")
    with pytest.raises((AttributeError, ImportError), match=r'spconv_version="1\.2"'):
        exec(statement)


def test_the_voxel_generators(spconv):
    points = np.array([[2.5, 0.5, 0.25], [0.5, 0.5, 0.5], [2.5, 0.5, 0.75], [9, 0, 0]], np.float32)
    grid = [1, 1, 1], [0, 0, 0, 4, 2, 1], 3, 5
    voxels, coordinates, counts = spconv.utils.VoxelGenerator(*grid).generate(points)
    assert voxels[..., 2].tolist() == [[0.25, 0.75, 0], [0.5, 0, 0]]
    assert (coordinates.tolist(), counts.tolist()) == ([[0, 0, 2], [0, 0, 0]], [2, 1])
    padded = spconv.utils.VoxelGeneratorV2(*grid).generate_multi_gpu(points)
    assert padded["voxel_num"] == 2
    assert padded["voxel_point_mask"].sum((1, 2)).tolist() == [2, 1, 0, 0, 0]
    # Only the first voxel's points span a height, and the second is two blocks from it.
    for size, kept in [(3, 1), (5, 2)]:
        filtering = spconv.utils.VoxelGeneratorV2(*grid, False, True, 1, size)
        assert filtering.generate(points)["coordinates"].tolist() == coordinates[:kept].tolist()
    found = spconv.utils.points_to_voxel(points, *grid[:2], None, 3, 5, True, False)
    assert found["voxels"][:3, :, 2].tolist() == [[0.25, 0.75, 0.5], [0.5] * 3, [0] * 3]


def test_the_overlaps_of_boxes(spconv):
    square = np.array([[-1.0, -1], [-1, 1], [1, 1], [1, -1]])
    turned = square @ np.array([[1, 1], [-1, 1]]) / np.sqrt(2)
    boxes, near = np.stack([square, turned[::-1], square + 1, turned + 7]), np.ones((4, 4))
    octagon = 8 * (np.sqrt(2) - 1)
    areas = spconv.utils.rbbox_intersection(boxes[:1], boxes, near[:1], 0)
    np.testing.assert_allclose(areas, [[4, octagon, 1, 0]])
    overlaps = spconv.utils.rbbox_iou(boxes[:1], boxes, np.array([[0.0, 1, 1, 1]]), 0)
    np.testing.assert_allclose(overlaps, [[0, octagon / (8 - octagon), 1 / 7, 0]])
    for threshold, kept in [(0.5, [1, 2, 3]), (0, [1, 3])]:
        order = np.array([1, 0, 2, 3])
        assert spconv.utils.rotate_non_max_suppression_cpu(boxes, order, near, threshold) == kept

    upright, kept = np.array([[0.0, 0, 2, 2, 0.9], [1, 1, 3, 3, 0.8]]), np.full(2, -1)
    assert spconv.utils.non_max_suppression_cpu(upright, np.array([1, 0]), 0.2, 0) == [1, 0]
    assert spconv.utils.non_max_suppression(upright, kept, 0.2, 0) == 1  # As pixels, 4 of 14.
    assert kept.tolist() == [0, -1]
    with pytest.raises(ValueError, match=r"corners of shape \[2, 4, 2\]"):
        spconv.utils.rbbox_iou(upright, boxes, near[:2], 0)
