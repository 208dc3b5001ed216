import itertools

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional

from gridkit import sparse
from gridkit.native.launch import runs_cuda_code
from gridkit.reference import sparse as twins
from gridkit.selftest.sparse_samples import convolution
from gridkit.testing._layouts import strided
from gridkit.testing._runs import evaluate
from tests.sparse.networks import COORDS, ones, random_coords, random_tensor, three_sites, values
from tests.support.helpers import assert_agree, need_memory


def test_three_sites(backend, dtype):
    layer = ones(sparse.Conv3d(1, 1, 3, dtype=dtype), backend)
    out = layer(three_sites(backend, dtype))
    assert (values(out), out.dtype, out.coords.tolist()) == ([3, 3, 4], dtype, COORDS.tolist())


@given(
    dtype=st.sampled_from([torch.float32, torch.float64, torch.float16, torch.bfloat16]),
    channels=st.tuples(*[st.sampled_from([1, 2, 3, 8, 16, 17, 33, 48, 64, 70, 96, 130])] * 2),
    groups=st.sampled_from([1, 1, 3]),
    count=st.sampled_from([0, 1, 20, 140, 700]),
    stride=st.integers(1, 2),
    bias=st.booleans(),
)
def test_any_width_against_the_twin(backend, dtype, channels, groups, count, stride, bias):
    assume(channels[0] * channels[1] * groups * count < 2e6)
    torch.manual_seed(count)
    layer = sparse.Conv1d(*(c * groups for c in channels), 3, stride, groups=groups, bias=bias)
    case = convolution(layer, random_coords(count, 1, side=count + 1, low=-count // 2), dtype)
    assert_agree(evaluate(case.native, case.inputs, backend), evaluate(case.twin, case.inputs))


@pytest.mark.parametrize(
    "layer",
    [
        sparse.Conv2d(2, 3, (2, 5), dilation=(3, 1)),
        sparse.Conv3d(4, 2, 5, bias=True),
        sparse.Conv3d(4, 4, 3, groups=4, bias=True),
        sparse.Conv3d(2, 6, 3, stride=2, groups=2),
        sparse.Conv3d(3, 2, 3, stride=(1, 2, 3), region="cross", expand=True),
        sparse.Conv4d(2, 3, 3, region="hybrid"),
        sparse.Conv4d(2, 3, 2, stride=(2, 2, 2, 1)),
        sparse.Conv2d(2, 3, offsets=[[2, 0], [-1, 1], [0, 0]]),
        sparse.Conv2d(2, 3, offsets=[[1, 1], [-1, -1]]),
        sparse.Conv3d(3, 5, 1, bias=True),
        sparse.Conv3d(4, 6, 1, groups=2),
        sparse.Conv3d(3, 5, 1, stride=2),
        sparse.ConvTranspose2d(3, 2, 3, stride=2, generative=True, bias=True),
    ],
    ids=str,
)
def test_regions_and_rules_against_the_twin(device, layer):
    case = convolution(layer, random_coords(150, len(layer.stride), low=-3), torch.float64)
    assert_agree(evaluate(case.native, case.inputs, device), evaluate(case.twin, case.inputs))


def test_many_rows_are_summed_in_several_runs(backend):
    case = convolution(sparse.Conv1d(3, 5, 2), random_coords(25_000, 1, side=20_000), torch.float32)
    assert_agree(evaluate(case.native, case.inputs, backend), evaluate(case.twin, case.inputs))


def test_a_mirrored_map_of_many_rows(backend):
    case = convolution(sparse.Conv3d(2, 3, 3), random_coords(4000, 3, side=24), torch.float32)
    assert_agree(evaluate(case.native, case.inputs, backend), evaluate(case.twin, case.inputs))


def triple(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@given(
    transposed=st.booleans(),
    size=triple(1, 3),
    stride=triple(1, 3),
    dilation=triple(1, 2),
    padding=triple(0, 1),
    groups=st.integers(1, 2),
)
def test_against_dense_convolution(device, transposed, size, stride, dilation, padding, groups):
    mask = torch.rand(2, 1, 5, 6, 7) < 0.2
    volume = (torch.randn(2, 4, 5, 6, 7, dtype=torch.float64) * mask).requires_grad_()
    coords = mask[:, 0].nonzero()
    features = volume.movedim(1, -1)[coords.unbind(1)]
    x = sparse.SparseTensor(features, coords, shape=(5, 6, 7), stride=stride, batch_size=2)
    rule = {"generative" if transposed else "expand": True}
    kind = sparse.ConvTranspose3d if transposed else sparse.Conv3d
    layer = kind(4, 6, size, stride, dilation, groups, padding=padding, **rule).to(device, x.dtype)
    found = layer(x.to(device)).dense().cpu()

    weight = layer.weight.cpu().unflatten(2, (groups, -1))
    weight = weight.permute(*((2, 1, 3, 0) if transposed else (2, 3, 1, 0))).flatten(0, 1)
    function = functional.conv_transpose3d if transposed else functional.conv3d
    expected = function(
        volume, weight.unflatten(2, size), None, stride, padding, groups=groups, dilation=dilation
    )
    gradient = torch.randn_like(expected)
    results = []
    for out in (found, expected):
        grad_volume, grad_weight = torch.autograd.grad(out, (volume, layer.weight), gradient)
        results.append({"out": out, "input": grad_volume * mask, "weight": grad_weight})
    assert_agree(*results)


def test_offsets():
    assert sparse.Conv1d(1, 1, 4, dilation=2).offsets.flatten().tolist() == [0, 2, 4, 6]
    assert sparse.Conv2d(1, 1, (3, 2)).offsets.tolist()[:3] == [[-1, 0], [-1, 1], [0, 0]]
    assert sparse.Conv1d(1, 1, 5, region="cross").offsets.flatten().tolist() == [0, 1, 2, -2, -1]
    assert sparse.Conv4d(6, 4, 3, groups=2, region="HYBRID").weight.shape == (29, 3, 4)
    assert len(sparse.Conv3d(1, 1, 3, region=("cube", "cross", "cube")).offsets) == 11
    assert sparse.Conv3d(1, 1, 3).half().offsets.dtype == torch.int64


def test_hybrid_has_minkowski_engines_order():
    cube = [list(offset[::-1]) for offset in itertools.product((-1, 0, 1), repeat=3)]
    rows = [cube.index(o) for o in sparse.Conv3d(1, 1, 3, region="hybrid").offsets.tolist()]
    expected = "13 12 14 10 16 9 15 11 17 4 22 3 21 5 23 1 19 7 25 0 18 6 24 2 20 8 26"
    assert " ".join(map(str, rows)) == expected


def test_hybrid_at_tensor_stride_2(device):
    coords = functional.pad(COORDS * 2, (0, 1))
    coords = torch.cat([coords, torch.tensor([[0, 0, 0, 0, 1], [0, 2, 2, 0, 1]])])
    x = sparse.SparseTensor(torch.tensor([[1.0], [2], [4], [8], [16]]), coords).to(device)
    down = ones(sparse.Conv4d(1, 1, (2, 2, 2, 1), stride=(2, 2, 2, 1)), device)(x)
    out = ones(sparse.Conv4d(1, 1, 3, region="hybrid"), device)(down)
    assert (out.stride, values(out)) == ((2, 2, 2, 1), [11, 3, 4, 25, 24])
    assert all(type(step) is int for step in out.stride)


def test_a_stride_rounds_down(device):
    x = sparse.SparseTensor(torch.ones(3, 1), torch.tensor([[0, -1], [0, 0], [0, -2]])).to(device)
    out = ones(sparse.Conv1d(1, 1, 2, 2), device)(x)
    assert (out.coords.tolist(), values(out)) == ([[0, -1], [0, 0]], [2, 1])


def test_the_way_back_finds_the_earlier_sites_after_pruning_too(device):
    x = random_tensor(200, 2, device, low=-3)
    middle = sparse.MaxPool(2)(x)
    coarse = sparse.prune(low := sparse.MaxPool(2)(middle), low.coords[:, 1] == 0)
    layer = sparse.ConvTranspose3d(2, 2, 3, 2).to(device)
    once = layer(coarse)
    assert once.coords is middle.coords
    assert layer(once).coords is x.coords
    table = twins.neighbors(middle.coords.cpu(), coarse.coords.cpu(), layer.offsets, layer.stride)
    table = twins.inverse(table, len(middle.coords))
    assert_agree(once.features, twins.convolve(coarse.features.cpu(), layer.weight.cpu(), table))


def test_a_target_gives_the_sites(device):
    target = sparse.SparseTensor(torch.ones(2, 9), torch.tensor([[0, 2, 0, 0], [0, 9, 9, 9]]))
    for kind in (sparse.Conv3d, sparse.ConvTranspose3d):
        out = ones(kind(1, 1, 3), device)(three_sites(device), target.to(device))
        assert values(out) == [2, 0]


def test_layers_with_other_kernels_do_not_share_a_map(device):
    x = three_sites(device)
    assert values(ones(sparse.Conv3d(1, 1, (1, 3, 3)), device)(x)) == [1, 2, 4]
    assert values(ones(sparse.Conv3d(1, 1, 3), device)(x)) == [3, 3, 4]
    assert values(ones(sparse.Conv3d(1, 1, 3, dilation=3), device)(x)) == [5, 2, 5]


def test_no_rows_give_zero_gradients_and_not_none(device):
    x, layer = random_tensor(0, 2, device), sparse.Conv3d(2, 3, 3, 2, bias=True).to(device)
    out = layer(x)
    out.features.sum().backward()
    assert (out.features.shape, x.features.grad.shape) == ((0, 3), (0, 2))
    assert not layer.weight.grad.any()
    assert not layer.bias.grad.any()


def test_sliced_features_and_transposed_coordinates(device):
    features = torch.tensor([[1.0, 9], [2, 9], [4, 9]], device=device)[:, :1]
    x = sparse.SparseTensor(features, COORDS.T.contiguous().T.to(device))
    assert values(ones(sparse.Conv3d(1, 1, 3), device)(x)) == [3, 3, 4]


@pytest.mark.parametrize(
    "layout", [strided, lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)]
)
def test_any_layout_of_operands_and_gradients(device, dtype, layout):
    case = convolution(sparse.Conv2d(16, 8, 3, bias=True), random_coords(50, 2), dtype)
    assert_agree(
        evaluate(case.native, case.inputs, device, layout), evaluate(case.twin, case.inputs)
    )


@pytest.mark.parametrize("shift", [10**8, -(2**30), 2**30 - 3])
def test_coordinates_far_from_the_origin(device, shift):
    x = sparse.SparseTensor(three_sites().features, COORDS + torch.tensor([0, shift, shift, shift]))
    assert values(ones(sparse.Conv3d(1, 1, 3), device)(x.to(device))) == [3, 3, 4]


def test_sites_that_a_packed_key_would_confuse_stay_apart(device):
    steps = [100_000, *(2**bits for bits in range(2, 30))]
    coords = torch.cat([torch.eye(5, dtype=torch.int64) * step for step in steps])
    coords = torch.cat([coords, torch.zeros(1, 5).long(), torch.full((1, 5), 100_000)])
    x = sparse.SparseTensor(torch.ones(len(coords), 1), coords).to(device)
    assert set(values(ones(sparse.Conv4d(1, 1, 3), device)(x))) == {1}


@pytest.mark.parametrize(
    "stride",
    [2, (2, 2, 2), [2, 2, 2], np.int64(2), np.full(3, 2), torch.tensor(2), torch.tensor([2] * 3)],
)
def test_a_stride_may_be_any_kind_of_integer(stride):
    out = ones(sparse.Conv3d(1, 1, 2, stride))(three_sites())
    assert (values(out), out.stride) == ([3, 4], (2, 2, 2))


@pytest.mark.parametrize("low", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("given_low", [False, True])
@pytest.mark.parametrize(("size", "expected"), [(3, [3, 3, 4]), (1, [1, 2, 4])])
def test_autocast_in_inference_eval_and_train(device, low, given_low, size, expected):
    x = three_sites(device, low if given_low else torch.float32)
    layer = ones(sparse.Conv3d(1, 1, size), device)
    # Inference comes first: the maps that it caches must serve training afterwards.
    for inference, training in ((True, False), (False, False), (False, True)):
        with torch.inference_mode(inference), torch.autocast(device.type, low):
            out = layer.train(training)(x)
        assert (values(out), out.dtype) == (expected, low)
    out.features.sum().backward()
    assert (layer.weight.grad.dtype, layer.weight.grad.sum()) == (torch.float32, sum(expected))


@pytest.mark.parametrize("where", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tf32_is_used_only_when_torch_allows_it(where, request):
    if where == "emulated":
        request.getfixturevalue("emulator")
    device = "cuda" if where == "cuda" else "cpu"
    has_tf32 = where == "emulated" or torch.cuda.get_device_capability() >= (8, 0)
    x = sparse.SparseTensor(torch.tensor([[1 + 2**-12, 0]]), COORDS[:1]).to(device)
    layer = ones(sparse.Conv3d(2, 1, 3), device)
    assert values(layer(x)) == [1 + 2**-12]
    torch.backends.cuda.matmul.allow_tf32 = True
    assert values(layer(x)) == [1 if has_tf32 else 1 + 2**-12]


@pytest.mark.slow
@pytest.mark.hardware_on_cuda
def test_more_than_2_gib_of_features(real_device):
    need_memory(real_device, 8)
    rows = 5_600_000
    coords = functional.pad(torch.arange(rows)[:, None] * 2, (1, 0))
    features = torch.zeros(rows, 192, dtype=torch.float16)
    features[-1] = torch.arange(192)
    layer = sparse.Conv1d(192, 192, 3).half().requires_grad_(False)
    layer.weight[1] = torch.eye(192)
    out = layer.to(real_device)(sparse.SparseTensor(features, coords).to(real_device))
    assert torch.equal(out.features[-1].cpu(), features[-1])


@pytest.mark.parametrize("count", [0, 1, 31, 32, 33, 1500])
def test_a_packed_map_gives_the_same_bits_in_less_memory(backend, count, monkeypatch):
    coords = random_coords(count, 3, side=20).to(backend)
    layers = (
        sparse.Conv3d(3, 5, 3),
        sparse.MaxPool(3, 2),
        sparse.ConvTranspose3d(5, 5, 2, 2, groups=5),
    )
    network, features = sparse.Sequential(*layers).to(backend), torch.randn(len(coords), 3)

    def run():
        x = sparse.SparseTensor(features.to(backend).requires_grad_(), coords)
        out = network(x).features
        found = torch.autograd.grad(out.square().sum(), [x.features, *network.parameters()])
        return [out, *found], layers[0]._link(x._sites, x._sites).map()[0].numel()

    packed, size = run()
    monkeypatch.setattr("gridkit.sparse._ops.maps.may_pack", lambda *_: False)
    dense, dense_size = run()
    assert all(map(torch.equal, packed, dense))
    assert size < dense_size / 3 or count < 1500 or runs_cuda_code(backend)
