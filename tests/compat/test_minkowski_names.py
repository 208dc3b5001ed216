"""MinkowskiEngine's files as modules, its dense conversions, and its ways of joining tensors."""

import pickle

import numpy as np
import pytest
import torch
from torch import nn

from gridkit.compat._libraries import MINKOWSKI_FILES
from tests.compat.test_minkowski import cloud, content, line, summing
from tests.support.helpers import assert_agree


def test_each_file_is_a_module_in_the_package_and_at_the_top(library, me):
    for name in set(MINKOWSKI_FILES) - {"MinkowskiFunctional"}:
        assert library(name).SparseTensor is me.SparseTensor
        assert library(f"MinkowskiEngine.{name}").KernelGenerator is me.KernelGenerator
    assert library("MinkowskiFunctional").relu is me.MinkowskiFunctional.relu
    assert library("MinkowskiEngineBackend._C").PoolingMode is me.PoolingMode
    assert library("MinkowskiEngine.utils.init").kaiming_normal_ is me.utils.kaiming_normal_


@pytest.mark.parametrize("name", ["Convolution", "Interpolation", "Network", "Pruning", "Union"])
def test_a_file_does_not_replace_the_class_of_its_name(library, name):
    name = f"Minkowski{name}"
    kind = getattr(library(f"MinkowskiEngine.{name}"), name)
    assert getattr(library("MinkowskiEngine"), name) is kind and issubclass(kind, nn.Module)


def test_importing_all_of_a_file_leaves_sum_alone(me):
    names = {}
    exec("from MinkowskiOps import *", names)
    assert "cat" in names and "sum" not in names


def test_a_programs_own_activation(library, me):
    class Mish(library("MinkowskiNonlinearity").MinkowskiNonlinearityBase):
        MODULE = nn.Mish

    x = cloud(me)
    assert_agree(Mish()(x).F, nn.functional.mish(x.F))


@pytest.mark.parametrize("version", ["0.4", "0.5"])
@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_column_of_labels_comes_back_flat(library, version, kind):
    quantize = library("MinkowskiEngine", minkowski_version=version).utils.sparse_quantize
    points, labels = kind([[0.1], [0.2], [1.5]]), kind([[1], [2], [3]])
    assert quantize(points, labels=labels)[1].tolist() == [-100, 3]
    assert quantize(points[:0], labels=labels[:0])[1].shape == (0,)


def test_the_lower_quantisers(library, me):
    backend, cells = library("MinkowskiEngineBackend._C"), torch.tensor([[0, 5], [0, 5], [0, 1]])
    maps = [[0, 2], [0, 0, 1]]
    assert [part.tolist() for part in me.utils.unique_coordinate_map(cells)] == maps
    assert [part.tolist() for part in backend.quantize_th(cells)] == maps
    found = backend.quantize_label_np(cells.numpy(), np.array([1, 2, 3]), -1)
    assert [part.tolist() for part in found] == [*maps, [-1, 3]]


def test_to_sparse_and_back(me, device):
    grid = torch.tensor([[[0.0, 1, 0], [0, -1, 2]], [[0, 0, 0], [0, 0, 0]]], device=device)
    x = me.to_sparse(grid.requires_grad_())
    assert x.C.tolist() == [[0, 1], [0, 2]] and x.F.tolist() == [[1, -1], [0, 2]]
    assert me.to_sparse(grid.mT, format="BXC").F.equal(x.F)
    back = me.MinkowskiToDenseTensor(grid.shape)(x)
    assert back.equal(grid)
    assert torch.autograd.grad(back.sum(), grid)[0].sum(1).tolist() == [[0, 2, 2], [0, 0, 0]]
    assert me.MinkowskiToDenseTensor(grid.shape)(me.to_sparse(grid * 0)).equal(grid * 0)


def test_which_conversions_keep_the_zeros(me, real_device):
    grid = torch.tensor([[[[0.0, 1], [2, 0]]]], device=real_device)
    cells = me.dense_coordinates(grid.shape)
    assert cells.tolist() == [[0, 0, 0], [0, 0, 1], [0, 1, 0], [0, 1, 1]]
    everything = me.to_sparse_all(grid)
    assert everything.C.cpu().equal(cells) and everything.F.equal(grid.view(4, 1))
    layers = [me.MinkowskiToSparseTensor(*given) for given in [(), (False, cells), (True, cells)]]
    assert [len(layer(grid)) for layer in layers] == [4, 4, 2]
    with pytest.warns(UserWarning, match="no effect"):
        me.to_sparse(grid, coordinates=cells)


def test_a_union_has_the_finest_stride(me, device):
    a = line(me, [0, 1], [1, 2], device=device, requires_grad=True)
    shared = {"coordinate_manager": a.coordinate_manager, "device": device}
    b, c = line(me, [1, 4], [4, 8], **shared), line(me, [4, 6], [16, 32], tensor_stride=2, **shared)
    out = me.MinkowskiUnion()(c, a, b, line(me, [(0, 0)], [0], **shared))
    assert content(out) == {0: 1, 1: 6, 4: 24, 6: 32} and out.tensor_stride == [1]
    assert torch.autograd.grad(out.F.square().sum(), a.F)[0].tolist() == [[2], [12]]


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("Cat", [[1, 3], [2, 3]]),
        ("Sum", [[4], [5]]),
        ("Mean", [[2], [2.5]]),
        ("Var", [[1], [0.25]]),
    ],
)
def test_stacks(me, name, rows):
    stack = getattr(me, f"MinkowskiStack{name}")(
        nn.Identity(), me.MinkowskiSumPooling(3, dimension=1)
    )
    assert stack(line(me, [0, 1], [1, 2])).F.tolist() == rows


def test_small_layers(me):
    x, waves = line(me, [0, 1], [0, 2e-3]), me.MinkowskiSinusoidal(1, 3)
    assert_agree(waves(x).F, (x.F * waves.kernel + waves.bias).sin() * waves.coef)
    stable = me.MinkowskiStableInstanceNorm(1)(x).F
    assert_agree(stable, torch.tensor([[-1.0], [1]]) / 2**0.5)  # The variance equals its epsilon.
    depthwise = summing(me.MinkowskiDepthwiseConvolution(1, 3, dimension=1))
    assert depthwise.kernel.shape == (3, 1) and depthwise(x).F.equal(x.F[[1, 1]])


def new_layers(me):
    convolve = me.MinkowskiConvolution(3, 3, 3, dimension=3)
    return nn.Sequential(
        me.MinkowskiToSparseTensor(),
        me.MinkowskiStackSum(convolve, me.MinkowskiSinusoidal(3, 3)),
        me.MinkowskiStackVar(convolve, me.MinkowskiStableInstanceNorm(3)),
        convolve,
    )


@pytest.mark.parametrize("points", [0, 50])
def test_a_network_from_a_field_under_autocast(me, real_device, points):
    coords = nn.functional.pad(torch.rand(points, 3) * 4, (1, 0)).to(real_device)
    field = me.TensorField(torch.randn(points, 3), coords, device=real_device)
    network = pickle.loads(pickle.dumps(new_layers(me))).to(real_device)
    with torch.autocast(real_device.type, torch.bfloat16):
        out = network(field)
        again = out.slice(field)
        both = me.MinkowskiUnion()(again.splat(), again.sparse(1, out.coordinate_map_key))
        features, _ = me.MinkowskiInterpolation(return_weights=True)(both, coords)
    assert features.shape == (points, 3) and features.dtype == torch.bfloat16
    features.sum().backward()
    assert all(p.grad.any() == (points > 0) for p in network.parameters())


def test_a_pruned_tensor_meets_a_skip_connection(me):
    skip = line(me, [0, 1, 4], [1, 2, 4])
    pruned = me.MinkowskiPruning()(skip, torch.tensor([False, True, True]))
    assert content(pruned + skip) == {0: 1, 1: 4, 4: 8}
    for join in (me.cat, me.sum, type(skip).__iadd__):
        with pytest.raises(ValueError, match=r"MinkowskiSumPooling\(1, dimension=1\)\(b, a\)"):
            join(pruned, skip)
    onto = me.MinkowskiSumPooling(1, dimension=1)
    assert me.cat(pruned, onto(skip, pruned)).F.tolist() == [[2, 2], [4, 4]]
    assert me.cat(skip, onto(pruned, skip)).F.tolist() == [[1, 0], [2, 2], [4, 4]]


def test_a_transposed_layer_returns_to_the_sites_before_pruning(me):
    skip, down = line(me, [0, 1, 4], [1, 2, 4]), me.MinkowskiSumPooling(2, 2, dimension=1)
    up = summing(me.MinkowskiConvolutionTranspose(1, 1, 2, 2, dimension=1))
    pruned = me.MinkowskiPruning()(skip, torch.tensor([False, True, True]))
    assert me.cat(up(down(pruned)), skip).F.tolist() == [[2, 1], [2, 2], [4, 4]]
    assert me.cat(up(down(pruned), pruned), pruned).F.tolist() == [[2, 2], [4, 4]]


def test_striding_finds_the_first_pruned_level_as_in_minkowski_engine(me):
    x, down = line(me, [0, 4], [1, 2]), me.MinkowskiSumPooling(2, 2, dimension=1)
    me.MinkowskiPruning()(down(x), torch.tensor([True, False]))
    pruned = me.MinkowskiPruning()(x, torch.tensor([True, True]))
    assert content(down(pruned)) == {0: 1}
    own = x.coordinate_manager.stride(pruned.coordinate_map_key, 2, "own")
    assert content(down(pruned, own)) == {0: 1, 4: 2}


def test_a_strided_union_never_finds_another_unions_sites(me):
    a, down = line(me, [0], [1]), me.MinkowskiSumPooling(2, 2, dimension=1)
    b, c = (line(me, [site], [2], coordinate_manager=a.coordinate_manager) for site in (2, 8))
    assert content(down(a) + down(b)) == {0: 1, 2: 2}
    assert content(down(a + c)) == {0: 1, 8: 2}


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (lambda me, x: me.to_sparse(x.F), ValueError, "one more axis"),
        (lambda me, x: me.to_sparse(x.F[None], "CBX"), ValueError, "'BCX'"),
        (lambda me, x: me.MinkowskiToSparseTensor()(x), TypeError, "needs no conversion"),
        (lambda me, x: me.MinkowskiUnion()(x, cloud(me)), ValueError, "one coordinate manager"),
        (lambda me, x: me.MinkowskiUnion()(x, me.cat(x, x)), ValueError, "shape"),
        (lambda me, x: me.mean(), TypeError, "expected a SparseTensor"),
        (lambda me, x: x.coordinate_manager.get_coords_map, AttributeError, "stride_map"),
    ],
)
def test_errors(me, call, kind, words):
    with pytest.raises(kind, match=words):
        call(me, cloud(me))
