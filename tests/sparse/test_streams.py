"""Cached sites and maps on more than one stream, and waits for the GPU."""

import copy
import pickle

import pytest
import torch

from gridkit import sparse
from tests.sparse.networks import COORDS, ones, three_sites, values
from tests.support.streams import waits_in

pytestmark = pytest.mark.gpu


def down_and_up():
    layers = sparse.Conv3d(1, 1, 2, 2), sparse.ConvTranspose3d(1, 1, 2, 2)
    return sparse.Sequential(*(ones(layer, "cuda") for layer in layers))


def cached_maps(sites):
    links = [link for links in sites._links.values() for link in links]
    found = [tensor for link in links for tensor in {*sum(link._maps.values(), ())}]
    return found + [tensor for level in sites._reached.values() for tensor in cached_maps(level)]


@pytest.mark.parametrize("compiled", [False, True])
def test_maps_from_another_stream_are_waited_for_and_kept(simulated, compiled):
    x, net = three_sites("cuda"), down_and_up()
    if compiled:
        torch.compiler.reset()
        net = torch.compile(net, fullgraph=True, backend="aot_eager")
    builder, user = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(builder):
        net(x)
    assert len(cached_maps(x._sites)) == 4
    waits = simulated.waits()
    with torch.cuda.stream(user):
        out = net(x)
    assert simulated.waits() == waits
    assert all(user.cuda_stream in simulated.streams_keeping(t) for t in cached_maps(x._sites))
    assert values(out) == [3, 3, 4]


def test_a_reader_waits_for_the_map_and_not_for_later_work(simulated):
    x, layer = three_sites("cuda"), ones(sparse.Conv3d(1, 1, 3), "cuda")
    builder, user = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(builder):
        layer._link(x._sites, x._sites).map()
        built = simulated.position(builder)
        x.features.sin()
    with torch.cuda.stream(user):
        layer(x)
    assert simulated.has_waited_for(user, builder, built)
    assert not simulated.is_ordered_after(user, builder)


def test_a_map_that_is_built_late_gives_the_right_values():
    x, layer = three_sites("cuda"), ones(sparse.Conv3d(1, 1, 3), "cuda")
    layer(sparse.SparseTensor(x.features[:2], x.coords[:2]))  # Loading a kernel may wait.
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        layer(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert values(layer(x)) == [3, 3, 4]


@pytest.mark.parametrize(
    "make",
    [
        sparse.SumPool(2),
        lambda x: sparse.prune(x, x.features[:, 0] > 1),
        lambda x: sparse.collate([x, x]),
        copy.deepcopy,
    ],
    ids=["strided", "pruned", "collated", "copied"],
)
def test_sites_from_another_stream_are_waited_for_and_kept(simulated, make):
    x, builder, user = three_sites("cuda"), torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(builder):
        made = make(x)
    with torch.cuda.stream(user):
        coords = made.coords
    assert simulated.streams_keeping(coords) == {user.cuda_stream}


def test_one_stream_needs_no_bookkeeping(simulated):
    x, net = three_sites("cuda"), down_and_up()
    assert values(net(x)) == values(net(x)) == [3, 3, 4]
    assert not any(simulated.streams_keeping(tensor) for tensor in cached_maps(x._sites))


def test_coordinates_that_crossed_streams_can_be_pickled():
    x = three_sites("cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        copied, coords = pickle.loads(pickle.dumps((x, x.coords)))
        assert copied.coords.tolist() == coords.tolist() == COORDS.tolist()


@torch.no_grad()
def test_capture_after_a_warm_up_on_a_side_stream():
    x, net, side = three_sites("cuda"), down_and_up(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        net(x)
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = net(x)
    x.features.mul_(2)
    graph.replay()
    assert values(out) == values(net(x)) == [6, 6, 8]


@torch.no_grad()
def test_a_map_that_a_graph_builds_is_not_cached():
    """It has no values until the graph is replayed."""
    x, layer = three_sites("cuda"), ones(sparse.Conv3d(1, 1, 3), "cuda")
    layer(three_sites("cuda"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = layer(x)
    assert not cached_maps(x._sites)
    assert values(layer(x)) == [3, 3, 4]
    graph.replay()
    assert values(out) == [3, 3, 4]


@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
def test_devoxelize_waits_only_to_check_the_points(mode):
    x, points = three_sites("cuda", batch_size=1), torch.rand(5, 3, device="cuda")
    assert waits_in(lambda: sparse.devoxelize(x, points, 0.83, mode=mode)) == 1


def test_a_new_voxel_size_costs_no_wait():
    points = torch.rand(5, 3, device="cuda")
    # The check of the points, and the number of sites.
    assert [waits_in(sparse.voxelize, points, size) for size in (0.31, 0.32)] == [1, 1]


def test_a_shape_costs_no_wait():
    features, coords = torch.ones(3, 1, device="cuda"), COORDS.cuda()
    # One verdict has the checks of the bounds and for duplicates.
    assert waits_in(lambda: sparse.SparseTensor(features, coords, shape=9)) == 1
    layer = sparse.Conv3d(1, 1, 3, 2, expand=True, device="cuda")
    assert waits_in(layer, three_sites("cuda", shape=9)) == 1  # The number of new sites.
