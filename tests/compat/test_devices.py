"""The drop-ins with mixed devices, a default device, several streams, and their waits."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.sparse.networks import COORDS
from tests.support.streams import waits_in

pytestmark = pytest.mark.gpu


def features(device="cuda"):
    return torch.tensor([[1.0], [2.0], [4.0]], device=device)


def spconv_tensor(spconv, device="cuda", coords=COORDS):
    return spconv.SparseConvTensor(features(device), coords.int().to(device), [4, 4, 4], 1)


def with_bias_on_cpu(layer):
    for module in layer.cuda().modules():
        if getattr(module, "bias", None) is not None:
            module.bias = nn.Parameter(module.bias.cpu())
    return layer


def test_a_bias_on_the_cpu_is_named(me, spconv):
    ours, theirs = me.SparseTensor(features(), COORDS), spconv_tensor(spconv)
    for layer, x in [
        (me.MinkowskiConvolution(1, 1, 3, bias=True, dimension=3), ours),
        (me.MinkowskiChannelwiseConvolution(1, 3, bias=True, dimension=3), ours),
        (me.MinkowskiInstanceNorm(1), ours),
        (me.MinkowskiBatchNorm(1), ours),
        (me.MinkowskiLinear(1, 1), ours),
        (spconv.SubMConv3d(1, 1, 3), theirs),
        (spconv.SparseConv3d(1, 1, 1), theirs),
        (spconv.SparseBatchNorm(1), theirs),
        (spconv.SparseSequential(nn.BatchNorm1d(1)), theirs),
    ]:
        with pytest.raises(ValueError, match=r"features on cuda:0.* bias on cpu"):
            with_bias_on_cpu(layer)(x)


def test_inputs_on_two_devices_are_named(me, spconv):
    x, field = me.SparseTensor(features(), COORDS), me.TensorField(features("cpu"), COORDS)
    manager = {"coordinate_manager": x.coordinate_manager}
    same_sites = me.SparseTensor(
        features("cpu"), coordinate_map_key=x.coordinate_map_key, **manager
    )
    other_sites = me.SparseTensor(features("cpu"), COORDS * 2, **manager)
    for call in [
        lambda: x + same_sites,
        lambda: x + other_sites,
        lambda: me.cat(x, same_sites),
        lambda: x.slice(field),
        lambda: me.MinkowskiBroadcast()(x, me.MinkowskiGlobalPooling()(same_sites)),
        lambda: spconv_tensor(spconv) + spconv_tensor(spconv, "cpu"),
    ]:
        with pytest.raises(ValueError, match=r"on cuda:0, \w+ on cpu"):
            call()


@pytest.mark.parametrize("own", ["cpu", "cuda"])
def test_minkowski_under_a_default_device(me, own):
    low, high = torch.zeros(3).int(), torch.full([3], 3).int()
    with torch.device("cuda"):
        x = me.SparseTensor(features(own), COORDS)
        cells, least, stride = x.dense(min_coords=low, max_coords=high)
        sizes = me.convert_to_int_tensor(3, 3)
        offsets = me.convert_region_type(me.RegionType.HYBRID, 1, sizes, 1, 1, None, None, 3)[1]
    assert (cells.device.type, cells.shape, cells.sum()) == (own, (1, 1, 4, 4, 4), 7)
    assert {tensor.device.type for tensor in (least, stride, sizes, offsets)} == {"cpu"}


def test_the_voxeliser_for_arrays_needs_no_gpu_under_a_default_device(library):
    generator, points = library("spconv.utils").VoxelGeneratorV2, np.float32([[0.5, 1.5, 2.5]])
    found = {}
    with torch.device("cuda"):
        waits = waits_in(
            lambda: found.update(generator([1] * 3, [0, 0, 0, 4, 4, 4], 2).generate(points))
        )
    assert (waits, found["coordinates"].tolist()) == (0, [[2, 1, 0]])


def test_minkowskis_caches_cross_streams(me, simulated):
    builder, user = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(builder):
        field = me.TensorField(features(), COORDS)
        x = me.MinkowskiSumPooling(2, 2, dimension=3)(field.sparse())
        cached = [field.C, x._sites.coords, *x.coordinate_manager._given, x.C]
    with torch.cuda.stream(user):
        assert x.C is cached[-1] and simulated.is_ordered_after(user, builder)
        me.MinkowskiGlobalSumPooling()(x.slice(field))
    assert all(user.cuda_stream in simulated.streams_keeping(tensor) for tensor in cached)


def test_spconvs_caches_cross_streams(library, simulated):
    spconv = library("spconv.pytorch", duplicates="first")
    builder, user = torch.cuda.Stream(), torch.cuda.Stream()
    down = spconv.SparseConv3d(1, 1, 2, 2, indice_key="down").cuda()
    up = spconv.SparseInverseConv3d(1, 1, 2, indice_key="down").cuda()
    with torch.cuda.stream(builder):
        x = spconv_tensor(spconv, coords=COORDS[[0, 2, 0]])
        coarse = down(x)
        cached = [x.indices, x._level.rows, coarse.indices]
    with torch.cuda.stream(user):
        up(coarse)
    assert all(user.cuda_stream in simulated.streams_keeping(tensor) for tensor in cached)


def test_merging_repeated_indices_does_not_wait_in_each_layer(library):
    spconv = library("spconv.pytorch", duplicates="first")
    x, layer = spconv_tensor(spconv, coords=COORDS[[0, 2, 0]]), spconv.SubMConv3d(1, 1, 3).cuda()
    assert x.dense().sum() == 1 + 2
    assert waits_in(layer, x) == 0


def test_minkowskis_waits(me):
    x, queries = me.SparseTensor(features(), COORDS), COORDS.float().cuda()
    assert waits_in(x.features_at_coordinates, queries) == 1  # The check of the queries.
    # Three checks of the coordinates, the extent, and the number of clouds.
    assert waits_in(x.dense) == 5
    # The check of the points, and the number of voxels.
    options = {"labels": queries[:, 1].long(), "quantization_size": [2, 2, 2], "device": "cuda"}
    assert waits_in(lambda: me.utils.sparse_quantize(queries[:, 1:], **options)) == 2


def test_the_voxelisers_waits(library):
    voxeliser = library("spconv.pytorch.utils").PointToVoxel([1] * 3, [0, 0, 0, 4, 4, 4], 3, 99, 2)
    # The numbers of points in range, of voxels, and of points that fit in theirs.
    assert waits_in(voxeliser, torch.rand(20, 3, device="cuda") * 4) == 3


def test_grnets_waits(library):
    clouds = torch.rand(2, 2, 9, 3, device="cuda")
    # The size of the box, to check it and to allocate it.
    assert waits_in(library("extensions.gridding_loss").GriddingDistance(4), *clouds) == 2
    assert waits_in(library("extensions.chamfer_dist").ChamferDistance(True), *clouds) == 1
