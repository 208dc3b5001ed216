"""Every way of building a map, against a dictionary of the sites."""

import itertools

import pytest
import torch

from gridkit import sparse
from gridkit.compat import _minkowski, _spconv
from gridkit.sparse import engine
from gridkit.sparse._ops.maps import count_pairs
from tests.sparse.networks import random_coords, random_tensor

ops = torch.ops.gridkit
LIMIT = 2**30


def box(*sides):
    return list(itertools.product(*sides))


def searched(fine, coarse, offsets, stride):
    rows = {}
    for row, site in enumerate(fine.tolist()):
        rows.setdefault(tuple(site), row if site[0] >= 0 else -1)
    scaled = coarse.cpu().long() * torch.tensor([1, *stride])
    wanted = [(scaled + torch.tensor([0, *offset])).tolist() for offset in offsets]
    return [[rows.get(tuple(cell), -1) for cell in cells] for cells in wanted]


def as_lists(found, rows):
    """A map of any form as a plain table, by way of its inverse."""
    table, order = ops.sparse_invert(*ops.sparse_invert(*found, rows, False), len(found[1]), False)
    return table[:, order.argsort()].tolist()


def assert_finds(fine, coarse, offsets, stride):
    window = list(itertools.chain(*offsets)), stride
    expected = searched(fine, coarse, offsets, stride)
    assert engine.neighbor_table(fine, coarse, *window).tolist() == expected
    if len(coarse.unique(dim=0)) == len(coarse):  # Or it has no inverse.
        packed = ops.sparse_neighbors(fine, coarse, *window, None, True)
        assert as_lists(packed, len(fine)) == expected
    return sum(row >= 0 for rows in expected for row in rows)


WINDOWS = {
    "dilated": box(range(-40, 25, 8)),
    "3x3": box((-3, 0, 4), (7, 2, 0)),
    "3x3x3": box(*[(-1, 0, 1)] * 3),
    "aside": [(5, -6, 2), (3, -4, 1), (5, -6, 2)],
    "2x2x2x2": box(*[(0, 1)] * 4),
}


@pytest.mark.parametrize("stride", [1, 3])
@pytest.mark.parametrize("offsets", WINDOWS.values(), ids=WINDOWS)
def test_a_window_finds_the_first_row_of_each_neighbour(device, offsets, stride):
    axes = len(offsets[0])
    side = {1: 600, 2: 30, 3: 14, 4: 6}[axes]
    sites = random_coords(600, axes, side, items=3, low=-side // 2).int()
    sites[:, 0] -= 1  # A batch index of -1 stands for no site.
    fine = torch.cat([sites, sites[:50]])[torch.randperm(len(sites) + 50)]
    coarse = (sites // torch.tensor([1] + [stride] * axes)).int().unique(dim=0)
    assert assert_finds(fine.to(device), coarse.to(device), offsets, [stride] * axes) > 10


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("stride", [1, 4, LIMIT])
def test_no_coordinate_wraps_around(device, axes, stride):
    ends = -(2**31), -LIMIT, 1 - LIMIT, -1, 0, LIMIT, 2**31 - 1
    sites = torch.tensor(box((0, LIMIT), *[ends] * axes), dtype=torch.int32, device=device)
    assert assert_finds(sites, sites, box(*[(-1, 0, 1)] * axes), [stride] * axes) > 0


@pytest.mark.parametrize("axes", [1, 2, 3, 4])
@pytest.mark.parametrize("count", [0, 1, 7, 8191])
def test_equal_rows_are_numbered_as_they_first_appear(device, axes, count):
    sites = random_coords(count, axes, side=5000, items=3, low=-2500).int()
    sites[:, 0] -= 1
    coords, numbers, firsts = sites[torch.randint(max(len(sites), 1), [count])], {}, {}
    rows = [-1 if c[0] < 0 else numbers.setdefault(tuple(c), len(numbers)) for c in coords.tolist()]
    for at, row in enumerate(rows):
        firsts.setdefault(row, at)
    firsts.pop(-1, None)
    found = [tensor.tolist() for tensor in engine.distinct(coords.to(device))]
    assert found == [list(map(list, numbers)), rows, list(firsts.values())]


def test_a_packed_map_counts_its_pairs():
    x = random_tensor(700, 1, side=9)
    found = sparse.SumPool(3, 1)._link(x._sites, x._sites).map()
    assert count_pairs(found) == assert_finds(x.coords, x.coords, WINDOWS["3x3x3"], [1] * 3)


def operators_in(work):
    with torch.profiler.profile() as profile:
        work()
    return {event.name.removeprefix("gridkit::sparse_") for event in profile.events()}


@pytest.mark.parametrize("shape", [None, 11])
@pytest.mark.parametrize(
    ("options", "has_parents"),
    [
        ({"kernel_size": 2}, True),
        ({"kernel_size": (4, 1, 2)}, True),
        ({"kernel_size": 2, "axes": 4}, True),
        ({"offsets": [(1, 1), (0, 0), (1, 0), (0, 1)], "stride": 2, "axes": 2}, True),
        ({"kernel_size": 3, "expand": True}, True),
        ({"kernel_size": 2, "expand": True, "padding": 1, "dilation": 3}, True),
        ({"kernel_size": 3, "stride": 3}, False),  # It is centred on its parent's first cell.
        ({"kernel_size": 2, "dilation": 3}, False),
        ({"kernel_size": 2, "dilation": 2, "expand": True}, False),
        ({"kernel_size": 2, "stride": 3}, False),
    ],
)
def test_a_window_that_is_its_stride_needs_no_search(device, options, has_parents, shape):
    layer = sparse.SumPool(**options, allow_skips=True)
    coords = random_coords(300, len(layer.stride), side=11, low=0 if shape else -5)
    x = sparse.SparseTensor(torch.ones(len(coords), 1), coords, shape=shape).to(device)
    y = layer(x)
    link = layer._link(x._sites, y._sites)
    assert (link._source is not None) == has_parents
    expected = searched(x.coords, y.coords, layer.offsets.tolist(), layer.stride)
    assert as_lists(link.map(), len(coords)) == expected
    assert (
        as_lists(ops.sparse_invert(*link.map(upwards=True), len(y.coords), False), len(coords))
        == expected
    )


def test_sites_from_elsewhere_are_searched(device):
    x, layer = random_tensor(200, 1, device), sparse.SumPool(2)
    y = layer(x)
    target = sparse.SparseTensor(y.features, y.coords.flip(0), stride=2)
    assert torch.equal(layer(x, target).features, y.features.flip(0))


@pytest.mark.parametrize("changed", ["fine", "coarse"])
def test_parents_do_not_outlive_a_change_of_the_sites(changed):
    x = random_tensor(200, 1)
    y = sparse.Conv3d(1, 1, 1, 2)(x)  # It finds the parents, and does not need them.
    coords = (x if changed == "fine" else y).coords
    coords.copy_(coords.flip(0))
    anew = sparse.SparseTensor(x.features, x.coords)
    assert torch.equal(sparse.SumPool(2)(x, y).features, sparse.SumPool(2)(anew, y).features)


def natively(features, coords):
    layers = sparse.Conv3d(1, 1, 2, 2), sparse.MaxPool(2), sparse.ConvTranspose3d(1, 1, 2, 2)
    return sparse.Sequential(*layers)(sparse.SparseTensor(features, coords)).features


def as_spconv(features, coords):
    spconv = _spconv.modules()["spconv.pytorch"]
    x = spconv["SparseConvTensor"](features, coords, [7, 7, 7], 2)
    x = spconv["SparseConv3d"](1, 1, 2, 2, indice_key="down")(x)
    return spconv["SparseInverseConv3d"](1, 1, 2, indice_key="down")(x).features


def as_minkowski(features, coords):
    engine = _minkowski.modules()["MinkowskiEngine"]
    x = engine["SparseTensor"](features, coords)
    x = engine["MinkowskiConvolution"](1, 1, 2, 2, dimension=3)(x)
    return engine["MinkowskiConvolutionTranspose"](1, 1, 2, 2, dimension=3)(x).F


@pytest.mark.parametrize("network", [natively, as_spconv, as_minkowski])
def test_a_step_down_and_up_searches_for_nothing(network):
    x = random_tensor(100, 1, side=7)
    called = operators_in(lambda: network(x.features, x.coords).sum().backward())
    assert "parent_map" in called and not called & {"neighbors", "invert"}


@pytest.mark.skipif(torch.__version__ < "2.11", reason="needs torch 2.11 to trace")
def test_a_traced_graph_uses_the_parents_too():
    x, graphs = random_tensor(100, 1), []
    network = sparse.Sequential(sparse.Conv3d(1, 1, 2, 2), sparse.ConvTranspose3d(1, 1, 2, 2))

    def backend(graph, inputs):
        graphs.append(graph.code)
        return graph

    def run(features, coords):
        return network(sparse.SparseTensor(features, coords)).features

    found = torch.compile(run, backend=backend, fullgraph=True)(x.features, x.coords)
    assert torch.equal(found, run(x.features, x.coords))
    assert graphs[0].count("ops.gridkit.sparse_parent_map") == 2
    assert "sparse_neighbors" not in graphs[0]


@pytest.mark.parametrize("channels", [1, 6, 9])
def test_short_and_long_segments_take_each_of_their_rows_once(backend, channels):
    """Their starts fall before, on and after those of the pieces of two levels."""
    sizes = torch.tensor([3, 61, 64, 0, 65, 127, 4096 - 320, 4096, 4097, 1, 130, 55_000, 63, 9])
    target = torch.repeat_interleave(torch.arange(-1, 13), sizes)[torch.randperm(sizes.sum())]
    values = torch.randint(-99, 100, (len(target), channels)).float()
    given = values.to(backend), target.to(backend), 12
    sums = ops.sparse_sum_rows(given[0], None, given[1], None, 12).cpu()
    (means, _), (maxima, winners) = ops.sparse_mean_rows(*given), ops.sparse_max_rows(*given)
    for segment in range(12):
        rows = (target == segment).nonzero()[:, 0]
        own = values[rows].double() if len(rows) else torch.zeros(1, channels).double()
        assert torch.equal(sums[segment], own.sum(0).float())
        assert torch.equal(means[segment].cpu(), (own.sum(0) / len(own)).float())
        assert torch.equal(maxima[segment].cpu(), own.amax(0).float())
        assert winners[segment].tolist() == (
            rows[own.argmax(0)].tolist() if len(rows) else [-1] * channels
        )
