"""A normalisation, a residual and a ReLU that run inside the layer before them."""

import copy
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from gridkit import sparse
from gridkit.compat import _minkowski, _spconv
from gridkit.compat._minkowski.blocks import BasicBlock
from gridkit.compat._torchsparse import rows, version2
from gridkit.sparse._ops import tiles
from tests.sparse.networks import random_tensor
from tests.support.helpers import assert_agree


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.overloadpacket.__name__.removeprefix("sparse_"))
        return operator(*args, **(kwargs or {}))

    def passes(self):
        kinds = "conv", "conv_with_tail", "batch_norm", "native_batch_norm", "relu", "relu_", "add"
        return [name for name in self.names if name in kinds]


def seasoned(network):
    for module in network.modules():
        if isinstance(module, nn.BatchNorm1d):
            for tensor in (module.running_mean, module.weight, module.bias):
                nn.init.normal_(tensor)
            module.running_var.uniform_(0.5, 2)
    return network


def apart(network):
    """A copy in which nothing is fused, as every ReLU, Sequential and BatchNorm has a hook."""
    network = copy.deepcopy(network)
    for module in network.modules():
        if not isinstance(module, nn.BatchNorm1d):
            module.register_forward_hook(lambda *_: None)
    return network


def block(before, after, *window, **options):
    return sparse.Conv3d(before, after, *window, **options), sparse.BatchNorm(after)


NETWORKS = {
    "plain": lambda: sparse.Sequential(*block(8, 20, 3, bias=True), nn.ReLU()),
    "torch's norm": lambda: sparse.Sequential(sparse.Conv3d(8, 72, 2, 2), nn.BatchNorm1d(72)),
    "only a ReLU": lambda: sparse.Sequential(sparse.Conv3d(8, 16, 3, groups=2), nn.ReLU(True)),
    "transposed": lambda: sparse.Sequential(sparse.ConvTranspose3d(8, 8, 3), sparse.BatchNorm(8)),
    "residual": lambda: sparse.Residual(*block(8, 8, 3)),
    "projected": lambda: sparse.Residual(*block(8, 12, 3), shortcut=nn.Linear(8, 12), relu=False),
}
OTHERS = {
    "depthwise": lambda: sparse.Residual(*block(8, 8, 3, groups=8)),
    "pointwise": lambda: sparse.Residual(*block(8, 8, 1)),
    "strided": lambda: sparse.Residual(*block(8, 8, 2, 2), shortcut=sparse.AvgPool(2)),
    "growing": lambda: sparse.Residual(*block(8, 8, 2, expand=True)),
    "rectified twice": lambda: sparse.Residual(*block(8, 8, 3), nn.ReLU()),
    "no norm": lambda: sparse.Residual(sparse.Conv3d(8, 8, 3), nn.Tanh()),
}


@pytest.mark.parametrize("make", (NETWORKS | OTHERS).values(), ids=NETWORKS | OTHERS)
@torch.no_grad()
def test_inference_has_the_bits_of_separate_layers(device, dtype, make):
    network, x = seasoned(make()).to(device, dtype).eval(), random_tensor(150, 8, device, dtype)
    with Operators() as seen:
        found = network(x)
    expected = apart(network)(x)
    assert torch.equal(found.features, expected.features) and found.features.any()
    assert torch.equal(found.coords, expected.coords)
    if make in NETWORKS.values():
        assert seen.passes() == ["conv_with_tail"]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("make", (NETWORKS | OTHERS).values(), ids=NETWORKS | OTHERS)
def test_gradients_are_those_of_separate_layers(device, make, training):
    network, x = seasoned(make()).to(device).train(training), random_tensor(150, 8, device)

    def step(network):
        out = network(x).features
        found = torch.autograd.grad(out.sin().sum(), [x.features, *network.parameters()])
        return dict(enumerate([out, *found, *network.buffers()]))

    expected = step(apart(network))
    assert_agree(step(network), expected)


@pytest.mark.parametrize("relu", [False, True])
def test_a_residual_is_torchs_sum_and_has_second_derivatives(relu):
    network = seasoned(sparse.Residual(sparse.BatchNorm(2), relu=relu)).double()
    x = random_tensor(6, 2, dtype=torch.float64)
    with Operators() as seen:
        found = network(x).features
    expected = network.body[0].bn(x.features) + x.features
    assert_agree(found, expected.relu() if relu else expected)
    assert seen.passes() == ["batch_norm"]
    assert torch.autograd.gradgradcheck(lambda f: network(x.with_features(f)).features, x.features)


@pytest.mark.parametrize("name", ["body", "body.0", "body.1", "body.1.bn"])
@torch.no_grad()
def test_a_hook_sees_what_its_layer_gives(name):
    network, x, seen = seasoned(NETWORKS["residual"]()).eval(), random_tensor(30, 8), []
    before, (convolution, norm) = network(x).features, network.body
    expected = convolution(x) if name == "body.0" else norm(convolution(x))
    network.get_submodule(name).register_forward_hook(lambda _, __, out: seen.append(out))
    assert_agree(network(x).features, before)
    (out,) = seen
    assert_agree(getattr(out, "features", out), expected.features)


@torch.no_grad()
def test_a_subclass_keeps_its_own_forward():
    class Negated(sparse.Conv3d):
        def forward(self, x):
            return -super().forward(x)

    layer, x = Negated(8, 8, 3), random_tensor(30, 8)
    assert torch.equal(sparse.Sequential(layer, nn.ReLU())(x).features, layer(x).features.relu())


@pytest.mark.parametrize(
    ("network", "error", "words"),
    [
        (sparse.Sequential(sparse.Conv3d(8, 8, 3), sparse.BatchNorm(4)), ValueError, "BatchNorm"),
        (sparse.Residual(*block(8, 4, 3)), ValueError, "addition: expected features of shape"),
        (sparse.Residual(*block(8, 8, 2, 2)), ValueError, "addition: expected one stride"),
        (sparse.Sequential(sparse.BatchNorm(8).double(), nn.ReLU()), TypeError, "one dtype"),
    ],
)
@torch.no_grad()
def test_errors_are_those_of_separate_layers(network, error, words):
    with pytest.raises(error, match=words):
        network.eval()(random_tensor(30, 8))


def as_spconv(x, name="spconv.pytorch"):
    spconv = SimpleNamespace(**_spconv.modules()[name])
    layers = spconv.SubMConv3d(8, 8, 3), nn.BatchNorm1d(8), nn.ReLU()
    return spconv.SparseSequential(*layers), spconv.SparseConvTensor(x.features, x.coords, 6, 2)


def as_minkowski(x):
    tensor = _minkowski.modules()["MinkowskiEngine"]["SparseTensor"](x.features, x.coords)
    return BasicBlock(8, 8, dimension=3), tensor


def as_torchsparse(x):
    return rows.BatchNorm(8), version2.SparseTensor(x.features, x.coords)


@pytest.mark.parametrize(
    ("make", "in_inference", "in_training"),
    [
        (as_spconv, ["conv_with_tail"], ["conv", "batch_norm"]),
        (as_minkowski, ["conv_with_tail"] * 2, ["conv", "batch_norm"] * 2),
        (as_torchsparse, ["batch_norm"], ["batch_norm"]),
    ],
)
@torch.no_grad()
def test_the_drop_ins_get_the_same(real_device, make, in_inference, in_training):
    network, x = make(random_tensor(60, 8, real_device))
    for training, passes in ((False, in_inference), (True, in_training)):
        expected = apart(seasoned(network).to(real_device).train(training))(x)._held
        with Operators() as seen:
            assert torch.equal(network(x)._held, expected)
        assert [name for name in seen.passes() if "conv" in name or "norm" in name] == passes


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_under_autocast_a_float32_weight_gets_the_kernels_own_sums(device, groups):
    """Small integers make every product exact, and their sums have more bits than bfloat16."""
    layer, x = (
        sparse.Conv3d(8, 8, 3, groups=groups, device=device),
        random_tensor(900, 8, device, side=9),
    )
    x = x.with_features((x.features.detach() * 9).abs().round())

    def gradient(autocast):
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            return torch.autograd.grad(layer(x).features.sum(), layer.weight)[0]

    found = gradient(True)
    assert torch.equal(found, gradient(False)) and not torch.equal(found, found.bfloat16().float())


def test_a_second_derivative_reaches_that_weight():
    layer, x = sparse.Conv3d(4, 4, 3), random_tensor(40, 4)

    def penalty_gradient(autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = layer(x).features.float().square().sum()
        slopes = torch.autograd.grad(loss, [x.features, layer.weight], create_graph=True)
        return torch.autograd.grad(sum(slope.square().sum() for slope in slopes), layer.weight)[0]

    expected = penalty_gradient(False)
    assert (penalty_gradient(True) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.gpu
def test_each_layer_gets_the_form_of_map_that_it_asks_for(monkeypatch):
    monkeypatch.setattr(tiles, "_SORT_FROM", ((2**18, 100), (0, 10**6)))
    x = random_tensor(400, 8, "cuda", side=9)
    layers = [sparse.Conv3d(8, 8, 3), sparse.Conv3d(8, 40, 3), sparse.Conv3d(40, 8, 3)]
    network = sparse.Sequential(*layers)

    def step(x):
        out = network.to(x.device)(x).features
        return dict(
            enumerate([out, *torch.autograd.grad(out.sin().sum(), [*network.parameters()])])
        )

    first, again = step(x), step(x)
    assert all(map(torch.equal, first.values(), again.values()))
    assert_agree({key: value.cpu() for key, value in first.items()}, step(x.cpu()))
    orders = {found.order for found in layers[0]._link(x._sites, x._sites)._maps.values()}
    assert sorted(bool((order.diff() == 1).all()) for order in orders) == [False, True]


@pytest.mark.gpu
@torch.no_grad()
def test_inference_builds_no_inverse():
    x = random_tensor(60, 8, "cuda")
    down, up = sparse.Conv3d(8, 8, 3, 2).cuda(), sparse.ConvTranspose3d(8, 8, 2, 2).cuda()
    with Operators() as seen:
        up(down(x))
    assert [name for name in seen.names if name in ("neighbors", "parent_map", "invert")] == [
        "neighbors",
        "parent_map",
    ]
