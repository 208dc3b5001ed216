"""What a program changes after the fact takes effect, or is refused."""

import copy
import pickle

import pytest
import torch
from torch.utils._pytree import tree_map

from gridkit import sparse
from tests.sparse.networks import ones, random_tensor, three_sites, values
from tests.support.helpers import INDUCTOR


def assert_same(found, expected):
    assert torch.equal(found.coords, expected.coords)
    assert torch.equal(found.features, expected.features)
    assert (found.stride, found.shape) == (expected.stride, expected.shape)


@pytest.mark.parametrize(
    ("kind", "channels", "options", "changes"),
    [
        (sparse.Conv3d, (2, 3), {}, {"dilation": (2, 1, 3)}),
        (sparse.Conv3d, (2, 3), {"region": "cross", "dilation": 3}, {"dilation": 2, "stride": 2}),
        (sparse.Conv3d, (2, 3), {"stride": 2}, {"stride": 1}),
        (sparse.Conv3d, (2, 3), {"kernel_size": 1}, {"stride": [2, 2, 1]}),
        (sparse.Conv3d, (2, 3), {"expand": True, "padding": 1, "dilation": 2}, {"dilation": 3}),
        (sparse.Conv3d, (2, 3), {"expand": True}, {"padding": 0}),
        (sparse.ConvTranspose3d, (2, 3), {"generative": True, "padding": 2}, {"padding": 1}),
        (sparse.MaxPool, (), {"kernel_size": 2}, {"stride": 1, "dilation": 2}),
    ],
)
def test_a_layer_follows_an_assignment(kind, channels, options, changes):
    x, options = random_tensor(80, 2), {"kernel_size": 3} | options
    layer, expected = kind(*channels, **options), kind(*channels, **options | changes)
    expected.load_state_dict(layer.state_dict())
    layer(x)
    for name, value in changes.items():
        setattr(layer, name, value)
    assert repr(layer) == repr(expected)
    assert_same(layer(x), expected(x))


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("kernel_size", 5, AttributeError),
        ("stride", None, AttributeError),
        ("stride", 0, ValueError),
        ("dilation", (2, 2), ValueError),
        ("padding", 1, ValueError),
    ],
)
def test_a_refused_assignment_leaves_the_layer_as_it_was(name, value, error):
    layer = ones(sparse.Conv3d(1, 1, 3))
    before = repr(layer)
    with pytest.raises(error, match=name):
        setattr(layer, name, value)
    assert (repr(layer), values(layer(three_sites()))) == (before, [3, 3, 4])


def test_batch_normalisation_follows_its_momentum():
    layer = sparse.BatchNorm(1)
    layer.momentum = 1.0
    layer(three_sites())
    assert layer.bn.running_mean.item() == pytest.approx(7 / 3)


USES = {
    "conv": lambda net, x: net[0](x),
    "down_and_up": lambda net, x: net(x),
    "global_pool": lambda net, x: sparse.GlobalSumPool()(x),
    "dense": lambda net, x: x.dense(),
    "pickle": lambda net, x: net(pickle.loads(pickle.dumps(x))),
    "copy": lambda net, x: sparse.GlobalSumPool()(copy.deepcopy(x)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_coordinates_that_change_in_place_are_followed(real_device, mode, use):
    layers = sparse.Conv3d(2, 2, 3), sparse.Conv3d(2, 2, 2, 2), sparse.ConvTranspose3d(2, 2, 2, 2)
    net = sparse.Sequential(*layers).to(real_device)
    with mode():
        x = random_tensor(80, 2, real_device)
        x = sparse.SparseTensor(x.features.detach(), x.coords)
        use(net, x)
        x.coords[:, 1] *= -1
        x.coords[:, 1] += 6
        x.coords[:5, 0] += 2
        found, expected = use(net, x), use(net, sparse.SparseTensor(x.features, x.coords))
    if isinstance(found, torch.Tensor):
        assert torch.equal(found, expected)
    else:
        assert_same(found, expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_changed_level_is_linked_anew_from_another(mode):
    down, up = ones(sparse.Conv3d(1, 1, 2, 2)), ones(sparse.ConvTranspose3d(1, 1, 2, 2))
    with mode():
        x = sparse.prune(three_sites(), torch.ones(3, dtype=torch.bool))
        coarse = down(x)
        assert values(up(coarse)) == [3, 3, 4]
        x.coords[1, 1:] = 2
        assert values(up(coarse)) == [3, 4, 4]


@pytest.mark.parametrize(("value", "words"), [(0, "repeats row"), (9, "outside the shape")])
def test_changed_coordinates_are_checked(value, words):
    x = three_sites(shape=4)
    x.coords[1, 1] = value
    with pytest.raises(ValueError, match=words):
        sparse.Conv3d(1, 1, 3)(x)
    x.coords[1, 1] = 2
    assert values(ones(sparse.Conv3d(1, 1, 3))(x)) == [1, 2, 4]


def test_a_network_made_without_memory_can_be_initialised():
    with torch.device("meta"):
        net = sparse.Sequential(sparse.InstanceNorm(2), sparse.LayerNorm(2))
    for layer in net.to_empty(device="cpu"):
        for parameter in layer.parameters():
            parameter.data.fill_(7)
        layer.reset_parameters()
        assert (layer.weight.tolist(), layer.bias.tolist()) == ([1, 1], [0, 0])


def assert_as_new(layer, x):
    assert_same(layer(x), layer(sparse.SparseTensor(x.features, x.coords)))


def test_a_change_that_torch_does_not_count_is_followed(real_device):
    x, layer = random_tensor(80, 2, real_device), sparse.Conv3d(2, 2, 3, device=real_device)
    layer(x)
    x.coords.data[:, 1] *= -1
    assert_as_new(layer, x)
    held = x.coords.numpy() if real_device.type == "cpu" else x.coords.data
    for axis in (2, 3):
        layer(x), layer(x)
        held[:, axis] *= -1
        assert_as_new(layer, x)


@pytest.mark.parametrize("shallow", [copy.copy, lambda x: tree_map(torch.Tensor.detach, x)])
def test_so_does_a_shallow_copy(shallow):
    x, layer = random_tensor(80, 2), sparse.Conv3d(2, 2, 3)
    y = shallow(x)
    layer(y), layer(y)
    x.coords.numpy()[:, 1] *= -1
    assert_as_new(layer, y)


def test_coordinates_are_compared_only_while_a_program_holds_them(monkeypatch):
    x, layer, compared = three_sites(), sparse.Conv3d(1, 1, 3), []
    monkeypatch.setattr(torch, "equal", lambda *_: compared.append(1) or True)
    layer(layer(x))
    assert len(x.coords) == 3
    layer(layer(x))
    assert len(compared) == 1


@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11 to trace")
@pytest.mark.parametrize("backend", ["aot_eager", INDUCTOR])
def test_compiled_code_never_uses_a_stale_map(backend):
    layer = sparse.Conv3d(2, 2, 3)

    def flipped(x):
        x.coords[:, 1] *= -1
        return layer(x).features

    def compiled(function):
        return torch.compile(function, fullgraph=True, backend=backend)

    torch.compiler.reset()
    x = random_tensor(80, 2)
    found = compiled(flipped)(x)  # It has no map yet.
    torch.testing.assert_close(found, layer(sparse.SparseTensor(x.features, x.coords)).features)
    assert_as_new(layer, x)
    with pytest.raises(ValueError, match="new SparseTensor"):
        compiled(flipped)(x)
    layer(x)
    x.coords[:, 2] *= -1
    with pytest.raises(ValueError, match="new SparseTensor"):
        compiled(layer)(x)
    assert_as_new(layer, x)
