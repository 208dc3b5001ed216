"""MinkowskiEngine's row maps, interpolation and autograd functions."""

import pytest
import torch

from tests.compat.test_minkowski import cloud, content, line, summing
from tests.support.helpers import assert_agree


def lists(tensors):
    return [part.tolist() for part in tensors]


def field_of(me, points, values, device="cpu"):
    coords = torch.tensor([[0, point] for point in points])
    return me.TensorField(torch.tensor(values).float()[:, None], coords, device=device)


def test_row_maps(me, device):
    x = line(me, [(2, 5), -1, 0, 1], [1, 2, 3, 4], device=device)
    manager, key = x.coordinate_manager, x.coordinate_map_key
    assert lists(manager.stride_map(key, manager.stride(key, 2))) == [[0, 1, 2, 3], [0, 1, 2, 2]]
    indices, rows = manager.origin_map(key)
    assert indices.tolist() == [0, 2]
    assert lists(rows) == lists(x._batchwise_row_indices) == [[1, 2, 3], [], [0]]
    some, _ = manager.insert_and_map(torch.tensor([[0, 0], [0, 8]], device=device), 2, "some")
    assert lists(manager.stride_map(key, some)) == [[2, 3], [0, 0]]
    union = me.CoordinateMapKey(2)
    assert manager.union_map([key, some], union)[1].tolist() == [[0, 1], [2, 4]]
    assert manager.size(union) == 5
    assert manager.kernel_map(1, 2, kernel_size=1)[0].tolist() == [[2], [2]]


@pytest.mark.parametrize(
    ("mode", "value"),
    [("RANDOM_SUBSAMPLE", 1), ("UNWEIGHTED_AVERAGE", 3), ("UNWEIGHTED_SUM", 6), ("MAX_POOL", 5)],
)
def test_a_field_goes_onto_existing_sites(me, real_device, mode, value):
    field = field_of(me, [9.5, 0.5, -0.5, 1.5], [7, 1, 2, 5], real_device)
    manager = field.coordinate_manager
    key, _ = manager.insert_and_map(torch.tensor([[0, 4], [0, -2], [0, 0]]).to(real_device), 2)
    pairs = manager.field_to_sparse_map(field.coordinate_field_map_key, key)
    assert lists(pairs) == [[2, 1, 2], [1, 2, 3]]
    x = field.sparse(
        coordinate_map_key=key, quantization_mode=me.SparseTensorQuantizationMode[mode]
    )
    assert content(x) == {4: 0, -2: 2, 0: value} and x.coordinate_map_key == key


def test_interpolation_lists_its_weights(me, device):
    x = line(me, [0, 2], [4, 8], tensor_stride=2, device=device, requires_grad=True)
    points = torch.tensor([[0, 0.5], [0, 3], [0, -7]], device=device)
    features, pairs, weights = me.MinkowskiInterpolation(True, True)(x, points)
    assert features.tolist() == me.MinkowskiInterpolation()(x, points).tolist() == [[5], [4], [0]]
    assert lists(pairs) == [[0, 1, 1], [0, 1, 0]] and weights.tolist() == [0.75, 0.5, 0.25]
    assert torch.autograd.grad(features.sum(), x.F)[0].tolist() == [[0.75], [0.75]]


def test_splatting_is_the_transpose_of_interpolation(me, device):
    assert content(field_of(me, [-0.25, 0.5], [4, 2], device).splat()) == {-1: 1, 0: 4, 1: 1}
    points = torch.cat([torch.randint(2, (30, 1)), torch.randn(30, 3)], 1)
    field = me.TensorField(torch.randn(30, 2), points, requires_grad=True, device=device)
    x = field.splat()
    (gradient,) = torch.autograd.grad(x.F.square().sum() / 2, field.F)
    assert_agree(gradient, x.interpolate(field).F)


def test_sparse_matrices(me, device):
    rows, cols = torch.tensor([[2, 0, 2], [0, 1, 1]], device=device).int()
    values = torch.tensor([1.0, 2, 3], device=device)
    dense = torch.tensor([[-1.0], [-5]], device=device, requires_grad=True)
    results = [
        me.spmm(rows, cols, values, (3, 2), dense),
        me.MinkowskiSPMMFunction().apply(rows, cols, values, (3, 2), dense),
        me.MinkowskiSPMMAverageFunction.apply(rows, cols, (3, 2), dense),
        me.MinkowskiDirectMaxPoolingFunction.apply(cols, rows, dense, 3),
    ]
    assert torch.cat(results, 1).T.tolist() == [[-10, 0, -16]] * 2 + [[-5, 0, -3], [-5, 0, -1]]
    gradients = [torch.autograd.grad(out.sum(), dense)[0][:, 0] for out in results]
    assert lists(gradients) == [[1, 5], [1, 5], [0.5, 1.5], [1, 1]]
    none = me.MinkowskiDirectMaxPoolingFunction.apply(cols[:0], rows[:0], dense[:0], 0)
    assert none.shape == (0, 1)


@pytest.mark.parametrize(
    ("layer", "function"),
    [
        ("Convolution", "Convolution"),
        ("ConvolutionTranspose", "ConvolutionTranspose"),
        ("GenerativeConvolutionTranspose", "ConvolutionTranspose"),
        ("MaxPooling", "LocalPooling"),
        ("AvgPooling", "LocalPooling"),
        ("SumPooling", "LocalPooling"),
        ("PoolingTranspose", "LocalPoolingTranspose"),
    ],
)
def test_a_function_computes_what_its_layer_does(me, real_device, layer, function):
    x = me.MinkowskiSumPooling(2, 2, dimension=3)(cloud(me, device=real_device)).requires_grad_()
    channels = (3, 2) if "Convolution" in layer else ()
    layer = getattr(me, f"Minkowski{layer}")(*channels, 3, 2, dimension=3).to(real_device)
    if channels:
        settings = layer.kernel, layer.kernel_generator, layer.convolution_mode
    else:
        settings = layer.pooling_mode, layer.kernel_generator
    wanted, blank, manager = layer(x), me.CoordinateMapKey(4), x.coordinate_manager
    for key in (wanted.coordinate_map_key, None, blank):
        apply = getattr(me, f"Minkowski{function}Function")().apply
        found = apply(x.F, *settings, x.coordinate_map_key, key, manager)
        assert_agree(found, wanted.F)
    assert manager.get_coordinates(blank).equal(wanted.C)
    assert_agree(*(torch.autograd.grad(out.square().sum(), x.F)[0] for out in (found, wanted.F)))


def test_the_functions_of_whole_clouds(me, real_device):
    x = line(me, [0, 1, (1, 0)], [1, 3, 5], device=real_device)
    key, origin, manager = x.coordinate_map_key, me.CoordinateMapKey(2), x.coordinate_manager
    mode = me.MinkowskiGlobalMaxPooling().pooling_mode
    largest = me.MinkowskiGlobalPoolingFunction.apply(x.F, mode, key, origin, manager)
    assert largest.tolist() == me.MinkowskiGlobalPooling(mode)(x).F.tolist() == [[3], [5]]
    times = me.MinkowskiBroadcastMultiplication().operation_type
    scaled = me.MinkowskiBroadcastFunction.apply(x.F, largest, times, key, origin, manager)
    assert scaled.tolist() == [[3], [9], [25]]
    assert me.MinkowskiInstanceNormFunction.apply(x.F, key, None, manager).tolist() == [
        [-1],
        [1],
        [0],
    ]


def test_the_functions_that_make_sites(library, me):
    x = line(me, [0, 1], [1, 2])
    key, manager = x.coordinate_map_key, x.coordinate_manager
    kept, union = (library("MinkowskiSparseTensor")._get_coordinate_map_key(x) for _ in range(2))
    pruned = me.MinkowskiPruningFunction.apply(x.F, x.F[:, 0] > 1, key, kept, manager)
    summed = me.MinkowskiUnionFunction.apply([kept, key], union, manager, pruned, x.F)
    assert content(me.SparseTensor(summed, None, 1, union, manager)) == {0: 1, 1: 4}
    with pytest.raises(ValueError, match=r"CoordinateMapKey\(2\)"):
        me.MinkowskiPruningFunction.apply(x.F, x.F[:, 0] < 2, key, kept, manager)


def test_a_convolution_overrules_its_generators_expansion(me):
    generator = me.KernelGenerator(3, expand_coordinates=True, dimension=1)
    layer = summing(me.MinkowskiConvolution(1, 1, kernel_generator=generator, dimension=1))
    assert content(layer(line(me, [0], [1]))) == {0: 1} and not generator.expand_coordinates


ROWS = torch.tensor([0, 1])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda me, x: me.spmm(ROWS, ROWS - 1, ROWS, (2, 2), x.F), "input rows .* 0 to 1"),
        (lambda me, x: me.spmm(ROWS + 1, ROWS, ROWS, (2, 2), x.F), "output rows .* 0 to 1"),
        (lambda me, x: me.spmm(ROWS, ROWS, ROWS, (2, 3), x.F), "shape"),
        (lambda me, x: me.MinkowskiGlobalPooling(me.PoolingMode.LOCAL_MAX_POOLING), "GLOBAL"),
        (lambda me, x: x.coordinate_map_key.set_key([2], ""), "expected a blank key"),
        (lambda me, x: me.CoordinateMapKey(2).get_key(), "found a blank one"),
        (lambda me, x: x.coords_man.get_coordinate_field(x.coords_key), "one of its fields"),
    ],
)
def test_errors(me, call, words):
    with pytest.raises(ValueError, match=words):
        call(me, line(me, [0, 1], [1, 2]))
