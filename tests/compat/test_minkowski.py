import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

from tests.support.helpers import assert_agree

HYBRID_ROWS = [13, 12, 14, 10, 16, 9, 15, 11, 17, 4, 22, 3, 21, 5, 23, 1, 19, 7, 25, 0, 18, 6, 24]
HYBRID_ROWS += [2, 20, 8, 26]


def cloud(me, axes=3, device="cpu"):
    coords = me.utils.batched_coordinates(list(torch.randint(-6, 6, (2, 300, axes))))
    return me.SparseTensor(torch.randn(600, 3), coords, device=device)


def line(me, sites, values, **options):
    """Sites are x, or (batch, x)."""
    coords = torch.tensor([site if isinstance(site, tuple) else (0, site) for site in sites])
    return me.SparseTensor(torch.tensor(values).float()[:, None], coords.int(), **options)


def content(x):
    return {
        c[1] if c[0] == 0 else tuple(c): f
        for c, f in zip(x.C.tolist(), x.F[:, 0].tolist(), strict=True)
    }


def summing(layer):
    nn.init.ones_(layer.kernel)
    return layer


def unet(me):
    blocks = me.modules.resnet_block
    shortcut = me.MinkowskiConvolution(8, 8, 1, stride=2, dimension=3)
    return nn.Sequential(
        me.MinkowskiConvolution(3, 8, 5, dimension=3),
        me.MinkowskiInstanceNorm(8),
        blocks.BasicBlock(8, 8, dimension=3),
        blocks.Bottleneck(8, 2, stride=2, downsample=shortcut, dimension=3),
        me.MinkowskiConvolutionTranspose(8, 4, 2, 2, bias=True, dimension=3),
        me.MinkowskiPReLU(),
        me.MinkowskiLinear(4, 2),
    )


def test_a_network_trains_and_survives_copying(me, device):
    x, network = cloud(me, device=device), unet(me).to(device)
    out = network(x)
    assert me.cat(out, x).shape == (len(x), 5)
    out.F.square().sum().backward()
    assert all(p.grad.any() for p in network.parameters())
    for clone in (copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        assert_agree(clone(network)(clone(x)).F, out.F)


def test_the_keys_and_shapes_of_a_checkpoint(me):
    shapes = {key: list(value.shape) for key, value in unet(me).state_dict().items()}
    wanted = {
        "0.kernel": [125, 3, 8],
        "1.weight": [1, 8],
        "2.norm2.bn.running_var": [8],
        "3.conv1.kernel": [8, 2],
        "3.conv2.kernel": [27, 2, 2],
        "3.conv3.kernel": [2, 8],
        "3.downsample.kernel": [1, 8, 8],
        "4.bias": [1, 4],
        "5.module.weight": [1],
        "6.linear.weight": [2, 4],
    }
    assert wanted.items() <= shapes.items() and len(shapes) == 39


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_autocast(me, real_device, mode):
    network = unet(me).to(real_device)
    with mode(), torch.autocast(real_device.type, torch.bfloat16):
        assert network(cloud(me, device=real_device)).dtype == torch.bfloat16


def test_an_empty_tensor(me):
    out = unet(me)(me.SparseTensor(torch.ones(0, 3), torch.ones(0, 4).int()))
    assert out.shape == (0, 2) and out.decomposed_features == []


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_hybrid_is_the_cube_in_another_order(me04, stride, transposed):
    kind = me04.MinkowskiConvolutionTranspose if transposed else me04.MinkowskiConvolution
    region = {"region_type": me04.RegionType.HYBRID, "axis_types": [me04.RegionType.HYPERCUBE] * 3}
    generator = me04.KernelGenerator(3, stride, 1, **region, dimension=3)
    cube = kind(3, 4, 3, stride, dimension=3)
    hybrid = kind(3, 4, 3, stride, has_bias=False, kernel_generator=generator, dimension=3)
    hybrid.load_state_dict({"kernel": cube.kernel[HYBRID_ROWS]})
    x = me04.MinkowskiAvgPooling(2, 2, dimension=3)(cloud(me04))
    assert_agree(hybrid(x).F, cube(x).F)


def test_time_as_a_cross_axis(me04):
    kinds = [me04.RegionType.HYPERCUBE] * 3 + [me04.RegionType.HYPERCROSS]
    arguments = me04.RegionType.HYBRID, 4, 3, 2, 1, None, kinds, 4
    _, offsets, volume = me04.convert_region_type(*arguments)
    assert volume == 29 and offsets[-2:].tolist() == [[0, 0, 0, -2], [0, 0, 0, 2]]
    assert {member.value for member in me04.RegionType} == {0, 1, 2, 3}


def test_the_spellings_of_0_4(me04):
    x = me04.SparseTensor(feats=torch.ones(2, 1), coords=torch.tensor([[0, 2], [0, 4]])).to("cpu")
    y = me04.SparseTensor(x.feats * 2, coords_key=x.coords_key, coords_manager=x.coords_man)
    y += x
    assert content(me04.MinkowskiOps.cat(y, x)) == {2: 3, 4: 3}
    cells, low, _ = y.dense()
    assert cells.tolist() == [[[3, 0, 3]]] and low.tolist() == [[2]]
    assert me04.MinkowskiGlobalPooling(average=False, dimension=1)(y).F.tolist() == [[6]]


@pytest.mark.parametrize(("version", "wanted"), [("0.4", [0, 2]), ("0.5", [[[0], [-1]], [0, 2]])])
def test_the_versions_differ_in_return_index(library, version, wanted):
    quantize = library("MinkowskiEngine", minkowski_version=version).utils.sparse_quantize
    found = quantize(np.array([[0.2], [0.7], [-0.1]]), return_index=True)
    assert [part.tolist() for part in found] == wanted


def test_quantising_many_columns_and_unsigned_labels(me):
    points = np.array([[0] * 6, [0] * 5 + [1], [0] * 6])[::-1]
    coords, labels = me.utils.sparse_quantize(points, labels=np.array([1, 2, 3], np.uint8))
    assert coords.tolist() == [[0] * 6, [0] * 5 + [1]] and labels.tolist() == [-100, 2]


def test_collation_and_hashes(me):
    samples = [(np.array([[-0.5]]), np.ones((1, 2)), np.array([n])) for n in (4, 5, 6)]
    with pytest.warns(UserWarning, match="2 of 3"):
        coords, feats, labels = me.utils.SparseCollation(2)(samples)
    assert (coords.tolist(), feats.shape, labels.tolist()) == ([[0, -1], [1, -1]], (2, 2), [4, 5])
    assert me.utils.fnv_hash_vec(np.array([[97]])).tolist() == [0xAF63BD4C8601B7BE]
    assert me.utils.ravel_hash_vec(np.array([[-1, 5], [0, 7]])).tolist() == [0, 5]


@pytest.mark.parametrize(("mode", "fan"), [("fan_in", 27 * 16), ("fan_out", 27 * 64)])
def test_kaiming_counts_the_kernels_volume(me, mode, fan):
    kernel = me.utils.kaiming_normal_(nn.Parameter(torch.empty(27, 16, 64)), mode=mode)
    assert kernel.std().item() == pytest.approx((2 / fan) ** 0.5, rel=0.02)


@pytest.mark.parametrize(
    ("mode", "value"),
    [("RANDOM_SUBSAMPLE", 1), ("UNWEIGHTED_AVERAGE", 3), ("UNWEIGHTED_SUM", 6), ("MAX_POOL", 5)],
)
def test_duplicates(me, mode, value):
    x = line(me, [3, 4, 3], [1, 2, 5], quantization_mode=me.SparseTensorQuantizationMode[mode])
    assert content(x) == {3: value, 4: 2}
    assert x.slice(x).F.flatten().tolist() == [value, 2, value]


def test_a_field_goes_to_voxels_and_back(me, device):
    points = torch.tensor([[0, -0.5], [0, 0.25], [0, 0.75], [0, 1.5], [1, 0.5]])
    field = me.TensorField(torch.tensor([[1.0], [2], [4], [5], [7]]), points, device=device)
    x = me.MinkowskiReLU()(field).sparse()
    assert content(x) == {-1: 1, 0: 3, 1: 5, (1, 0): 7}
    coarse = me.MinkowskiSumPooling(2, 2, dimension=1)(x)
    assert coarse.cat_slice(field).F.tolist() == [[1, 1], [8, 2], [8, 4], [8, 5], [7, 7]]
    assert coarse.interpolate(field).F.flatten().tolist() == [6.25, 7, 5, 2, 5.25]
    assert me.MinkowskiGlobalMaxPooling()(field).F.tolist() == [[5], [7]]


def test_whole_clouds_when_a_batch_index_is_missing(me):
    x = line(me, [(2, 0), 0, 1], [5, 1, 3])
    mean = me.MinkowskiGlobalPooling()(x)
    assert content(mean) == {0: 2, (2, 0): 5}
    assert me.MinkowskiBroadcastAddition()(x, mean).F.flatten().tolist() == [10, 3, 5]
    assert me.MinkowskiBroadcastMultiplication()(x, mean).F.flatten().tolist() == [25, 2, 6]
    assert me.MinkowskiInstanceNorm(1)(x).F.flatten().tolist() == [0, -1, 1]
    assert [rows.tolist() for rows in x.decomposition_permutations] == [[1, 2], [], [0]]
    assert x.decomposed_coordinates[0].tolist() == [[0], [1]]


def test_generating_adding_and_pruning(me, device):
    x = line(me, [0, 1, 5], [1, 2, 4], device=device)
    coarse = summing(me.MinkowskiConvolution(1, 1, 2, 2, dimension=1)).to(device)(x)
    up = summing(me.MinkowskiGenerativeConvolutionTranspose(1, 1, 2, 2, dimension=1)).to(device)
    grown = up(coarse) + x
    assert content(grown) == {0: 4, 1: 5, 4: 4, 5: 8}
    manager = x.coordinate_manager
    truth, _ = manager.insert_and_map(torch.tensor([[0, 4], [0, 9]], device=device), string_id="t")
    (pairs,) = manager.kernel_map(
        grown.coordinate_map_key, truth, kernel_size=1, region_type=1
    ).values()
    keep = torch.zeros(4, dtype=torch.bool, device=device).index_fill(0, pairs[0].long(), True)
    assert content(me.MinkowskiPruning()(grown, keep)) == {4: 4}
    assert manager.get_coordinates(manager.stride(truth, 8)).tolist() == [[0, 0], [0, 8]]
    assert content(me.MinkowskiPoolingTranspose(2, 2, dimension=1)(coarse)) == {0: 3, 1: 3, 5: 4}


def test_other_ways_to_choose_the_sites(me):
    x = line(me, [0, 3], [1, 2])
    layer = summing(me.MinkowskiConvolution(1, 1, 3, expand_coordinates=True, dimension=1))
    assert content(layer(x)) == {-1: 1, 0: 1, 1: 1, 2: 2, 3: 2, 4: 2}
    assert content(layer(x, torch.tensor([[0, 2], [0, 7]]))) == {2: 2, 7: 0}
    coarse = line(me, [4], [1], tensor_stride=2)
    up = summing(me.MinkowskiConvolutionTranspose(1, 1, 2, 2, dimension=1))
    assert content(up(coarse)) == {4: 1, 5: 1}
    assert coarse.dense(min_coordinate=torch.IntTensor([2]))[0].tolist() == [[[0, 1]]]


def test_channelwise(me):
    x, layer = cloud(me), me.MinkowskiChannelwiseConvolution(3, 3, 2, dimension=3)
    full = me.MinkowskiConvolution(3, 3, 3, 2, dimension=3)
    full.load_state_dict({"kernel": layer.kernel.diag_embed()})
    assert_agree(layer(x).F, full(x).F)


def test_changing_the_coordinates_cannot_spoil_the_maps(me):
    x = line(me, [0, 1, 3], [1, 2, 4])
    x.C[:, 1] *= 5
    assert summing(me.MinkowskiConvolution(1, 1, 3, dimension=1))(x).F.flatten().tolist() == [
        3,
        3,
        4,
    ]


def test_functions_and_a_shared_manager(me):
    me.set_sparse_tensor_operation_mode(me.SparseTensorOperationMode.SHARE_COORDINATE_MANAGER)
    try:
        difference = line(me, [0, 1], [5, 1]) - line(me, [1, 2], [3, -4])
    finally:
        me.set_sparse_tensor_operation_mode(me.SparseTensorOperationMode(0))
        me.clear_global_coordinate_manager()
    assert content(me.MinkowskiFunctional.relu(difference)) == {0: 5, 1: 0, 2: 4}


def test_conversion_to_synchronised_normalisation_keeps_the_checkpoint(me):
    network = unet(me).eval()
    x, before = cloud(me), copy.deepcopy(network)
    network = me.MinkowskiSyncBatchNorm.convert_sync_batchnorm(network)
    assert isinstance(network[2].norm1, me.MinkowskiSyncBatchNorm)
    assert network.state_dict().keys() == before.state_dict().keys()
    assert_agree(network(x).F, before(x).F)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda me, x: me.MinkowskiConvolution(3, 3, 3), ValueError, "dimension=3"),
        (lambda me, x: me.MinkowskiConvolution(3, 3, 3, dimension=2)(x), ValueError, "dimension=3"),
        (lambda me, x: me.MinkowskiConvolution(3, 3, 3, groups=3), TypeError, "groups is not supp"),
        (lambda me, x: me.KernelGenerator(3, region_type=2), NotImplementedError, "offsets="),
        (lambda me, x: me.MinkowskiPoolingTranspose(2, 2, dimension=3)(x), ValueError, "multiple"),
        (lambda me, x: me.MinkowskiReLU()(x.F), TypeError, "found Tensor"),
        (lambda me, x: me.cat(x, me.MinkowskiMaxPooling(2, 2, dimension=3)(x)), ValueError, "key"),
        (lambda me, x: x + cloud(me), ValueError, "one coordinate manager"),
        (lambda me, x: x.dense(), ValueError, "min_coordinate"),
        (lambda me, x: line(me, [3], [1], tensor_stride=2), ValueError, "multiples"),
        (lambda me, x: me.utils.sparse_quantize(x.F / 0), ValueError, "finite"),
    ],
)
def test_errors(me, call, kind, words):
    with pytest.raises(kind, match=words):
        call(me, cloud(me))


def test_pooling_whose_size_is_its_stride_takes_whole_cells(me):
    x = line(me, range(6), [1, 2, 3, 4, 5, 6])
    pooled = me.MinkowskiSumPooling(3, 3, dimension=1)(x)
    assert content(pooled) == {0: 6, 3: 15}
    assert content(me.MinkowskiMaxPooling(2, 2, 2, dimension=1)(x)) == {0: 2, 2: 4, 4: 6}
    back = me.MinkowskiPoolingTranspose(3, 3, dimension=1)(pooled)
    assert back.F.flatten().tolist() == [6, 6, 6, 15, 15, 15]
    pairs = x.coords_man.kernel_map(x.coords_key, pooled.coords_key, 3, 3, is_pool=True)
    assert sorted(pairs[0].T.tolist()) == [[row, row // 3] for row in range(6)]


def test_each_tensor_has_its_own_coordinates(me):
    x = line(me, [0, 1], [1, 2])
    y = me.MinkowskiReLU()(x)
    y.C[:, 1] += 10
    assert (content(x), content(y)) == ({0: 1, 1: 2}, {10: 1, 11: 2})


def test_the_origin_changes_only_for_a_new_cloud(me):
    field, pool = (
        me.TensorField(torch.ones(2, 1), torch.zeros(2, 2)),
        me.MinkowskiGlobalSumPooling(),
    )
    assert me.cat(pool(field), pool(field.sparse())).F.tolist() == [[2, 1]]
    later = line(me, [(1, 0)], [5], coordinate_manager=field.coordinate_manager)
    assert pool(later).F.tolist() == [[0], [5]]


def test_the_order_and_results_of_0_4(me04):
    x = line(me04, [3, 4, 3], [1, 2, 5])
    assert x.slice(x).tolist() == [[1], [2], [1]]
    y = me04.SparseTensor(x.F, x.C + torch.tensor([0, 1]), None, x.coords_man)
    layer = summing(me04.MinkowskiConvolution(1, 1, 3, 1, 1, False, None, 1))
    assert content(layer(x, coords=y.coords_key)) == {4: 3, 5: 2}
    collated, _ = me04.utils.sparse_collate([np.array([[-0.5, -1.5]])], [np.ones((1, 1))])
    assert collated.tolist() == [[0, 0, -1]]


@pytest.mark.parametrize(("version", "wanted"), [("0.5", [2, 4]), ("0.4", [4, 0, 0])])
def test_only_0_4_puts_a_kernel_of_1_on_given_sites(library, version, wanted):
    me = library("MinkowskiEngine", minkowski_version=version)
    x = me.SparseTensor(torch.tensor([[1.0], [2]]), torch.tensor([[0, 0], [0, 1]]).int())
    layer = me.MinkowskiConvolution(1, 1, 1, dimension=1)
    nn.init.constant_(layer.kernel, 2)
    assert layer(x, torch.tensor([[0, 1], [0, 2], [0, 3]]).int()).F.flatten().tolist() == wanted
