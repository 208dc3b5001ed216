"""What a GPU would be asked to do, counted in the emulator."""

import collections
import ctypes

import networks
import pytest
import schedule
import sweep
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gridkit import sparse
from gridkit.sparse._ops import tiles

WAITS = {"_local_scalar_dense", "nonzero", "equal", "unique", "masked_select"}
FREE = {"empty", "new_empty", "empty_like", "empty_strided", "detach", "_unsafe_view"}


class Calls(TorchDispatchMode):
    """torch's operators that compute, inside gridkit's too, and gridkit's own kernels."""

    def __init__(self, emulator):
        super().__init__()
        self.names = collections.Counter()
        self.library = ctypes.CDLL(emulator.__file__)
        self.before = self.library.emulator_launches()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "gridkit":
            with self:
                return function._op_dk(torch.DispatchKey.CPU, *args, **kwargs or {})
        with self:
            if (parts := function.decompose(*args, **kwargs or {})) is not NotImplemented:
                return parts
        name = function.__name__.partition(".")[0]
        if not function.is_view and name not in FREE:
            self.names[name] += 1
        return function(*args, **kwargs or {})

    @property
    def kernels(self):
        return self.library.emulator_launches() - self.before

    @property
    def waits(self):
        return sum(self.names[name] for name in WAITS)


def ball(count=4000, voxel=0.1):
    return sparse.voxelize(torch.nn.functional.normalize(torch.randn(count, 3)), voxel)[0]


def test_a_layer_whose_map_is_cached_never_waits_and_launches_little(emulator):
    layers = [
        sparse.Conv3d(8, 8, 3),
        sparse.Conv3d(8, 8, 2, 2),
        sparse.MaxPool(3, 1),
        sparse.ConvTranspose3d(8, 8, 2, 2),
    ]
    network, x = sparse.Sequential(*layers).half(), ball(100)
    x = x.with_features(torch.randn(len(x.coords), 8).half().requires_grad_())
    gradient = torch.ones_like(network(x).features)
    with Calls(emulator) as calls:
        torch.autograd.grad(network(x).features, [x.features, *network.parameters()], gradient)
    # Three kernels and the weight gradient's last sum for each convolution; two for the pooling.
    assert (calls.waits, calls.kernels) == (0, 3 * 4 + 2)
    assert calls.names == {"zeros": 1}  # Autograd's gradient for the pooling's indices.


def test_the_launches_of_a_training_step(emulator, monkeypatch):
    """On a cloud too large for the emulator's convolutions, which are only counted."""
    convolutions = []
    # A forward pass that is given room for partial sums adds them up in a second kernel.
    monkeypatch.setattr(emulator, "conv_forward", lambda *a: convolutions.append(1 + bool(a[-2])))
    monkeypatch.setattr(emulator, "conv_weight_gradient", lambda *_: convolutions.append(1))
    coords, network = ball(100_000, 0.02).coords, networks.UNet(networks.native()).half()
    features = torch.randn(len(coords), 3).half()
    with Calls(emulator) as calls:
        network(features, coords).sum().backward()
    # The waits are two checks of the coordinates, and the number of sites on each new level.
    assert (calls.kernels + sum(convolutions) + calls.names.total(), calls.waits) == (296, 5)


@pytest.mark.parametrize("channels", [16, 48])
def test_the_issued_work_is_what_the_script_counts(emulator, channels):
    x, layer = ball(300, 0.15), sparse.Conv3d(channels, channels, 3).half()
    counter = ctypes.CDLL(emulator.__file__).emulator_products
    before = counter()
    out = layer(x.with_features(torch.ones(len(x.coords), channels).half())).features
    forward = counter() - before
    out.sum().backward()
    table = layer._link(x._sites, x._sites).down[0]
    # An instruction takes 16 rows or pairs, by 16 and by 8 channels.
    each = (channels // 16) * (channels // 8)
    assert forward == schedule.forward_rows(table) // 16 * each
    assert counter() - before - forward == schedule.gradient_pairs(table, channels) // 16 * each


@pytest.mark.slow
@pytest.mark.parametrize("part", sweep.CHOICES)
def test_every_choice_of_the_sweep_gives_the_same_result(emulator, part, capsys):
    before = dict(tiles.TABLE)
    found = sweep.best([ball(30, 0.4).coords], 32, part, 1)
    assert all(getattr(found, name) in values for name, values in sweep.CHOICES[part].items())
    assert capsys.readouterr().out.count("(current)") == 1 and before == tiles.TABLE
