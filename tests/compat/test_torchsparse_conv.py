"""TorchSparse's convolutions, against torch's dense ones and against sums that are written out."""

import copy
import itertools
import pickle
import re

import pytest
import torch
from torch.nn import functional as dense_functions
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from gridkit.compat._torchsparse import config

SIDE = 7


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch):
    monkeypatch.setattr(config, "_settings", config._Settings())


@pytest.fixture
def first(library):
    return library("torchsparse", torchsparse_version="1.4")


@pytest.fixture
def second(library):
    return library("torchsparse", torchsparse_version="2.1")


@pytest.fixture(params=["1.4", "2.1"])
def either(library, request):
    return library("torchsparse", torchsparse_version=request.param)


def cloud(device="cpu", rows=40):
    """Features, and coordinates in no order with the batch index first."""
    cells = torch.randperm(2 * SIDE**3)[:rows]
    coords = torch.stack(torch.unravel_index(cells, (2, SIDE, SIDE, SIDE)), 1).int()
    feats = torch.randn(rows, 2, dtype=torch.float64)
    return feats.to(device).requires_grad_(), coords.to(device)


def tensor_of(ts, feats, coords):
    return ts.SparseTensor(feats, coords.roll(-1, 1) if ts.__version__ == "1.4.0" else coords)


def steps(size, start):
    """The offsets in the order of the weight's rows."""
    box = list(itertools.product(*(range(a, a + n) for a, n in zip(start, size, strict=True))))
    return sorted(box, key=lambda offset: offset[::-1]) if len(box) % 2 else box


def pairs(fine, coarse, offsets, stride=(1, 1, 1)):
    """`[K, coarse rows, fine rows]`: 1 where `fine = coarse * stride + offset`."""
    shifts = torch.tensor([(0, *offset) for offset in offsets])
    wanted = coarse.cpu() * torch.tensor([1, *stride]) + shifts[:, None]
    return (wanted[:, :, None] == fine.cpu()).all(3).double().to(fine.device)


def assert_same_with_gradients(found, expected, *inputs):
    assert_close(found, expected)
    weights = torch.randn(expected.shape, dtype=expected.dtype).to(expected.device)
    gradients = [
        torch.autograd.grad(out, inputs, weights, retain_graph=True) for out in (found, expected)
    ]
    assert_close(*gradients)


def check_down_and_up(down, up, x, y, linked):
    expected = torch.einsum("kcf,fi,kio->co", linked, x.F, down.kernel) + down.bias
    assert_same_with_gradients(y.F, expected, x.F, down.kernel, down.bias)
    z = up(y)
    assert torch.equal(z.C, x.C) and z.s == x.s
    expected = torch.einsum("kcf,ci,kio->fo", linked, y.F, up.kernel) + up.bias
    assert_same_with_gradients(z.F, expected, x.F, up.kernel, up.bias)


def down_and_up(ts, device, size, stride, **options):
    layers = [
        ts.nn.Conv3d(2, 2, size, stride, bias=True, transposed=transposed, **options)
        for transposed in (False, True)
    ]
    return [layer.to(device, torch.float64) for layer in layers]


@pytest.mark.parametrize(
    ("size", "stride"),
    [
        ((3, 3, 3), (1, 1, 1)),
        ((4, 3, 1), (1, 1, 1)),
        ((2, 2, 2), (2, 2, 2)),
        ((3, 2, 2), (1, 2, 2)),
        ((3, 3, 3), (2, 2, 2)),
        ((4, 2, 3), (2, 1, 2)),
    ],
)
def test_first_version_counts_in_the_finest_units(first, real_device, size, stride):
    feats, cells = cloud(real_device)
    coords = torch.cat([cells[:, :1], (cells[:, 1:] - 3) * 2], 1)
    x = first.SparseTensor(feats, coords.roll(-1, 1), stride=2)
    down, up = down_and_up(first, real_device, size, stride, dilation=2)
    y = down(x)

    offsets = torch.tensor(steps(size, [-((n - 1) // 2) for n in size])) * 2
    inputs, step = coords.cpu().long(), torch.tensor([1, *(2 * n for n in stride)])
    if stride == (1, 1, 1):
        outputs = inputs
    elif size[1:] == stride[1:]:
        outputs = (inputs // step * step).unique(dim=0)
    else:
        moved = (inputs[:, None] + dense_functions.pad(offsets, (1, 0))).flatten(0, 1)
        outputs = moved[((moved % step == 0) & (moved >= inputs.amin(0))).all(1)].unique(dim=0)
    assert y.C.dtype == torch.int32 and y.C.tolist() == outputs.roll(-1, 1).tolist()
    assert y.s == tuple(2 * n for n in stride) and y.cmaps[y.s] is y.C
    check_down_and_up(down, up, x, y, pairs(coords, outputs, offsets.tolist()))


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(3, 2, 1), (3, 2, 0), (2, 2, 0), (1, 2, 0)]
)
def test_second_version_with_a_stride_is_the_dense_layer(
    second, real_device, size, stride, padding
):
    feats, coords = cloud(real_device)
    x = second.SparseTensor(feats, coords, spatial_range=(2, SIDE, SIDE, SIDE))
    down, up = down_and_up(second, real_device, size, stride, padding=padding)
    y = down(x)

    grid = x.dense().detach().cpu().permute(0, 4, 1, 2, 3)
    weight = down.kernel.detach().cpu().view(size, size, size, 2, 2)
    weight = weight.permute(4, 3, 2, 1, 0) if size % 2 else weight.permute(4, 3, 0, 1, 2)
    expected = dense_functions.conv3d(grid, weight, None, stride, padding).permute(0, 2, 3, 4, 1)
    reached = (expected != 0).any(4)
    assert y.C.tolist() == reached.nonzero().tolist() and y.spatial_range == reached.shape
    assert_close((y.F - down.bias).cpu(), expected[reached])
    offsets = steps([size] * 3, [-padding] * 3)
    check_down_and_up(down, up, x, y, pairs(coords, y.C, offsets, [stride] * 3))


@pytest.mark.parametrize(
    ("mode", "size", "start"),
    [
        ("hashmap_on_the_fly", (3, 1, 5), (-1, 0, -2)),
        ("hashmap_on_the_fly", (4, 3, 2), (0, 0, 0)),
        ("hashmap", (4, 3, 2), (-1, -1, 0)),
    ],
)
def test_second_version_keeps_the_sites_at_stride_1(second, mode, size, start):
    x = second.SparseTensor(*cloud())
    down, up = down_and_up(second, "cpu", size, 1, dilation=3, config={"kmap_mode": mode})
    y = down(x)
    assert y.C is x.C
    check_down_and_up(down, up, x, y, pairs(x.C, x.C, steps(size, start)))


def along_x(ts, xs, **options):
    coords = torch.tensor([[0, x, 0, 0] for x in xs], dtype=torch.int32)
    return ts.SparseTensor(torch.ones(len(xs), 2, dtype=torch.float64), coords, **options)


@pytest.mark.parametrize(
    ("kmap_mode", "downsample_mode", "negative", "outputs", "start"),
    [
        ("hashmap_on_the_fly", "spconv", False, [0, 1, 2], 0),
        ("hashmap_on_the_fly", "minkowski", False, [0, 1, 2], 0),
        ("hashmap_on_the_fly", "spconv", True, [-2, 0, 1, 2], 0),
        ("hashmap", "spconv", False, [0, 1, 2], -1),
        ("hashmap", "minkowski", False, [-4, -2, 1, 2, 3], -1),
    ],
)
def test_settings_that_change_results(second, kmap_mode, downsample_mode, negative, outputs, start):
    configs = second.nn.functional.conv_config
    chosen = configs.get_default_conv_config().copy()
    chosen.kmap_mode, chosen.downsample_mode = kmap_mode, downsample_mode
    configs.set_global_conv_config(chosen)
    second.tensor.set_allow_negative_coordinates(negative)
    x = along_x(second, [-7, -3, 2, 5, 7])
    x.F.requires_grad_()
    down, up = down_and_up(second, "cpu", (3, 1, 1), (2, 1, 1))
    y = down(x)
    assert y.C[:, 1].tolist() == outputs
    check_down_and_up(down, up, x, y, pairs(x.C, y.C, steps((3, 1, 1), (start, 0, 0)), (2, 1, 1)))


def follow(message, ts):
    """Runs the assignment that a message ends with."""
    exec(re.search(r"F\.conv_config.*$", str(message)).group(), {"F": ts.nn.functional})


@pytest.mark.parametrize("is_global", [False, True])
def test_a_setter_that_only_some_builds_follow_says_what_to_set(second, is_global):
    layer, configs = second.nn.Conv3d(2, 2, 2, 2).double(), second.nn.functional.conv_config
    if is_global:
        configs.set_global_conv_config(configs.get_default_conv_config().copy())
    assert len(layer(along_x(second, [0])).C) == 0  # Its cell is not full.
    second.nn.functional.set_kmap_mode("hashmap")
    assert len(second.nn.Conv3d(2, 2, 3).double()(along_x(second, [0])).C) == 1
    with pytest.raises(ValueError, match="of set_kmap_mode") as caught:
        layer(along_x(second, [0]))
    follow(caught.value, second)
    assert len(layer(along_x(second, [0])).C) == 1


def test_a_transposed_layer_restores_the_range_that_cat_forgot(second):
    x = second.nn.Conv3d(2, 1, 3).double()(along_x(second, [0, 1, 4], spatial_range=(1, 8, 1, 1)))
    joined = second.cat([x, x])
    down, up = down_and_up(second, "cpu", (2, 1, 1), (2, 1, 1))
    assert joined.spatial_range is None and up(down(joined)).spatial_range == (1, 8, 1, 1)


def test_where_2_0_differs_from_1_4(library):
    ts = library("torchsparse", torchsparse_version="2.0")
    assert ts.__version__ == "2.0.0"
    assert ts.utils.quantize.sparse_quantize([[-2.5, 3, 4]]).tolist() == [[-3, 3, 4]]
    coords = torch.tensor([[x, 0, 0, 0] for x in (3, -3, -2, -1)], dtype=torch.int32)
    x = ts.SparseTensor(torch.tensor([[1.0], [2], [4], [8]]), coords)
    layer = ts.nn.Conv3d(1, 1, 2, 2)
    torch.nn.init.ones_(layer.kernel)
    # The cells are rounded towards 0, and their windows still reach upwards.
    assert layer(x).C[:, 0].tolist() == [-2, 0, 2] and layer(x).F.tolist() == [[12], [0], [1]]
    with pytest.raises(NotImplementedError, match="wraps the outputs"):
        ts.nn.Conv3d(1, 1, 3, 2)(x)


def test_generative_layers(second):
    x = along_x(second, [0, 1, 4], stride=2, spatial_range=(1, 18, 1, 1))
    layer = second.nn.Conv3d(2, 2, (3, 1, 1), (2, 1, 1), transposed=True, generative=True).double()
    with pytest.raises(ValueError, match="expected the kmap_mode") as caught:
        layer(x)
    follow(caught.value, second)
    y = layer(x)
    assert y.C[:, 1].tolist() == [0, 1, 2, 3, 7]
    assert y.s == (1, 2, 2) and y.spatial_range == (1, 8, 1, 1)
    linked = pairs(x.C * 2, y.C, steps((3, 1, 1), (-1, 0, 0)))
    expected = torch.einsum("kcf,fi,kio->co", linked, x.F, layer.kernel)
    assert_same_with_gradients(y.F, expected, layer.kernel)
    with pytest.raises(ValueError, match="expected a spatial_range"):
        layer(along_x(second, [0]))

    total = second.generative_add(along_x(second, [3, -1]), y)
    assert total.C[:, 1].tolist() == [-1, 0, 1, 2, 3, 7] and total._caches is y._caches
    added = torch.tensor([[1], [0], [0], [0], [1], [0]])
    assert_close(total.F, dense_functions.pad(y.F, (0, 0, 1, 0)) + added)


def test_parameters_and_the_fifth_argument(either):
    is_first, conv = either.__version__ == "1.4.0", either.nn.Conv3d
    layer = conv(2, 5, 3, 2, 2, bias=True)
    assert {name: p.shape for name, p in layer.state_dict().items()} == {
        "kernel": (27, 2, 5),
        "bias": (5,),
    }
    assert layer.dilation == 2 if is_first else (layer.dilation, layer.padding) == (1, (2, 2, 2))
    assert 0.9 < layer.kernel.abs().max() * 54**0.5 <= 1
    assert conv(2, 5, 1, 2).kernel.shape == ((2, 5) if is_first else (1, 2, 5))
    linear, x = conv(2, 5, 1, bias=True).double(), tensor_of(either, *cloud())
    assert_close(linear(x).F, x.F @ linear.kernel + linear.bias)


def test_a_repeated_site_is_read_from_its_first_row(either, real_device):
    feats, coords = cloud(real_device)
    once = tensor_of(either, feats, coords)
    twice = tensor_of(either, torch.cat([feats, feats[:5] + 1]), torch.cat([coords, coords[:5]]))
    same = either.nn.Conv3d(2, 2, 3, bias=True).to(real_device, torch.float64)
    assert_same_with_gradients(same(twice).F, same(once).F[[*range(40), *range(5)]], feats)
    down, up = down_and_up(either, real_device, 2, 2)
    assert_close(up(down(twice)).F, torch.cat([up(down(once)).F, up.bias.expand(5, 2)]))


def share_caches(source, target):
    for name in ("cmaps", "kmaps", "_caches"):
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))
    return target


def test_a_transposed_layer_finds_its_level_through_shared_caches(either):
    x = tensor_of(either, *cloud())
    down, up = down_and_up(either, "cpu", 2, 2)
    y = down(x)
    rebuilt = either.SparseTensor(y.F, y.C.clone(), y.s)
    with pytest.raises(ValueError, match=r"(?s)expected an earlier layer.*(kmaps|_caches)"):
        up(rebuilt)
    assert_close(up(share_caches(y, rebuilt)).F, up(y).F)
    with pytest.raises(ValueError, match="coordinates that the earlier layer returned"):
        up(share_caches(y, either.SparseTensor(y.F[1:], y.C[1:], y.s)))
    y.F = y.F.detach()
    x.F = x.F.detach()
    for copied in (copy.deepcopy(y), pickle.loads(pickle.dumps(y))):
        assert_close(up(copied).F, up(y).F)


@pytest.mark.parametrize("inference", [False, True])
def test_pairs_are_cached_until_the_coordinates_change(either, inference):
    layer = either.nn.Conv3d(2, 2, 3).double()
    with torch.inference_mode(inference):
        x = tensor_of(either, *cloud())
        kmaps = x.kmaps if hasattr(x, "kmaps") else x._caches.kmaps
        before, known = layer(x).F, dict(kmaps)
        layer(layer(x))
        assert all(kmaps[key] is entry for key, entry in known.items())
        x.C[:, 1] *= 2
        assert_close(layer(x).F, layer(either.SparseTensor(x.F, x.C.clone())).F)
        assert not torch.allclose(layer(x).F, before)


@pytest.mark.parametrize("rows", [0, 40])
def test_autocast_and_empty_input(either, real_device, rows):
    nn = either.nn
    layers = [nn.Conv3d(2, 4, 3), nn.BatchNorm(4), nn.ReLU(True), nn.Conv3d(4, 4, 3, 2)]
    layers += [nn.GroupNorm(2, 4), nn.Conv3d(4, 4, 3, 2, transposed=True), nn.Conv3d(4, 3, 1)]
    network = torch.nn.Sequential(*layers).to(real_device)
    feats, coords = cloud(real_device, rows)
    with torch.autocast(real_device.type, torch.float16):
        y = network(tensor_of(either, feats.float(), coords))
    assert y.F.dtype == torch.float16 and y.F.shape == (rows, 3)
    exact = network(tensor_of(either, feats.float(), coords)).F
    assert_close(y.F.float(), exact, atol=5e-3, rtol=0)
    y.F.float().sum().backward()
    assert all(p.grad.dtype == torch.float32 for p in network.parameters())
    assert nn.GlobalMaxPool()(y).shape == (2 if rows else 0, 3)


def test_second_version_takes_half_features_with_float_weights(second):
    feats, coords = cloud()
    layer, x = second.nn.Conv3d(2, 2, 3, bias=True), second.SparseTensor(feats.float(), coords)
    expected = layer(x).F.half()
    assert_close(layer(x.half()).F, expected, atol=2e-3, rtol=0)


def test_checkpointing(either):
    feats, coords = cloud()
    layer = either.nn.Conv3d(2, 2, 2, 2).double()
    out = checkpoint(layer, tensor_of(either, feats, coords), use_reentrant=False)
    assert_same_with_gradients(out.F, layer(tensor_of(either, feats, coords)).F, feats)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        checkpoint(layer, tensor_of(either, feats, coords), use_reentrant=True)


def test_bad_input(either):
    feats, coords = cloud()
    layer = either.nn.Conv3d(2, 2).double()
    for x, kind, message in [
        (feats, TypeError, "expected a torchsparse.SparseTensor"),
        (either.SparseTensor(feats.detach().numpy(), coords), TypeError, "feats to be a tensor"),
        (either.SparseTensor(feats, coords.float()), TypeError, "coords as integers"),
        (either.SparseTensor(feats, coords[:, 1:]), ValueError, "sparse_collate adds"),
        (either.SparseTensor(feats[1:], coords), ValueError, "one row for each of 40"),
        (either.SparseTensor(feats[:, 1:], coords), ValueError, r"shape \[N, 2\]"),
        (either.SparseTensor(feats, coords - 3), ValueError, "Check torchsparse_version"),
    ]:
        with pytest.raises(kind, match=message):
            layer(x)
    with pytest.raises(ValueError, match="expected stride from 1"):
        either.nn.Conv3d(2, 2, 3, 0)


@pytest.mark.gpu
def test_a_tensor_that_moves_leaves_its_pairs_behind(either):
    layer, x = either.nn.Conv3d(2, 2, 3, 2).double(), tensor_of(either, *cloud())
    expected = layer(x).F
    with pytest.raises(ValueError, match=r"features on cuda:0, weight on cpu"):
        layer(x.cuda())
    assert_close(layer.cuda()(x).to("cpu").F, expected)


def test_backbones(either):
    feats, coords = cloud(rows=60)
    x = tensor_of(either, feats.float(), coords * torch.tensor([1, 9, 9, 9], dtype=torch.int32))
    options = {"in_channels": 2, "width_multiplier": 0.125}
    unet = either.backbones.SparseResUNet42(**options)
    outputs = unet(x)
    assert [(y.s[0], y.F.shape[1]) for y in outputs[3:6]] == [(8, 16), (16, 32), (8, 32)]
    assert len(outputs) == 9 and torch.equal(outputs[-1].C, x.C)
    assert unet.state_dict()["decoders.3.fuse.0.shortcut.0.kernel"].shape == (16, 12)
    strides = [y.s for y in either.backbones.SparseResNet21D(**options)(x)]
    assert strides == [(1, 1, 1), (2, 2, 2), (4, 4, 4), (8, 8, 8), (8, 16, 8)]
