"""What a GPU would be asked to do, counted in the emulator and on the simulated GPU."""

import ctypes
from functools import partial

import pytest
import schedule
import sweep
import torch

from gridkit import sparse
from gridkit.sparse._ops import conv_plans, tiles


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
    torch.autograd.grad(network(x).features, leaves, gradient)  # It lists the maps' pairs.
    launches, operators, waits = counted(
        simulated, lambda: torch.autograd.grad(network(x).features, leaves, gradient)
    )
    # Three kernels for each convolution, whose map is too small to divide, and two for the pooling.
    assert (waits, launches) == (0, 3 * 3 + 2)
    assert operators == 1  # Autograd's zero gradient for the pooling's indices.


def products(emulator, work):
    """The result, and the number of tensor-core instructions."""
    counter = ctypes.CDLL(emulator.__file__).emulator_products
    before = counter()
    return work(), counter() - before


@pytest.mark.parametrize(
    ("channels", "voxel", "processors"), [(32, 0.09, 4), (64, 0.4, 108), (128, 0.9, 108)]
)
def test_the_issued_work_is_what_the_script_counts(
    emulator, monkeypatch, channels, voxel, processors
):
    monkeypatch.setattr(conv_plans, "EMULATED", tiles.Gpu(processors))
    x, layer = ball(4000, voxel), sparse.Conv3d(channels, channels, 3).half()
    x = x.with_features(torch.ones(len(x.coords), channels).half())
    out, forward = products(emulator, lambda: layer(x).features)
    _, gradient = products(emulator, out.sum().backward)
    table = layer._link(x._sites, x._sites).map()[0]
    # An instruction does 16 by 16 by 8 products.
    assert forward * 2048 == schedule.forward(table, channels, processors).issued * channels**2
    assert gradient * 2048 == schedule.gradient(table, channels, processors).issued * channels**2


@pytest.mark.parametrize(
    ("architecture", "dtype", "used"),
    [("75", torch.float16, True), ("75", torch.bfloat16, False), ("70", torch.float16, False)],
)
def test_a_stem_and_a_head_reach_the_tensor_cores_that_there_are(
    emulator, monkeypatch, architecture, dtype, used
):
    monkeypatch.setenv("GRIDKIT_EMULATOR_ARCH", architecture)
    x = ball(30, 0.4)
    for widths in ((3, 32), (32, 20)):
        layer = sparse.Conv3d(*widths, 3).to(dtype)
        features = torch.ones(len(x.coords), widths[0], dtype=dtype, requires_grad=True)
        out, forward = products(emulator, partial(layer, x.with_features(features)))
        counts = [forward]
        for leaf in (features, layer.weight):
            gradient = partial(torch.autograd.grad, out.features.sum(), leaf, retain_graph=True)
            counts.append(products(emulator, gradient)[1])
        assert [count > 0 for count in counts] == [used] * 3


def test_the_longest_tiles_come_first_which_evens_out_the_sms():
    cloud = ball(60_000, 0.015).coords
    table = schedule.tables(cloud, cloud)["3x3x3"]
    whole = table[:, : table.shape[1] // tiles.ROWS * tiles.ROWS]
    bundles = (whole >= 0).unflatten(1, (-1, 16, 8)).any(3)
    work = bundles.sum((0, 2)) + 4 * bundles.any(2).sum(0)
    assert work[0] > 2 * work[-1] and (work.diff() <= 0).all()
    backwards = whole.unflatten(1, (-1, tiles.ROWS)).flip(1).flatten(1)
    assert schedule.forward(table, 16, 108).busiest < schedule.forward(backwards, 16, 108).busiest


@pytest.mark.parametrize("processors", [1, 5, 108])
@pytest.mark.parametrize("filled", ["none", "one", "ends", "middle", "all"])
def test_shares_cover_every_pair_once(emulator, monkeypatch, processors, filled):
    """Small integers make every sum exact, so that one lost or repeated pair shows."""
    monkeypatch.setattr(conv_plans, "EMULATED", tiles.Gpu(processors))
    rows, columns = 50, 2100
    table = torch.randint(0, rows, (4, columns), dtype=torch.int32)
    present = torch.full(table.shape, filled == "all")
    present[2, 1500] = filled != "none"
    present[[0, 3], 1000:] |= filled == "ends"
    present[1, :1030] |= filled == "middle"
    table[~present], order = -1, torch.randperm(columns, dtype=torch.int32)
    features, gradients = (torch.randint(-3, 4, (count, 2)).float() for count in (rows, columns))
    found = torch.ops.gridkit.sparse_conv_weight_gradient(features, gradients, table, order, 1)
    gathered = features[table.long()] * present.unsqueeze(2)
    assert torch.equal(found, gathered.mT @ gradients[order.long()])


def test_operands_that_start_inside_a_chunk_are_padded(emulator):
    x, layer = ball(30, 0.4), sparse.Conv3d(8, 8, 3)
    features = torch.randn(len(x.coords), 8)

    def step(features, weight):
        leaves = features.requires_grad_(), weight.detach().requires_grad_()
        out = torch.func.functional_call(layer, {"weight": leaves[1]}, x.with_features(leaves[0]))
        return out.features, *torch.autograd.grad(out.features.square().sum(), leaves)

    def shifted(tensor):
        return torch.cat([torch.zeros(1), tensor.detach().flatten()])[1:].view_as(tensor)

    found = step(shifted(features), shifted(layer.weight))
    assert all(map(torch.equal, found, step(features, layer.weight)))


@pytest.mark.slow
@pytest.mark.parametrize("part", sweep.CHOICES)
def test_every_choice_of_the_sweep_gives_the_same_result(emulator, part, capsys):
    before = dict(tiles.TABLE)
    found = sweep.best([ball(30, 0.4).coords], 32, part, 1)
    assert all(getattr(found, name) in values for name, values in sweep.CHOICES[part].items())
    assert capsys.readouterr().out.count("(current)") == 1 and before == tiles.TABLE
