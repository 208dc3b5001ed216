"""What depends on spconv's version, constants and `algo`: rows' order and weights' layout."""

import pickle

import pytest
import torch
from torch.nn import functional

from tests.compat.test_spconv import cloud
from tests.support.helpers import assert_agree


@pytest.fixture(params=["the flag", "2.1", "1.2"])
def sorting(library, request):
    """Each way to ask for sorted rows."""
    if request.param == "1.2":
        return library("spconv", spconv_version="1.2")
    top = library("spconv", spconv_version="2.1" if request.param == "2.1" else "2")
    if float(top.__version__[2:]) >= 2.2:  # How OpenPCDet tells whether there is such a flag.
        top.constants.SPCONV_USE_DIRECT_TABLE = False
    return library("spconv.pytorch")


def is_sorted(x):
    return x.indices.tolist() == sorted(x.indices.tolist())


def shuffled(spconv, shape=(6, 5, 4), device="cpu"):
    x = cloud(spconv, shape, device=device)
    rows = torch.randperm(len(x.indices)).to(device)
    return spconv.SparseConvTensor(x.features[rows], x.indices[rows], shape, 2)


def in_torchs_layout(layer):
    is_first = layer.weight.shape[-1] == layer.out_channels
    return layer.weight.movedim((-1, -2), (0, 1)) if is_first else layer.weight.movedim(-1, 1)


@pytest.mark.parametrize("axes", [2, 3])
def test_new_rows_are_sorted_with_their_features(sorting, device, axes):
    x = shuffled(sorting, (6, 5, 4)[:axes], device)
    cells = x.dense().cpu()
    down = getattr(sorting, f"SparseConv{axes}d")(3, 4, 3, 2, 1, bias=False)
    up = getattr(sorting, f"SparseConvTranspose{axes}d")(3, 4, 2, 2, bias=False)
    kernels = in_torchs_layout(down), in_torchs_layout(up).transpose(0, 1)
    pool = getattr(sorting, f"SparseMaxPool{axes}d")(3, 2, 1)
    for layer, wanted in [
        (down, getattr(functional, f"conv{axes}d")(cells, kernels[0], None, 2, 1)),
        (up, getattr(functional, f"conv_transpose{axes}d")(cells, kernels[1], None, 2)),
        (pool, getattr(functional, f"max_pool{axes}d")(cells, 3, 2, 1).relu()),
    ]:
        out = layer.to(device)(x)
        assert is_sorted(out)
        assert_agree(out.dense(), wanted)


def keyed(spconv):
    return spconv.SparseSequential(
        spconv.SparseConv3d(3, 4, 3, 2, 1, bias=False, indice_key="down"),
        spconv.SubMConv3d(4, 4, 3, bias=False, indice_key="same"),
        spconv.SubMConv3d(4, 4, 3, bias=False, indice_key="same"),
        spconv.SparseInverseConv3d(4, 2, 3, "down", bias=False),
    )


def test_keys_and_inverse_layers_follow_the_sorted_rows(sorting, device):
    x, network = shuffled(sorting, device=device), keyed(sorting).to(device)
    x.features.requires_grad_()
    out = network(x)
    assert torch.equal(out.indices, x.indices)

    down, first, second, up = (layer.weight.cpu() for layer in network)
    if network[0].weight.shape[0] == 3:
        down, first, second, up = (w.movedim(-1, 0) for w in (down, first, second, up))
    cells = x.dense().cpu()
    occupied = cells.ne(0).any(1, keepdim=True)
    coarse = functional.conv3d(cells, down.movedim(-1, 1), None, 2, 1)
    reached = functional.max_pool3d(occupied.float(), 3, 2, 1)
    for weight in (first, second):
        coarse = functional.conv3d(coarse, weight.movedim(-1, 1), padding=1) * reached
    wanted = (
        functional.conv_transpose3d(coarse, up.movedim(-1, 0), None, 2, 1, (1, 0, 1)) * occupied
    )
    assert_agree(out.dense(), wanted)
    inputs = x.features, *network.parameters()
    losses = out.features.square().sum(), wanted.square().sum()
    assert_agree(*(dict(enumerate(torch.autograd.grad(loss, inputs))) for loss in losses))


def test_a_level_is_sorted_once_and_keeps_its_maps(sorting):
    x, layer = shuffled(sorting), sorting.SparseConv3d(3, 3, 2, 2)
    assert layer(layer(x))._level.sites is layer(layer(x))._level.sites


def test_compiled_code_follows_the_flag(library):
    spconv, constants = library("spconv.pytorch"), library("spconv.constants")
    layer = spconv.SparseConv3d(3, 4, 3, 2, 1)
    compiled, x = torch.compile(layer, backend="eager"), shuffled(spconv)
    assert not is_sorted(compiled(x))
    constants.SPCONV_USE_DIRECT_TABLE = False
    out = compiled(x)
    assert is_sorted(out)
    assert_agree(out.dense(), layer(x).dense())


def test_without_the_flag_only_native_layers_on_cuda_sort(spconv, device):
    x, native = shuffled(spconv, device=device), spconv.ConvAlgo.Native
    for layer, is_native in [
        (spconv.SparseConv3d(3, 1, 3, 2, 1), False),
        (spconv.SparseConv3d(3, 1, 3, 2, 1, algo=native), True),
        (spconv.SparseConv3d(3, 1, 4, 2, 1), True),
        (spconv.SparseConv3d(3, 1, 4, 2, 1, large_kernel_fast_algo=True), False),
        (spconv.SparseMaxPool3d(4, 2, 1), False),
        (spconv.SparseMaxPool3d(4, 2, 1, algo=native), True),
    ]:
        assert is_sorted(layer.to(device)(x)) == (is_native and x.indices.is_cuda), layer


@pytest.mark.parametrize("version", ["2.1", "2.0.2"])
def test_a_native_layer_of_2_1_has_its_kernel_first(library, version):
    spconv = library("spconv.pytorch", spconv_version=version)
    assert spconv.SubMConv3d(3, 4, 3).weight.shape == (4, 3, 3, 3, 3)
    x, layer = cloud(spconv), spconv.SparseConv3d(3, 5, 5, bias=False)
    assert spconv.SubMConv3d(3, 4, 5).weight.shape == (5, 5, 5, 4, 3)
    # Five channels give both layouts one shape, so that no checkpoint could tell them apart.
    wanted = functional.conv3d(x.dense(), layer.weight.permute(3, 4, 0, 1, 2))
    assert_agree(pickle.loads(pickle.dumps(layer))(x).dense(), wanted)


@pytest.mark.parametrize(
    ("name", "value"), [("SPCONV_FILTER_HWIO", "1"), ("SPCONV_SAVED_WEIGHT_LAYOUT", "RSCK")]
)
def test_other_layouts_are_refused(library, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(NotImplementedError, match=name):
        library("spconv.pytorch").SubMConv3d(3, 3, 3)
