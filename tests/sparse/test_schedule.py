"""What a GPU would be asked to do, counted in the emulator and on the simulated GPU."""

import ctypes

import networks
import pytest
import schedule
import sweep
import torch

from gridkit import sparse
from gridkit.sparse._ops import tiles


def counted(simulated, work):
    """gridkit's kernels and memsets, torch's operators, and the waits for the GPU."""
    books = simulated.launches, simulated.operators, simulated.waits
    before = [count() for count in books]
    work()
    return tuple(count() - start for count, start in zip(books, before, strict=True))


def ball(count=4000, voxel=0.1):
    return sparse.voxelize(torch.nn.functional.normalize(torch.randn(count, 3)), voxel)[0]


def test_a_layer_whose_map_is_cached_never_waits_and_launches_little(simulated):
    layers = [
        sparse.Conv3d(8, 8, 3),
        sparse.Conv3d(8, 8, 2, 2),
        sparse.MaxPool(3, 1),
        sparse.ConvTranspose3d(8, 8, 2, 2),
    ]
    network, x = sparse.Sequential(*layers).half().cuda(), ball(100).to("cuda")
    x = x.with_features(torch.randn(len(x.coords), 8, device="cuda").half().requires_grad_())
    gradient = torch.ones_like(network(x).features)
    leaves = [x.features, *network.parameters()]
    launches, operators, waits = counted(
        simulated, lambda: torch.autograd.grad(network(x).features, leaves, gradient)
    )
    # Three kernels and the weight gradient's last sum for each convolution; two for the pooling.
    assert (waits, launches) == (0, 3 * 4 + 2)
    assert operators == 1  # Autograd's zero gradient for the pooling's indices.


@pytest.mark.slow
def test_the_launches_of_a_training_step(simulated):
    coords = ball(300, 0.1).coords.cuda()
    network = networks.UNet(networks.native()).half().cuda()
    features = torch.randn(len(coords), 3, device="cuda").half()
    counts = counted(simulated, lambda: network(features, coords).sum().backward())
    # The waits are two checks of the coordinates, and the number of sites on each new level.
    assert counts == (195, 172, 5)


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
